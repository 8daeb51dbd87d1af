"""`relvit predict` on an ONNX export, against the run or the model that it came from."""

import json
import os
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest

import relvit_keras as rk
from tests.helpers import ROOT, train
from tests.serving import models
from tests.serving.checks import assert_same_predictions

QUESTION = "Is there a red circle?"
slow = pytest.mark.slow
ALONE = """
import sys
class Absent:
    names = sys.argv.pop(1).split()
    def find_spec(self, name, *_):
        if name in self.names:
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Absent())
from relvit_keras.cli.main import main
assert main() == 0
assert not {"keras", "tensorflow", "jax", "torch"} & set(sys.modules)
"""


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    """Its export, `onnx` beside it, has the versions 1 and 9, and 10 after `calibrate`."""
    flags = "--backbone", "tiny_cnn", "--image-size", 16, "--epochs", 1, "--framing", "pad"
    folder = train(scenes, tmp_path_factory.mktemp("onnx") / "run", *flags)
    run, export = rk.load_run(folder), folder.with_name("onnx")
    shutil.copytree(run.export(export, format="onnx"), export / "9")
    run.calibrate(recall=0.5)
    run.export(export, format="onnx")
    return folder


@pytest.fixture(scope="module")
def export(run):
    return run.with_name("onnx")


@pytest.fixture(scope="module")
def routed(question_run, tmp_path_factory):
    return rk.load_run(question_run).export(tmp_path_factory.mktemp("routed"), format="onnx")


@pytest.fixture(scope="module")
def regions(tmp_path_factory):
    return models.export(
        models.stored_model("regions"), tmp_path_factory.mktemp("onnx"), format="onnx"
    )


@pytest.fixture
def features(tmp_path):
    """A file for each row of `models.FEATURES`."""
    for row, array in enumerate(models.FEATURES):
        np.save(tmp_path / f"{row}.npy", array)
    return sorted(map(str, tmp_path.glob("*.npy")))


@pytest.fixture
def copy(export, tmp_path):
    return shutil.copytree(export / "10", tmp_path / "copy")


def change_card(version, change):
    card = json.loads((version / "card.json").read_text())
    change(card)
    (version / "card.json").write_text(json.dumps(card))


