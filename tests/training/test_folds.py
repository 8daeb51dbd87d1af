"""A frozen backbone's head: cross-validated, and then fitted to all training rows."""

import json
import shutil
from dataclasses import replace

import keras
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict

import relvit_keras as rk
from relvit_keras.data.images import digest
from relvit_keras.data.tables.records import Record, multi_hot
from relvit_keras.data.tables.splits import folds_of
from relvit_keras.models.heads import TextHead
from relvit_keras.tasks import prompts
from relvit_keras.tasks.regression import Regression
from relvit_keras.training import Settings
from relvit_keras.training.spec import Parts, RunSpec
from tests.helpers import to_numpy, train

FROZEN = "--backbone", "tiny_cnn", "--image-size", 16, "--trainable-blocks", 0


@pytest.fixture(scope="module")
def folded(things, tmp_path_factory):
    return train(things, tmp_path_factory.mktemp("runs") / "folded", *FROZEN, "--folds", 4)


def test_the_text_head_is_scikit_learns_regression_on_standardised_channels():
    rng, head = np.random.default_rng(0), TextHead(list("abc"))
    classes = rng.integers(3, size=90)
    features = (rng.normal(size=(90, 4)) + np.eye(4)[classes]) * [0.5, 1, 2, 1]
    head.build(features.shape)
    regression = Regression.of(head, features, np.eye(3)[classes], None)
    next(regression.fits(np.arange(90), [30.0], "")).assign_to(head)

    inputs = 2 * features / np.linalg.norm(features, axis=1, keepdims=True)
    even = inputs / inputs.std(axis=0) * np.sqrt(inputs.var(axis=0).mean())
    expected = LogisticRegression(C=1 / 30, tol=1e-8).fit(even, classes).predict_proba(even)
    found = softmax(to_numpy(head(features.astype("float32"))), axis=1)
    np.testing.assert_allclose(found, expected, atol=0.003)


