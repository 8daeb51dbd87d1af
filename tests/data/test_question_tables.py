import json

import numpy as np
import pytest
from PIL import Image

import relvit_keras as rk
from relvit_keras.data import batches, load_table, prepare_image, store_features
from relvit_keras.data.images import digest
from relvit_keras.language import QuestionEncoder
from relvit_keras.runs.rows import read_rows
from relvit_keras.tasks.answering import BlindGuesser, summarize_answers
from relvit_keras.tasks.sources import Pixels
from tests.data.files import advised, numbered, read, write
from tests.helpers import small_backbone, to_numpy

ENCODER = QuestionEncoder(["is", "what"], max_words=12, num_layers=2)


def table_of(folder, *lines, header="image,question,answer", **options):
    (folder / "table.csv").write_text("\n".join([header, *lines]), encoding="utf-8")
    return load_table(folder / "table.csv", **{"val_share": 0} | options)


def test_questions_and_answers_stay_as_typed(tmp_path):
    table = table_of(tmp_path, 'a.png," Which, of the two? ", 007 | NA', "a.png,,1.0")
    assert [(row.question, row.labels) for row in table.records] == [
        ("Which, of the two?", ("007", "NA")),
        ("", ("1.0",)),
    ]


@pytest.mark.parametrize(
    ("header", "line", "message"),
    [
        ("image,question", "a.png,why", "row 1: no 'answer' column"),
        ("image,question,labels", "a.png,why,cat", "row 1: both a 'labels' and a 'question'"),
        ("image,question,answer", "a.png,why,", "row 2: the 'answer' cell is empty"),
        ("image,question,answer", "a.png,red, or blue,red", "row 2: 4 cells"),
        ("image,question,answer,heads", "a.png,is it,no,0", "row 2: 'heads' needs one index"),
        ("image,question,answer,heads", "a.png,is it,no,1 0", "row 2: .* form a loop"),
    ],
)
def test_faults_name_their_row(tmp_path, header, line, message):
    with pytest.raises(rk.InputError, match=rf"table\.csv, {message}"):
        table_of(tmp_path, line, header=header)


def test_a_tenth_of_the_images_are_held_out_with_all_their_questions(tmp_path):
    lines = [f"{n}.png,is it,yes\n{n}.png,what is it,answer{n // 2}" for n in range(100)]
    table = table_of(tmp_path, *lines, val_share=0.1)
    train, val = ({row.image for row in table.rows(split)} for split in ("train", "val"))
    assert (len(train), len(val), train & val) == (90, 10, set())
    assert {label for row in table.rows("train") for label in row.labels} == set(table.labels)


def test_images_are_held_out_even_if_each_has_an_answer_of_its_own(tmp_path):
    table = table_of(tmp_path, *(f"{n}.png,what does it say,{n}" for n in range(20)), val_share=0.1)
    assert len(table.rows("val")) == 2


def test_json_booleans_are_text_and_nan_is_empty(tmp_path):
    row = '{"image": "a.png", "question": "Is it?", "answer": true, "question_type": NaN}'
    (tmp_path / "table.jsonl").write_text(row)
    (record,) = load_table(tmp_path / "table.jsonl").records
    assert (record.labels, record.question_type) == (("true",), "")


def test_a_line_for_each_answer_in_any_spelling_gives_votes(tmp_path):
    lines = [f"a.png,how many,{answer}" for answer in ("2", "2.0", "3")]
    table = table_of(tmp_path, *lines, "b.png,is it,Yes|yes|yes")
    assert [row.credit for row in table.records] == [{"2": 1, "3": 0.5}, {"yes": 1}]


def test_a_question_that_happens_to_be_asked_twice_stays_two_rows(tmp_path):
    lines = [f"{n}.png,what is it,mug" for n in range(20)]
    assert len(table_of(tmp_path, *lines, "0.png,what is it,cup")) == 21


@pytest.mark.parametrize(
    "header", ["image,text,label", "image,Prompt,answer", "image,question_text,answers"]
)
@pytest.mark.parametrize("question", ["Is there a jar?", "what is on it", "Rot oder blau?"])
def test_a_column_that_reads_like_questions_is_that(header, question, tmp_path):
    table = table_of(tmp_path, f"a.png,{question},yes", f"b.png,{question},no", header=header)
    assert [(row.question, *row.labels) for row in table.records] == [
        (question, "yes"),
        (question, "no"),
    ]


def test_questions_beside_labels_need_a_flag(tmp_path):
    path = numbered(tmp_path, "ask,labels\nIs it red?,yes\nIs it big?,no")
    assert advised(path, "--question-column ask").questions("train") == ["Is it red?", "Is it big?"]
    assert not advised(path, "--question-column none").has_questions
    path = numbered(tmp_path, "caption,label\nA can of soda,can\nblurry?,mug")
    assert not read(path).has_questions


def test_a_label_that_changes_with_a_sentence_is_not_the_images(tmp_path):
    lines = "a.png,The cat is left.,{}", "a.png,The dog is left.,1", "b.png,The cat is left.,0"
    path = write(tmp_path, "t.csv", "\n".join(["image,caption,label", *lines]).format(0))
    assert len(advised(path, "--question-column caption").questions("train")) == 3
    path = write(tmp_path, "t.csv", "\n".join(["image,caption,label", *lines]).format(1))
    assert [row.labels for row in read(path).records] == [("1",), ("0",)]


