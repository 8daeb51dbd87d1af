import json
import re
import runpy
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

import relvit_keras as rk
from relvit_keras.backbones import sources
from tests.helpers import BACKEND, PHOTO_FLAGS, ROOT, assert_same_checkpoint, python

PREDICT = "-m", "relvit_keras", "predict"


@pytest.fixture
def run(photo_run):
    return photo_run


def read(path):
    return json.loads(path.read_text())


def scores_of(results):
    return [{guess["label"]: guess["score"] for guess in row["predictions"]} for row in results]


def test_the_folder_describes_the_run(run):
    manifest, history = read(run / "run.json"), read(run / "history.json")
    assert (manifest["format_version"], manifest["backend"]) == (2, BACKEND)
    assert (manifest["settings"]["aux"], manifest["settings"]["head"]) == ("relvit", "factored")
    assert [epoch["epoch"] for epoch in history] == [1, 2]
    assert {"task_loss", "concept_local_loss", "teacher_entropy", "val_map"} <= history[0].keys()
    assert list(read(run / "metrics.json")) == ["val", "test"]


@pytest.mark.quick_on("tensorflow", "torch")
def test_evaluate_scores_what_predict_gives(relvit, run, scenes):
    rows = rk.data.load_table(scenes).rows("test")
    scores = scores_of(relvit("predict", run, *(row.image for row in rows), "--top", 99, "--json"))
    expected = {
        label: 100
        * average_precision_score([label in row.labels for row in rows], [s[label] for s in scores])
        for label in scores[0]
    }
    test = relvit("evaluate", run, "--per-class", "--json")["test"]
    assert test["per_class"] == pytest.approx(expected)
    assert test["map"] == pytest.approx(np.mean(list(expected.values())))
    assert "mAP (sklearn)" in relvit("evaluate", run, "--per-class")


def test_evaluate_takes_another_table(relvit, run, scenes, tmp_path):
    copy = shutil.copytree(scenes.parent, tmp_path / "copy") / scenes.name
    copy.write_text(re.sub(",(split|train|test)$", "", scenes.read_text(), flags=re.MULTILINE))
    own = relvit("evaluate", run, "--json")
    assert relvit("evaluate", run, "--json", copy) == own | {"test": own["test"] | {"left_out": 48}}
    copy.write_text(scenes.read_text().replace(",train", ",test"))
    assert "48 rows that the model was trained on are left out" in relvit("evaluate", run, copy)

    images = [shutil.copy(scenes.parent / f"images/test_000{i}.png", tmp_path) for i in range(2)]
    predicted = scores_of(relvit("predict", run, *images, "--top", 99, "--json"))
    # The one positive ranks second of two, which is an average precision of 50%.
    lower, higher = (images[i] for i in np.argsort([scores["on:box"] for scores in predicted]))
    (tmp_path / "new.csv").write_text(f"image,labels\n{lower},on:box|on:sofa\n{higher},\n")
    ((split, scores),) = relvit("evaluate", run, tmp_path / "new.csv", "--json").items()
    assert (split, scores["map"], scores["unknown_labels"]) == ("test", 50, ["on:sofa"])
    assert len(scores["no_positives"]) == 11


def test_predict_takes_paths_tables_and_pixels(relvit, run, scenes, tmp_path):
    image = scenes.parent / "images/test_0003.png"
    (expected,) = relvit("predict", run, "--json", image)
    scores = [guess["score"] for guess in expected["predictions"]]
    assert (expected["image"], len(scores)) == (str(image), 5)
    assert scores == sorted(scores, reverse=True)

    (tmp_path / "unlabelled.csv").write_text(f"image\n{image}\n")
    assert relvit("predict", run, "--table", tmp_path / "unlabelled.csv", "--json") == [expected]
    with Image.open(image) as picture:
        from_pixels = rk.load_run(run).predict(np.asarray(picture))
    assert from_pixels == [expected | {"image": 0}]
    assert "gone.png: No such file" in relvit("predict", run, tmp_path / "gone.png", status=1)
    assert "give either images or --table" in relvit("predict", run, status=1)


@pytest.mark.slow
@pytest.mark.slow_on("jax")
def test_the_other_backends_predict_the_same(relvit, run, scenes):
    arguments = run, "--table", scenes, "--top", 12, "--json"
    expected = scores_of(relvit("predict", *arguments))
    for other in sorted({"tensorflow", "jax", "torch"} - {BACKEND}):
        actual = scores_of(json.loads(python(*PREDICT, *arguments, "--backend", other)))
        assert actual == [pytest.approx(row, abs=1e-4) for row in expected]