def test_folds_keep_groups_whole_and_share_out_each_label():
    rows = [Record(f"{n}.png", ("ab"[n // 20],), (), "train", f"g{n // 2}") for n in range(40)]
    folds = folds_of(rows, 5, seed=0)
    assert sorted(np.concatenate([held for _, held in folds])) == list(range(40))
    for fitted, held in folds:
        assert {rows[n].group for n in fitted}.isdisjoint(rows[n].group for n in held)
        assert sorted(rows[n].labels[0] for n in held) == list("aaaabbbb")
    assert len(folds_of(rows[17:23], 5, seed=0)) == 3


def test_a_rare_label_takes_only_its_own_row_out_of_the_folds():
    labels = ["rare" if n == 3 else "ab"[n % 2] for n in range(40)]
    rows = [Record(f"{n}.png", (x,), (), "train", f"g{n // 8}") for n, x in enumerate(labels)]
    folds = folds_of(rows, 5, seed=0)
    assert set(range(40)).difference(*(held for _, held in folds)) == {3}
    for fitted, held in folds:
        assert {rows[n].group for n in fitted}.isdisjoint(rows[n].group for n in held)


def test_a_label_in_one_group_is_fitted_and_never_scored(relvit, things, tmp_path):
    rows = [line.split(",") for line in things.read_text().splitlines()[1:61]]
    lines = [f"{image},{label},{label if label == 'box' else image}" for image, label, _ in rows]
    (table := things.with_name("grouped.csv")).write_text("\n".join(["image,labels,group", *lines]))
    val = relvit("train", table, "--out", tmp_path, *FROZEN, "--folds", 3, "--json")["val"]
    assert (val["rows"], val["no_positives"]) == (40, ["box"])
    card = rk.load_run(tmp_path).pack(tmp_path / "packed") / "README.md"
    assert "val leaves out 1 of the 3 labels" in card.read_text()
    assert not [
        x for x in relvit("audit", tmp_path, "--json") if x["labels"] == ["box"] and x["suggested"]
    ]
    assert "20 rows that the model was trained on" in relvit("evaluate", tmp_path, table)


def test_it_is_scikit_learns_regression_in_the_folds_and_on_all_rows(folded):
    run = rk.load_run(folded)
    rows, penalty = run.rows.rows("train"), run.folder.read_history()[0]["penalty"]
    assert (len(rows), run.rows.splits) == (60, ["train", "test"])
    images = [row.image for row in rows]
    features = to_numpy(run.model.scorer.norm(keras.ops.convert_to_tensor(run.embed(images))))
    targets = multi_hot(rows, run.labels)
    regression = LogisticRegression(C=1 / penalty, tol=1e-8, max_iter=2000)

    by_content = [replace(row, image=digest(row.image)) for row in rows]
    folds, classes = folds_of(by_content, 4, seed=0), targets.argmax(1)
    expected = cross_val_predict(regression, features, classes, cv=folds, method="predict_proba")
    outputs = np.array([row.outputs for row in run.scored_rows.rows("val")], float)
    np.testing.assert_allclose(softmax(outputs, axis=1), expected, atol=0.02)
    val = json.loads((folded / "metrics.json").read_text())["val"]
    assert (val["rows"], val["folds"]) == (60, 4)
    score = 100 * average_precision_score(targets, log_softmax(outputs, axis=1))
    assert val["map"] == pytest.approx(score) and val["interval"][0] < score

    whole = regression.fit(features, classes).predict_proba(features)
    found = [{x["label"]: x["score"] for x in one["predictions"]} for one in run.predict(images)]
    np.testing.assert_allclose([[x[k] for k in run.labels] for x in found], whole, atol=0.02)
    assert np.abs(whole - expected).max() > 0.05


def test_every_command_takes_the_out_of_fold_rows_as_val(relvit, folded, things, tmp_path):
    run = shutil.copytree(folded, tmp_path / "run")
    stored = relvit("evaluate", run, "--json")
    moved = shutil.copytree(things.parent, tmp_path / "moved") / things.name
    assert relvit("evaluate", run, moved, "--json")["val"] == stored["val"]
    assert relvit("calibrate", run, "--recall", 0.9, "--json")["rows"] == 60
    assert relvit("calibrate", run, moved, "--json")["rows"] == 60
    printed = relvit("train", moved, "--out", run, *FROZEN, "--folds", 4, "--resume")
    assert "in 4 folds" in printed and "Fitted" not in printed
    assert "warning" not in relvit("report", run)

    # A part of the training rows could be picked to flatter the run.
    (some := moved.with_name("some.csv")).write_text("\n".join(moved.read_text().split("\n")[:9]))
    assert list(relvit("evaluate", run, some, "--json")) == ["train"]
    (run / "out_of_fold.safetensors").write_bytes(b"cut")
    assert "out_of_fold.safetensors: not a whole file" in relvit("evaluate", run, status=1)


@pytest.mark.parametrize(
    ("changes", "parts", "folds"),
    [
        ({}, {}, 5),
        ({"head": "flat", "seed": 3}, {}, 5),
        ({"folds": 0}, {}, 0),
        ({"epochs": 0}, {}, None),
        ({"learning_rate": 0.01}, {}, None),
        ({"trainable_blocks": 1}, {}, None),
        ({"backbone": "tiny_cnn", "trainable_blocks": 0}, {}, None),
        ({}, {"is_watched": True}, None),
    ],
)
def test_it_is_the_default_unless_something_needs_epochs(
    scenes, siglip, tmp_path, changes, parts, folds
):
    settings = Settings(**{"backbone": str(siglip), "image_size": 32} | changes)
    table = rk.data.load_table(scenes)
    spec = RunSpec.resolve(tmp_path, table, settings, False, parts=Parts(**parts))
    assert spec.settings.folds == folds
    assert spec.table.val_split == (None if folds else "val")
    assert not rk.training.Experiment(tmp_path, table, settings).settings.folds


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((*FROZEN, "--epochs", 3), "epochs is for training by epochs"),
        (FROZEN[:4], "folds needs a frozen backbone"),
        ((*FROZEN, "--split-names", "test=val"), "take the place of folds"),
    ],
)
def test_what_rules_it_out_is_named(relvit, scenes, tmp_path, flags, message):
    assert message in relvit("train", scenes, "--out", tmp_path, "--folds", 5, *flags, status=1)


def test_the_users_own_validation_rows_are_not_trained_on(relvit, scenes, siglip, tmp_path):
    flags = "--backbone", siglip, "--image-size", 32, "--split-names", "test=val"
    val = relvit("train", scenes, "--out", tmp_path, *flags, "--json")["val"]
    run = rk.load_run(tmp_path)
    assert (run.settings.folds, val["rows"], "folds" in val) == (1, 12, False)
    assert val["map"] == pytest.approx(run.folder.read_history()[0]["val_map"], abs=0.5)


@pytest.mark.parametrize("given", [{}, {"prompt": "the {}"}])
def test_the_prompt_that_fits_is_chosen_and_kept(scenes, siglip, tmp_path, monkeypatch, given):
    table, settings = rk.data.load_table(scenes), Settings(backbone=str(siglip), image_size=32)
    words = rk.train(table, tmp_path / "words", replace(settings, epochs=0))
    rows = [row for row in table.records if row.split != "test"]
    features = words.embed([row.image for row in rows])
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    fitting = np.linalg.lstsq(features, 30.0 * multi_hot(rows, table.labels))[0].T

    def tower(_, groups, policy=None):
        """Only "a photo of a box oning." and its like mean anything."""
        known = {f"a photo of a {x.split(':')[1]} {x.split(':')[0]}ing.": x for x in table.labels}
        places = [table.labels.index(known[text]) if text in known else None for (text,) in groups]
        return np.array([0 * fitting[0] if n is None else fitting[n] for n in places])

    monkeypatch.setattr(prompts, "embed_sentences", tower)
    run = rk.train(table, tmp_path / "run", replace(settings, **given))
    assert run.settings.prompt == given.get("prompt", "a photo of a {object} {verb}ing.")
    assert run.model.scorer.text.numpy().any() == (not given)
    again = rk.train(table, tmp_path / "run", replace(settings, **given), resume=True)
    assert (
        again.predict(rows[0].image, labels=["no pair"])[0]["predictions"][0]["label"] == "no pair"
    )


def test_bare_numbers_get_no_words(things, siglip, tmp_path):
    text = things.read_text().replace("ball", "17").replace("box", "4").replace("cone", "230")
    (table := things.with_name("numbers.csv")).write_text(text)
    run = rk.train(table, tmp_path, Settings(backbone=str(siglip), image_size=32))
    assert np.ptp(run.model.scorer.text.numpy(), axis=0).max() == 0
    assert run.stored_scores()["test"]["map"] > 70