def test_concepts_are_the_lemmas_of_questions_not_answered_no(tmp_path):
    table = table_of(
        tmp_path,
        "a.png,What color are the horses that the tall man rides?,brown,train",
        "a.png,Is there a dog?,No,train",
        "b.png,Where is the horse?,left,train",
        "c.png,Where is the cat?,left,test",
        header="image,question,answer,split",
    )

    def concepts(*allowed, **options):
        found = rk.data.with_question_concepts(table, *allowed, **options)
        return [" ".join(row.concepts) for row in found.records]

    assert concepts() == ["horse man ride tall", "", "horse", ""]
    assert concepts(max_concepts=1) == ["horse", "", "horse", ""]
    assert concepts(["Man", "dog"]) == ["man", "", "", ""]
    with pytest.raises(rk.InputError, match="no training question mentions a concept"):
        concepts(["cat"])


def test_a_questions_image_is_whole_and_never_augmented(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (8, 20, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    lines = [f"a.png,what is{'?' * n},{n}|x,1 1,thing" for n in range(8)]
    table = table_of(tmp_path, *lines, header="image,question,answer,heads,concepts")
    ((x, y),) = batches(table, "train", 8, encoder=ENCODER).as_numpy_iterator()
    np.testing.assert_array_equal(x["image"], [prepare_image(pixels, 8, "squash")] * 8)
    assert x["views"].std(axis=0).mean() > 1
    assert (x["question"][:, :3] == [3, 2, 0]).all()
    assert (x["layout"][:, :, :3] == [1, 1, -1]).all()
    assert y.sum(axis=0).tolist() == [1] * 8 + [8]
    with pytest.raises(rk.InputError, match="pass encoder="):
        batches(table, "train")


def test_a_frozen_backbone_runs_once_for_each_image(question_scenes, monkeypatch):
    table, backbone, seen = load_table(question_scenes), small_backbone(), []
    with pytest.raises(rk.InputError, match="only a frozen backbone"):
        store_features(backbone, table, 8)
    backbone.trainable = False

    def run(pixels):
        if seen == [8]:
            seen.append(0)
            raise KeyboardInterrupt
        seen.append(len(pixels))
        return to_numpy(backbone(pixels))

    monkeypatch.setattr("relvit_keras.data.cache._CPU_BATCH_SIZE", 8)
    monkeypatch.setattr(backbone, "predict_on_batch", run)
    with pytest.raises(KeyboardInterrupt):
        store_features(backbone, table, 8)
    store_features(backbone, table, 8)
    store = store_features(backbone, table, 8)
    assert seen == [8, 0, 8, 8]  # The 20 images in full batches, through a stop and a second run.

    rows = table.rows("train")
    dataset = batches(table, "train", 8, 999, encoder=ENCODER, features=store, training=False)
    ((x, _),) = dataset.as_numpy_iterator()
    expected = backbone(np.stack([prepare_image(row.image, 8, "squash") for row in rows]))
    np.testing.assert_allclose(x["features"], to_numpy(expected), atol=1e-5)
    with pytest.raises(rk.InputError, match="no stored features"):
        batches(table, "test", 8, encoder=ENCODER, features=store)

    backbone.weights[0].assign(backbone.weights[0] + 1)
    assert (store_features(backbone, table, 8)[rows[0].image] != store[rows[0].image]).any()


def test_scores_beside_what_ignoring_the_image_gets(tmp_path):
    train = ["how many,2,count"] * 3 + ["is it red,no,check"] * 2 + ["is it big,yes,check"]
    test = ["Is it BIG?,yes,check", "is it new,no,check", "how many,1|2,count", "how many,3,count"]
    lines = [f"a.png,{row},train" for row in train] + [
        f"{n}.png,{row},test" for n, row in enumerate(test)
    ]
    table = table_of(tmp_path, *lines, header="image,question,answer,question_type,split")
    blind = BlindGuesser(table.rows("train"))
    scores = summarize_answers(table.rows("test"), ["yes", "yes", "1", "2"], blind)
    assert [scores[key] for key in ("accuracy", "question_only", "most_frequent")] == [50, 75, 25]
    assert scores["per_type"]["check"]["question_only"] == 100
    assert scores["per_class"] == {"1": 100, "2": 100, "3": 0, "no": 0, "yes": 100}


def test_a_run_that_counted_no_votes_resumes_without_them(tmp_path):
    Image.new("RGB", (4, 4)).save(image := tmp_path / "a.png")
    stored = {"image": "/gone.png", "question": "Why?", "answer": ["a", "b"], "split": "train"}
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(stored | {"sha256": digest(image)}))
    (tmp_path / "t.csv").write_text("image,question,answer\na.png,Why?,b|b|a\n")
    table = load_table(tmp_path / "t.csv", val_share=0)
    assert table.records[0].credit == {"a": 0.5, "b": 1}
    (row,) = read_rows(path).found_in(table, Pixels(rk.training.Settings())).records
    assert (row.image, row.credit) == (str(image), {"a": 1, "b": 1})
