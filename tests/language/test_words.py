import pytest

from relvit_keras import InputError
from relvit_keras.language import QuestionEncoder, build_vocabulary, read_glove, split_words


def test_unknown_and_rare_words_share_an_id():
    vocabulary = build_vocabulary(["Is it RED?", "is it a café", "Café?"], min_count=2)
    assert vocabulary == ["café", "is", "it"]
    batch = QuestionEncoder(vocabulary, 4).encode(["It is red", ""])
    assert {key: ids.tolist() for key, ids in batch.items()} == {
        "question": [[4, 3, 1, 0], [0, 0, 0, 0]]
    }


def test_words_keep_their_marks_in_one_spelling():
    assert split_words("Cafe\u0301 यह क्या है\ud83d") == ["café", "यह", "क्या", "है"]


def test_given_heads_need_no_parser():
    encoder = QuestionEncoder([], 3, num_layers=1, parser="xx_absent")
    assert encoder.encode(["red ball"], [[1, 1]])["layout"].tolist() == [[[1, 1, -1]]]
    with pytest.raises(InputError, match="2 words, but 1 heads"):
        encoder.encode(["red ball"], [[0]])
    with pytest.raises(InputError, match="a list of questions"):
        encoder.encode("red ball")


@pytest.mark.parametrize("start", ["", "\ufeff", "4 2\n"], ids=["plain", "bom", "fasttext"])
def test_glove_gives_the_wanted_words(tmp_path, start):
    path = tmp_path / "glove.txt"
    path.write_text(f"{start}the 1 2\r\nat name@x.com 0 0\n\nat -3e-1 4 \nother 5 6", "utf-8")
    vectors = read_glove(path, ["the", "at", "absent"])
    assert {word: vector.tolist() for word, vector in vectors.items()} == {
        "the": [1, 2],
        "at": [pytest.approx(-0.3), 4],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a 1 2\nthe 1\n", "row 2: 1 numbers, where the first row has 2"),
        (b"a 1 2\nthe 1 x\n", "row 2: could not convert"),
        (b"the 1 nan\n", "row 1: .* NaNs"),
        (b"PK\x03\x04\xff", "not UTF-8 text"),
        (b"le 1 2\n", "no line starts with a word of the questions"),
    ],
)
def test_a_bad_glove_file_is_named(tmp_path, content, message):
    (tmp_path / "glove.txt").write_bytes(content)
    with pytest.raises(InputError, match=rf"glove\.txt[,:] {message}"):
        read_glove(tmp_path / "glove.txt", ["the"])
