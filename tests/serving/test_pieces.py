"""Word pieces in the graph, against the text encoder's own tokenizer."""

import os
import unicodedata

import numpy as np
import pytest
import tensorflow as tf
import transformers as hf

import relvit_keras as rk
from relvit_keras.language import QuestionEncoder
from relvit_keras.language.encoder import WordPieces
from relvit_keras.serving import Client
from relvit_keras.serving.questions import PieceEncoder, split_questions
from tests.backbones.checkpoints import WORD_PIECES, save_text_encoder
from tests.models.test_question_models import TINY
from tests.serving.checks import assert_same_predictions
from tests.serving.test_words import QUESTIONS


def graph_pieces(pieces, questions, max_words):
    """They must also be those that training had."""
    found = PieceEncoder(pieces)(split_questions(tf.constant(questions), max_words)).numpy()
    trained = QuestionEncoder((), max_words, pieces=pieces).encode(questions)["pieces"]
    np.testing.assert_array_equal(found, trained[:, : found.shape[1]])
    assert (trained[:, found.shape[1] :] == -1).all()
    return [[pieces.vocabulary[piece] for piece in row[:, 0] if piece >= 0] for row in found]


def test_unknown_long_and_empty_words():
    questions = ["Squares?", "is r7d", "é" * 101, "", "\N{COMBINING ACUTE ACCENT} red"]
    found = graph_pieces(WordPieces(WORD_PIECES, 99), [*questions, *QUESTIONS], 10)
    assert [" ".join(row[1:-1]) for row in found[:5]] == [
        "squ ##are ##s", "is [UNK]", "[UNK]", "", "red",
    ]  # fmt: skip


@pytest.mark.parametrize(("positions", "max_words"), [(10, 4), (99, 2)])
def test_one_piece_too_many_is_refused_in_the_graph_as_in_a_run(positions, max_words):
    pieces, fits, long = WordPieces(WORD_PIECES, positions), "zebra cat", "zebra cats"
    encoder = QuestionEncoder((), max_words, pieces=pieces)
    encoder.require_whole([fits])
    assert len(graph_pieces(pieces, [fits], max_words)[0]) == 2 + 8
    with pytest.raises(tf.errors.InvalidArgumentError, match="shorten it to 8 word pieces"):
        graph_pieces(pieces, [fits, long], max_words)
    with pytest.raises(rk.InputError, match="has 9 word pieces, and the model reads 8"):
        encoder.require_whole([fits, long])
    with pytest.warns(UserWarning, match="1 of 2 questions were cut to 8 word pieces"):
        encoder.encode([fits, long])


@pytest.mark.skipif(not os.environ.get("RELVIT_TEST_DOWNLOADS"), reason="it downloads")
@pytest.mark.slow
def test_daquar_capitals_accents_and_apostrophes_get_the_tokenizers_pieces(test_data):
    tokenizer = hf.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    pieces = WordPieces(tokenizer.convert_ids_to_tokens(range(len(tokenizer))), 512)
    # Python lowers a word's last capital sigma to the final form, and this tokenizer does not.
    odd = [question.replace("Σ;", ";") for question in QUESTIONS[:5]]
    odd += ["桌子上有什么 no_gap 007 3.5 m² unaffable", "?!"]
    questions = [*odd, *(unicodedata.normalize("NFD", question) for question in odd)]
    table = rk.data.load_table(test_data / "data/daquar/table.csv")
    questions += [row.question for row in table.records]

    def is_punctuation(piece):  # No model reads it.
        return len(piece) == 1 and piece != "_" and unicodedata.category(piece)[0] == "P"

    whole = map(tokenizer.convert_ids_to_tokens, tokenizer(questions)["input_ids"])
    expected = [[piece for piece in row if not is_punctuation(piece)] for row in whole]
    assert len(expected) == 12_468 + 14
    assert graph_pieces(pieces, questions, 46) == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the run was parsed by")
def test_a_routed_run_with_a_text_encoder_is_served_by_both_signatures(
    question_scenes, server, photos, tmp_path
):
    save_text_encoder(tmp_path / "bert")
    table, kind = rk.data.load_table(question_scenes), rk.models.RoutedMCAN
    model = kind(
        rk.backbones.from_preset("tiny_cnn", 16),
        rk.language.build_vocabulary(table.questions("train")),
        table.labels,
        text_encoder=rk.backbones.text_encoder(tmp_path / "bert"),
        **TINY[kind],
    )
    run = rk.train(table, tmp_path / "run", rk.training.Settings(epochs=1, aux="none"), model=model)
    assert (run.settings.text_encoder, run.settings.num_capsules) == (str(tmp_path / "bert"), 4)
    run.export(server.repository / "pieces")

    questions = ["Zebra?", "OKAPI", "café", "", "no_gap", "é" * 101, "squares"]  # One tree each.
    expected = run.predict(photos[:1] * 7, questions, top=len(run.labels))
    assert len({result["predictions"][0]["score"] for result in expected}) == 7
    with Client(server.grpc, "pieces") as client:
        for served in (client.ask, client.predict):
            assert_same_predictions(served(photos[:1] * 7, questions), expected)
