"""The linear probe that a run starts from."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression

import relvit_keras as rk
from relvit_keras.data.tables.records import multi_hot
from relvit_keras.metrics.paired import headlines
from relvit_keras.progress import progress
from relvit_keras.runs.folder import RunFolder
from relvit_keras.tasks.probe import fit_probe
from relvit_keras.tasks.tables import task_of
from relvit_keras.training import Settings
from relvit_keras.training.checkpoint import restore_part
from relvit_keras.training.comparison import last_epochs_scores
from tests.backbones.checkpoints import save_checkpoint
from tests.helpers import assert_all_close, assert_same_checkpoint, to_numpy, values

SMALL = Settings(backbone="tiny_cnn", image_size=16)
ONE_EPOCH = replace(SMALL, probe="on", epochs=1)


def history(run):
    return json.loads((run / "history.json").read_text())


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    save_checkpoint("dinov2", folder := tmp_path_factory.mktemp("dinov2"))
    return "--backbone", folder, "--image-size", 32


@pytest.mark.parametrize(
    ("head", "exclusive"), [("flat", "on"), ("flat", "off"), ("factored", "off")]
)
def test_it_is_scikit_learns_logistic_regression(scenes, head, exclusive):
    table = rk.data.load_table(scenes, val_share=0)
    model = rk.models.InteractionClassifier(
        rk.backbones.from_preset("tiny_cnn", 16), table.labels, head
    )
    fit_probe(model, table, replace(SMALL, exclusive=exclusive).for_table(table))

    rows = table.rows("train")
    images = np.stack([rk.data.prepare_image(row.image, 16, "crop") for row in rows])
    features = model.embed(images)
    normalized = to_numpy(model.scorer.norm(features))
    logits, targets = to_numpy(model(images)), multi_hot(rows, table.labels)
    regression = LogisticRegression(C=0.1, tol=1e-8, max_iter=2000)

    def chance_of(present):
        weights = 1 + 9 * present
        return regression.fit(normalized, present, weights).predict_proba(normalized)[:, 1]

    if exclusive == "on":
        expected = regression.fit(normalized, targets.argmax(1)).predict_proba(normalized)
    elif head == "flat":
        expected = np.transpose([chance_of(column) for column in targets.T])
    else:
        parts = np.array([row.labels[0].split(":") for row in rows])
        pairs = [label.split(":") for label in table.labels]
        expected = np.transpose(
            [chance_of(parts[:, 0] == verb) * chance_of(parts[:, 1] == x) for verb, x in pairs]
        )
    found = softmax(logits, axis=1) if exclusive == "on" else expit(logits)
    assert np.ptp(expected, axis=0).max() > 0.05
    np.testing.assert_allclose(found, expected, atol=5e-3)


@pytest.mark.parametrize(
    ("changes", "applies"),
    [
        ({"backbone": "pvt_v2_b0"}, True),
        ({"backbone": "pvt_v2_b0", "probe": "off"}, False),
        ({"backbone": "pvt_v2_b0", "recipe": {"name": "hico"}}, False),
        ({}, False),
        ({"probe": "on"}, True),
    ],
)
def test_it_is_for_an_untrained_head_on_a_pretrained_backbone(scenes, changes, applies):
    table = rk.data.load_table(scenes)
    model = rk.models.InteractionClassifier(rk.backbones.from_preset("tiny_cnn", 16), table.labels)
    settings = replace(SMALL, **changes).for_table(table)
    assert bool(task_of(table).probe(model, table, settings)) == applies
    model.scorer.norm.gamma.assign(model.scorer.norm.gamma * 0.99)
    assert task_of(table).probe(model, table, settings) is None


@pytest.mark.slow_on("tensorflow", "jax")
def test_a_run_that_only_gets_worse_keeps_its_probe(relvit, scenes, tmp_path):
    # Validation rows that are copies of training rows, but for their bytes, suit the probe.
    table = rk.data.load_table(scenes, val_share=0)
    lines = ["image,labels,split"] + [f"{r.image},{r.labels[0]},train" for r in table.rows("train")]
    for number, row in enumerate(table.rows("train")[:24]):
        (copy := tmp_path / f"{number}.png").write_bytes(Path(row.image).read_bytes() + b"\0")
        lines.append(f"{copy},{row.labels[0]},val")
    (path := tmp_path / "table.csv").write_text("\n".join(lines))
    flags = "--backbone", "tiny_cnn", "--image-size", 16, "--probe", "on", "--aux", "esvit"
    flags += "--epochs", 1, "--learning-rate", 1
    printed = relvit("train", path, "--out", run := tmp_path / "run", *flags)

    probe, last = history(run)
    assert f"{probe['val_map']:.1f} from a linear probe" in printed
    assert "No epoch did better" in printed and probe["val_map"] > last["val_map"] + 10
    assert headlines(rk.load_run(run).evaluate())["val"] == pytest.approx(probe["val_map"], abs=5)
    assert last_epochs_scores(RunFolder(run))["val"] < probe["val_map"] - 10


def test_the_last_epochs_weights_come_out_of_the_checkpoint(scenes, tmp_path):
    table = rk.data.load_table(scenes)
    model = rk.models.InteractionClassifier(rk.backbones.from_preset("tiny_cnn", 16), table.labels)
    kept = rk.train(table, tmp_path, Settings(epochs=1, aux="relvit"), model=model).model
    for weight in kept.weights:
        weight.assign(np.zeros(weight.shape))
    restore_part(tmp_path / "checkpoint.safetensors", kept)
    assert_all_close(values(kept.weights), values(model.weights))


def test_training_goes_on_from_a_tenth_of_it(scenes):
    table = rk.data.load_table(scenes)
    model = rk.models.InteractionClassifier(rk.backbones.from_preset("tiny_cnn", 16), table.labels)
    with task_of(table).probe(model, table, replace(SMALL, probe="on").for_table(table)):
        whole = values(model.scorer.dense.weights)
    assert_all_close(values(model.scorer.dense.weights), [x / 10 for x in whole], atol=1e-7)


def test_a_pretrained_backbone_gets_one_unasked(relvit, scenes, pretrained, tmp_path):
    command = "train", scenes, "--out", tmp_path, *pretrained, "--epochs", 1
    assert "from a linear probe" in relvit(*command)
    assert [logs["epoch"] for logs in history(tmp_path)] == [0, 1]


@pytest.fixture(scope="module")
def probed(scenes, tmp_path_factory):
    """A folder with a run that `stopped` after its probe, and the `whole` one."""

    class Failing(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            raise ZeroDivisionError

    folder = tmp_path_factory.mktemp("probed")
    with pytest.raises(ZeroDivisionError):
        rk.train(scenes, folder / "stopped", ONE_EPOCH, callbacks=[Failing()])
    rk.train(scenes, folder / "whole", ONE_EPOCH)
    return folder


@pytest.mark.parametrize("lost", [[], ["checkpoint.safetensors"]])
def test_a_run_that_stops_after_its_probe_ends_as_if_it_had_not(probed, scenes, tmp_path, lost):
    run = shutil.copytree(probed / "stopped", tmp_path / "run")
    for name in lost:
        (run / name).unlink()
    rk.train(scenes, run, ONE_EPOCH, resume=True)
    assert_same_checkpoint(run, probed / "whole")
    assert [logs["epoch"] for logs in history(run)] == [0, 1]


def test_a_head_that_is_a_probe_is_not_fitted_again(scenes):
    table = rk.data.load_table(scenes)
    model = rk.models.InteractionClassifier(rk.backbones.from_preset("tiny_cnn", 16), table.labels)
    fit_probe(model, table, settings := replace(SMALL, probe="on").for_table(table))
    assert task_of(table).probe(model, table, settings) is None


def test_patience_is_not_spent_on_epochs_that_improve_below_the_probe(scenes, tmp_path):
    class Climbing(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["val_map"] = [1, 2, 0, 3][epoch]

    settings = replace(SMALL, probe="on", epochs=4, patience=1)
    rk.train(scenes, tmp_path, settings, callbacks=[Climbing()])
    assert [logs["epoch"] for logs in history(tmp_path)] == [0, 1, 2, 3]


@pytest.mark.parametrize(("spoiled", "other"), [(False, "words"), (True, "probe")])
def test_a_text_head_starts_as_the_better_of_its_words_and_its_probe(
    relvit, scenes, tmp_path, monkeypatch, spoiled, other
):
    def fitted_to_val(classifier, table, settings, tokens):
        rows = tuple(replace(row, split="train") for row in table.rows("val"))
        fit_probe(classifier, replace(table, records=rows), settings, tokens)
        kernel = classifier.scorer.dense.kernel
        kernel.assign(kernel * (-1 if spoiled else 1))

    monkeypatch.setattr("relvit_keras.tasks.probe.fit_probe", fitted_to_val)
    save_checkpoint("siglip", folder := tmp_path / "siglip")
    flags = "--backbone", folder, "--image-size", 32, "--trainable-blocks", 1, "--epochs", 1
    printed = relvit("train", scenes, "--out", tmp_path / "run", *flags)
    assert "from the labels' words alone and" in printed and "from a linear probe" in printed
    start = history(tmp_path / "run")[0]
    assert start["val_map"] > start[f"{other}_val_map"]


def test_it_tells_of_its_progress(scenes, caplog, monkeypatch):
    monkeypatch.setattr("relvit_keras.progress.SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr("relvit_keras.tasks.regression.progress", partial(progress, mininterval=0))
    table = rk.data.load_table(scenes)
    backbone = rk.backbones.from_preset("tiny_cnn", 16)
    with caplog.at_level("INFO", "relvit_keras"):
        fit_probe(
            rk.models.InteractionClassifier(backbone, table.labels), table, SMALL.for_table(table)
        )
    assert "Fitting the probe, with a penalty of 1000: 1 done" in caplog.text