@pytest.mark.quick_on("tensorflow", "torch")
def test_an_interrupted_run_resumes_to_the_same_state(relvit, run, scenes, tmp_path):
    stopped = shutil.copytree(run.with_name("unfinished"), tmp_path / "run")
    assert len(read(stopped / "history.json")) == 1
    relvit("train", scenes, "--out", stopped, *PHOTO_FLAGS, "--resume")
    assert_same_checkpoint(stopped, run)


@pytest.mark.slow
def test_the_recipe_does_what_train_does(run, scenes, tmp_path):
    assert "test: mAP (sklearn)" in python(
        "recipes/photos.py", scenes, "--out", tmp_path, *PHOTO_FLAGS
    )
    assert_same_checkpoint(tmp_path, run)


@pytest.mark.slow
def test_the_recipe_takes_the_projection_that_train_takes(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "UNTRAINED", ())
    flags = [scenes, "--out", tmp_path, *PHOTO_FLAGS, "--epochs", 1]
    monkeypatch.setattr(sys, "argv", ["photos.py", *map(str, flags)])
    runpy.run_path(str(ROOT / "recipes/photos.py"), run_name="__main__")
    settings = rk.load_run(tmp_path).settings
    assert (settings.aux_projection, settings.aux_weight) == ("dictionary", 1)


def test_nothing_is_overwritten(relvit, run, scenes, tmp_path):
    before = {path: path.read_bytes() for path in run.iterdir()}
    train = "train", scenes, "--out", run, *PHOTO_FLAGS
    assert "already holds a run" in relvit(*train, status=1)
    assert "already holds a run" in relvit("demo", "--out", run, status=1)
    assert "began with batch_size 16, not 8" in relvit(
        *train, "--resume", "--batch-size", 8, status=1
    )
    shorter = scenes.with_name("shorter.csv")
    shorter.write_text("".join(scenes.read_text().splitlines(keepends=True)[:-1]))
    assert "has 71 rows, and the run began with 72" in relvit(
        "train", shorter, *train[2:], "--resume", status=1
    )
    assert {path: path.read_bytes() for path in run.iterdir()} == before

    (tmp_path / "thesis.txt").touch()
    assert "is not empty" in relvit("train", scenes, "--out", tmp_path, *PHOTO_FLAGS, status=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--backbone", "huge"], "huge: no such backbone"),
        (["--backbone", "tiny", "--epochs", 0], "epochs must be above 0"),
        (["--aux", "relvit", "--trainable-blocks", 0], "could change nothing"),
        (["--backbone", "tiny", "--pooling", "class"], "needs a class token"),
    ],
)
def test_wrong_settings_leave_no_folder(relvit, scenes, tmp_path, flags, message):
    assert message in relvit("train", scenes, "--out", tmp_path / "run", *flags, status=1)
    assert not (tmp_path / "run").exists()


def test_a_folder_that_is_no_run_of_this_format_is_refused(relvit, tmp_path):
    assert "is not a run: it has no run.json" in relvit("evaluate", tmp_path, status=1)
    (tmp_path / "run.json").write_text('{"format_version": 3}')
    assert "its format version is 3" in relvit("evaluate", tmp_path, status=1)


@pytest.mark.slow
@pytest.mark.quick_on("tensorflow")
def test_the_quick_demo_learns_with_no_parser(relvit, tmp_path, monkeypatch):
    monkeypatch.setattr("relvit_keras.language.parser.find_spec", lambda name: None)
    scores = relvit("demo", "--quick", "--out", tmp_path / "demo", "--json")
    assert scores["test"]["map"] > scores["test"]["chance"] + 30
    answers = scores["questions"]["test"]
    assert answers["accuracy"] > answers["most_frequent"] + 10
    for page, heading in (("", "Token matches"), ("questions", "Parse tree and routing")):
        assert heading in (tmp_path / "demo" / page / "report.html").read_text(encoding="utf-8")

    moved = shutil.move(tmp_path / "demo", tmp_path / "moved")
    assert relvit("evaluate", moved, "--json")["test"] == scores["test"]
    row = rk.data.load_table(moved / "questions/scenes/table.csv").rows("test")[0]
    assert row.question in relvit(
        "predict", moved / "questions", row.image, "--question", row.question
    )