def predict_alone(*arguments, absent=""):
    """In a new process, which must load no backend, and where `absent` can't be imported."""
    command = [sys.executable, "-c", ALONE, absent, "predict", *map(str, arguments), "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def answer_all(relvit, export, images, folder):
    """The scores for `models.QUESTIONS`, in the order of the labels."""
    rows = zip(images, models.QUESTIONS, strict=True)
    lines = [json.dumps({"image": image, "question": text or "?"}) for image, text in rows]
    (table := folder / "table.jsonl").write_text("\n".join(lines))
    results = relvit("predict", export, "--table", table, "--json")
    found = [{guess["label"]: guess["score"] for guess in row["predictions"]} for row in results]
    return [[row[label] for label in models.LABELS] for row in found]


def test_it_predicts_as_its_run_does(relvit, run, export, scenes):
    flags = "--table", scenes, "--json"
    expected = relvit("predict", run, *flags, "--top", 99)
    assert len({tuple(result["present"]) for result in expected}) > 1
    for path in (export, export / "10", export / "10/model.onnx"):
        results = relvit("predict", path, *flags, "--top", 3)
        assert_same_predictions(results, expected)
        assert {len(result["predictions"]) for result in results} == {3}
        assert [x["present"] for x in results] == [x["present"] for x in expected]


def test_a_card_says_whether_the_best_label_needs_a_threshold(relvit, copy, photos):
    change_card(copy, lambda card: card.update(thresholds=[1] * 12, top_is_present=True))
    (result,) = relvit("predict", copy, photos[0], "--json")
    assert result["present"] == [result["predictions"][0]["label"]]
    change_card(copy, lambda card: card.pop("top_is_present"))
    assert relvit("predict", copy, photos[0], "--json")[0]["present"] == []


def test_it_writes_a_csv_and_passes_over_bad_images(relvit, export, photos, tmp_path):
    (broken := tmp_path / "broken.png").write_text("broken")
    command = "predict", export, photos[0], broken, "--top", 1, "--csv", tmp_path / "out.csv"
    assert "broken.png: not an image" in relvit(*command, status=1)
    assert "passed over 1 image" in relvit(*command, "--skip-bad-images")
    header, row = (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()
    assert header == "image,label,score,present,unfamiliar" and row.startswith(photos[0])


def test_it_needs_no_backend_installed(run, export, photos):
    absent = "keras keras_hub tensorflow tensorflow_serving tf2onnx onnx jax torch spacy"
    results = predict_alone(export, *photos, "--import", "unneeded", absent=absent)
    assert_same_predictions(results, rk.load_run(run).predict(photos, top=99))


@slow
def test_a_routed_one_parses_with_no_backend(question_run, routed, photos, tmp_path, monkeypatch):
    expected = rk.load_run(question_run).predict(photos, QUESTION, top=99)
    monkeypatch.setenv("RELVIT_CACHE", str(tmp_path))  # So that spaCy has to run.
    assert_same_predictions(predict_alone(routed, *photos, "--question", QUESTION), expected)


@slow
def test_a_routed_one_takes_a_tables_trees(relvit, question_run, routed, question_scenes):
    flags = "--table", question_scenes, "--json"
    expected = relvit("predict", question_run, *flags, "--top", 99)
    assert_same_predictions(relvit("predict", routed, *flags), expected)


@slow
def test_a_text_encoder_gets_its_pieces(relvit, photos, tmp_path):
    model = models.stored_model("bert")
    scores = answer_all(
        relvit, models.export(model, tmp_path / "bert", format="onnx"), photos, tmp_path
    )
    np.testing.assert_allclose(scores, models.scores_of(model, photos), atol=1e-4, rtol=0)


def test_region_features_come_from_files(relvit, regions, features, photos, tmp_path):
    expected = models.scores_of(models.stored_model("regions"), photos)
    np.testing.assert_allclose(answer_all(relvit, regions, features, tmp_path), expected, atol=1e-4)
    np.save(short := tmp_path / "short.npy", models.FEATURES[0, :2])
    for wrong in (photos[0], 42, short):
        printed = relvit("predict", regions, wrong, "--question", "Is it?", status=1)
        assert "Give a .npy file of floats of shape (5, 6)" in printed


def test_questions_are_checked_as_by_a_run(relvit, export, regions, features, photos, scenes):
    assert "needs a question" in relvit("predict", regions, features[0], status=1)
    assert "no such column" in relvit("predict", regions, "--table", scenes, status=1)
    assert "knows no word" in relvit("predict", regions, features[0], "--question", "Wieso?")
    printed = relvit("predict", regions, features[0], "--question", "is it red " * 3, status=1)
    assert "has 9 words, and the model reads 8" in printed
    assert "model.onnx holds" in relvit("predict", export, photos[0], "--question", "A?", status=1)


@pytest.mark.parametrize("place", ["1/parser", "parser"])
def test_it_may_not_bring_its_own_parser(place, relvit, regions, features, tmp_path, monkeypatch):
    version = shutil.copytree(regions, tmp_path / "model/1")
    (own := tmp_path / "model" / place).mkdir()
    monkeypatch.chdir(version)
    for name in (str(own), os.path.relpath(own)):
        routed = {"parser": name, "num_layers": 1}
        change_card(version, lambda card, routed=routed: card["question"].update(routed))
        for path in (version.parent, ".", "model.onnx"):
            printed = relvit("predict", path, features[0], "--question", QUESTION, status=1)
            assert "brings its own parser" in printed


def test_inputs_that_a_command_cannot_give_are_named(relvit, photos, tmp_path):
    inputs = {"image": keras.Input((2, 2, 3), name="image"), "age": keras.Input((3,), name="age")}
    model = keras.Model(inputs, inputs["image"][:, 0, 0] / 255 + inputs["age"])
    options = {"labels": list("abc"), "activation": "softmax", "example": {"age": np.ones((1, 3))}}
    path = rk.serving.export(model, tmp_path, format="onnx", image_size=2, **options)
    assert "also takes 'age'" in relvit("predict", path, photos[0], status=1)


def test_what_only_a_run_can_do_is_refused(relvit, export, photos, tmp_path):
    labels = json.loads((export / "1/labels.json").read_text())
    relvit("predict", export, photos[0], "--labels", "|".join(labels))
    printed = relvit("predict", export, photos[0], "--labels", labels[0], status=1)
    assert "model.onnx scores only the labels that it was exported with" in printed
    printed = relvit("embed", export, photos[0], "--out", tmp_path / "out.npy", status=1)
    assert "is an export, and embed needs a run" in printed


@pytest.mark.parametrize("file", ["saved_model.pb", "model.tflite"])
def test_another_format_is_refused(file, relvit, photos, tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / file).touch()
    for path in (tmp_path, tmp_path / "1", tmp_path / "1" / file):
        assert f"{file}: predict runs only an ONNX" in relvit("predict", path, photos[0], status=1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 2, "classes": {}}, "card.json: its format version is 2"),
        ({"format_version": "1"}, "card.json: Expected `int`, got `str`"),
        ({"activation": "tanh"}, "card.json: Invalid enum value 'tanh'"),
        ({"thresholds": [0.5]}, "card.json: it must have one threshold for each class"),
        ({"classes": ["a", "a"]}, "card.json: its classes must be a list of distinct names"),
        ({"classes": ["a"], "thresholds": [0.5]}, "card.json lists 1 label, but model.onnx"),
        ({"image": {"size": 17, "framing": "pad"}}, "card.json describes the inputs"),
        ({"image": None}, "card.json: it describes neither an image nor region features"),
    ],
)
def test_a_wrong_card_is_named(changes, cause, relvit, copy, photos):
    change_card(copy, lambda card: card.update(changes))
    assert cause in relvit("predict", copy, photos[0], status=1)


@pytest.mark.parametrize(
    ("name", "cause"), [("card.json", "not JSON"), ("model.onnx", "ONNX Runtime can't open it")]
)
def test_a_cut_or_missing_file_is_named(name, cause, relvit, copy, photos):
    file = copy / name
    file.write_bytes(file.read_bytes()[:200])
    assert f"{file}: {cause}" in relvit("predict", copy, photos[0], status=1)
    file.unlink()
    assert f"{file}: no such file".lower() in relvit("predict", copy, photos[0], status=1).lower()


def test_a_missing_runtime_is_named(relvit, export, photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnxruntime" in relvit("predict", export, photos[0], status=1)
