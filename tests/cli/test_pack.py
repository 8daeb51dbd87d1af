"""A packed run: what it holds, and what takes it."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

import relvit_keras as rk
from tests.helpers import python, train
from tests.training.test_hub import NAME, hub  # noqa: F401

ODD = "<img src=x> [a](b)"


@pytest.fixture(scope="module")
def shared(things, siglip, tmp_path_factory):
    """A packed run whose run, table, photos and backbone are gone; and what that run predicted."""
    home = tmp_path_factory.mktemp("private")
    table = shutil.copytree(things.parent, home / "photos") / things.name
    table.write_text(table.read_text().replace("cone", ODD))
    (words := home / "words.csv").write_text("label,description\nball,the quick fox\n")
    flags = "--backbone", shutil.copytree(siglip, home / "siglip"), "--image-size", 32
    run = rk.load_run(train(table, home / "run", *flags, "--descriptions", words))
    expected = run.predict(things.with_name("images"))
    packed = run.pack(tmp_path_factory.mktemp("shared") / "things")
    shutil.rmtree(home)
    return packed, expected, home


def test_it_predicts_the_same_in_a_fresh_process(shared, things, tmp_path, monkeypatch):
    packed, expected, _ = shared
    monkeypatch.setenv("RELVIT_CACHE", str(tmp_path))
    script = f"""
from relvit_keras import models
import json, keras
assert len(keras.saving.load_model({str(packed / "model.keras")!r}).labels) == 3
import relvit_keras as rk
print(json.dumps(rk.load_run({str(packed)!r}).predict({str(things.with_name("images"))!r})))
"""
    assert json.loads(python("-c", script)) == expected


def test_it_holds_no_checkpoint_row_or_path(shared):
    packed, _, home = shared
    files = {path.name: path.read_bytes() for path in packed.iterdir()}
    assert files.keys().isdisjoint({"rows.jsonl", "checkpoint.safetensors", "history.json"})
    for secret in (home.name, str(home.parent), "train_0000", "words.csv", "things.csv"):
        assert not [name for name, content in files.items() if secret.encode() in content]
    assert json.loads(files["run.json"])["concepts"] == []


def test_the_card_is_the_hubs_and_labels_stay_text(shared):
    card = huggingface_hub.ModelCard.load(shared[0] / "README.md")
    scores = json.loads((shared[0] / "metrics.json").read_text())
    assert card.data.pipeline_tag == "image-classification"
    found = {result.dataset_split: result.metric_value for result in card.data.eval_results}
    assert found == {split: own["map"] for split, own in scores.items()}
    assert "{:.1f} to {:.1f}".format(*scores["test"]["interval"]) in card.text
    assert r"\<img src\=x\> \[a\]\(b\)" in card.text


def test_no_later_run_scores_its_photos(relvit, shared, things, scenes, tmp_path):
    (table := things.with_name("all.csv")).write_text(things.read_text().replace(",train", ",test"))
    test = relvit("evaluate", shared[0], table, "--json")["test"]
    assert (test["rows"], test["left_out"]) == (12, 60)
    table.write_text(things.read_text().replace(",test", ",train").replace("cone", ODD))
    train(table, tmp_path, "--init-from", shared[0], "--epochs", 1)
    assert all("test_" in row.image for row in rk.load_run(tmp_path).rows.rows("val"))


def test_what_needs_the_rows_says_so(relvit, shared, things):
    for command in ("evaluate", "audit", "report"):
        assert "is packed" in relvit(command, shared[0], status=1)
    assert "is packed" in relvit("train", things, "--out", shared[0], "--resume", status=1)
    assert "is in the way" in relvit("pack", shared[0], "--out", shared[0], status=1)


def test_it_is_taken_from_the_hub(relvit, shared, things, hub, tmp_path):  # noqa: F811
    assert "it has no run.json" in relvit("predict", NAME, things.parent, status=1)
    hub.folder, hub.main, images = shared[0], "c" * 40, things.with_name("images")
    shutil.rmtree(huggingface_hub.constants.HF_HUB_CACHE)
    assert relvit("predict", NAME, images, "--json") == shared[1]
    hub.asked.clear()
    relvit("embed", NAME, images, "--out", tmp_path / "features.npy")
    assert np.load(tmp_path / "features.npy").shape == (72, 16) and not hub.asked
    assert "can't be changed" in relvit("calibrate", NAME, things, status=1)
    (table := things.with_name("new.csv")).write_text(
        things.read_text().replace(",test", ",train").replace("cone", ODD)
    )
    train(table, tmp_path / "run", "--init-from", NAME, "--epochs", 1)


@pytest.mark.quick_on("tensorflow")
def test_it_exports(relvit, shared, things, tmp_path):
    relvit("export", shared[0], "--format", "onnx", "--to", tmp_path)
    found = relvit("predict", tmp_path, things.with_name("images"), "--json")
    for key in ("present", "unfamiliar"):
        assert [x[key] for x in found] == [x[key] for x in shared[1]]


def test_a_question_model_keeps_no_question(
    relvit, question_run, plain_table, tmp_path, monkeypatch
):
    monkeypatch.setattr("relvit_keras.runs.packing.parser_if_possible", lambda run: None)
    run = rk.load_run(question_run)
    packed, row = rk.load_run(run.pack(tmp_path)), run.rows.records[0]
    assert packed.predict(row.image, row.question) == run.predict(row.image, row.question)
    words = " ".join(rk.language.split_words(row.question))
    assert words not in (tmp_path / "inherited.json").read_text()
    found, own = packed.evaluate(plain_table)["test"], run.evaluate()["test"]
    assert (found["accuracy"], found["question_only"]) == (own["accuracy"], None)
    del packed.manifest.versions["parser"]  # As after training on a table's own trees.
    with pytest.raises(rk.InputError, match="a table with the column 'heads'"):
        packed.predict(row.image, row.question)


def test_a_run_of_the_first_release_keeps_what_is_present(tmp_path):
    run = rk.load_run(Path(__file__).parents[1] / "compatibility/stored/e3adb3c/run")
    images = run.folder.path / "scenes/images"
    assert rk.load_run(run.pack(tmp_path)).predict(images) == run.predict(images)
