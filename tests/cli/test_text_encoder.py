"""`--text-encoder`, from training to a server."""

import json
import shutil

import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras.data import word_vectors
from relvit_keras.models.text_encoder import TextEncoder
from tests.backbones.checkpoints import save_text_encoder
from tests.helpers import QUESTION_FLAGS, assert_same_checkpoint, to_numpy, train
from tests.snapshots import copied_after_one_epoch


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    save_text_encoder(folder := tmp_path_factory.mktemp("bert"))
    return folder


@pytest.fixture(scope="module")
def flags(bert):
    return *QUESTION_FLAGS, "--aux", "none", "--rubi", "--max-words", 11, "--text-encoder", bert


@pytest.fixture(scope="module")
def run(question_scenes, flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    with copied_after_one_epoch(folder, folder.with_name("unfinished")):
        return train(question_scenes, folder, *flags)


@pytest.mark.quick_on("tensorflow", "torch")
@pytest.mark.slow_on("tensorflow")
def test_training_leaves_it_frozen_and_scores_as_predict_does(run, bert):
    loaded = rk.load_run(run)
    assert loaded.settings.text_encoder == str(bert)
    fresh = rk.backbones.text_encoder(bert)
    for kept, original in zip(loaded.model.text_encoder.weights, fresh.weights, strict=True):
        np.testing.assert_array_equal(kept.numpy(), original.numpy())
    best = max(epoch["val_accuracy"] for epoch in json.loads((run / "history.json").read_text()))
    assert loaded.evaluate()["val"]["accuracy"] == pytest.approx(best)


def test_it_reads_each_distinct_question_once(run, question_scenes, monkeypatch):
    model, table, read = rk.load_run(run).model, rk.data.load_table(question_scenes), []
    predict = TextEncoder.predict_on_batch
    monkeypatch.setattr(word_vectors, "_BATCH_SIZE", 1)  # So that no row only fills a batch up.
    monkeypatch.setattr(
        TextEncoder, "predict_on_batch", lambda self, x: read.append(x) or predict(self, x)
    )
    options = {"encoder": model.encoder, "views": False}
    stored = rk.data.batches(table, "train", 16, text_encoder=model.text_encoder, **options)
    (once, _), (each_step, _) = map(
        next, map(iter, (stored, rk.data.batches(table, "train", 16, **options)))
    )
    assert len(read) == len(set(table.questions("train"))) < len(table.rows("train"))
    assert "pieces" not in once

    def outputs(batch):
        return to_numpy(model({key: value.numpy() for key, value in batch.items()}))

    np.testing.assert_allclose(*map(outputs, (once, each_step)), atol=1e-5)


def test_a_stopped_run_resumes_exactly(relvit, run, question_scenes, flags, tmp_path):
    stopped = shutil.copytree(run.with_name("unfinished"), tmp_path / "run")
    arguments = "train", question_scenes, "--out", stopped
    assert "began with text_encoder" in relvit(*arguments, *flags[:-2], "--resume", status=1)
    relvit(*arguments, *flags, "--resume")
    assert_same_checkpoint(stopped, run)


def test_the_run_holds_its_encoder_and_can_start_another(run, bert, question_scenes, tmp_path):
    image = question_scenes.parent / "images/test_00000.png"
    moved = shutil.move(bert, tmp_path / "moved")
    try:
        zebra, okapi = rk.load_run(run).predict(image, ["Zebra?", "Okapi?"], top=1)
        train(
            question_scenes, tmp_path / "next", "--init-from", run, "--epochs", 1, "--aux", "none"
        )
    finally:
        shutil.move(moved, bert)
    assert zebra["predictions"][0]["score"] != okapi["predictions"][0]["score"]
    assert rk.load_run(tmp_path / "next").settings.text_encoder == str(bert)


@pytest.mark.parametrize(
    ("more", "message"),
    [(["--glove", "glove.txt"], "choose one"), ([], "absent: no such text encoder")],
)
def test_a_refusal_leaves_no_folder(relvit, question_scenes, tmp_path, more, message):
    out, flags = tmp_path / "run", (*QUESTION_FLAGS, "--text-encoder", "absent", *more)
    assert message in relvit("train", question_scenes, "--out", out, *flags, status=1)
    assert not out.exists()
