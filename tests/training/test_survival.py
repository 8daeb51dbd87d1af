import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras.training import RunRecorder
from relvit_keras.training.checkpoint import read_training_state
from tests.helpers import ROOT, SHORT_FLAGS, assert_all_close, assert_same_checkpoint


@pytest.fixture
def command(scenes, tmp_path):
    return "train", scenes, "--out", tmp_path, *SHORT_FLAGS, "--resume"


@pytest.fixture
def during_training(monkeypatch):
    """`during_training(n, act)` calls `act(recorder)` once, as the nth batch from now starts."""

    def arrange(count, act):
        numbers = iter(range(1, 1000))

        def begin(recorder, batch, logs=None):
            if next(numbers) == count:
                act(recorder)

        monkeypatch.setattr(RunRecorder, "on_train_batch_begin", begin)

    return arrange


def process(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def reached(folder):
    place = read_training_state(folder / "checkpoint.safetensors")
    return len(place.history), place.batches


def assert_same_run(actual, expected):
    assert_same_checkpoint(actual, expected)
    assert_all_close(*(rk.load_run(run).model.get_weights() for run in (actual, expected)), 1e-5)
    histories = (json.loads((run / "history.json").read_text()) for run in (actual, expected))
    for left, right in zip(*histories, strict=True):
        for name in ("epoch", "loss", "val_loss", "val_map"):
            assert left[name] == pytest.approx(right[name], abs=1e-4), name


@pytest.mark.parametrize(
    "kills",
    [
        pytest.param(2, marks=pytest.mark.slow_on("tensorflow", "jax")),
        pytest.param(10, marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_ends_as_an_untouched_one(kills, relvit, command, untouched, tmp_path):
    command, moments = [*command, "--checkpoint-minutes", 1e-9], Counter()
    for moment in np.random.default_rng(1).integers(1, 9, kills):
        done = process("tests.training.killing", moment, *command)
        assert done.returncode == -signal.SIGKILL, done.stderr[-2000:]
        moments[done.stderr.split()[-1]] += 1
    print(
        f"Killed in {dict(moments)}, up to epoch and batch {reached(tmp_path)}", file=sys.__stderr__
    )
    assert moments["fsync"] and moments["on_train_batch_end"]
    relvit(*command)
    assert_same_run(tmp_path, untouched)
    assert not list(tmp_path.glob(".[!l]*"))
    assert len({path.stat().st_mode for path in tmp_path.glob("[!.]*")}) == 1


def test_a_signal_saves_first(relvit, command, untouched, tmp_path, during_training):
    during_training(6, lambda _: signal.raise_signal(signal.SIGINT))
    assert "is saved. Go on with --resume" in relvit(*command, status=130)
    assert reached(tmp_path) == (1, 2)

    during_training(2, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        relvit(*command)
    assert reached(tmp_path) == (1, 4)  # Only that epoch's validation is left.

    relvit(*command)
    assert_same_run(tmp_path, untouched)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.every_backend
@pytest.mark.slow_on("tensorflow", "jax")
@pytest.mark.parametrize(
    ("table", "flags"),
    [
        ("scenes", ["--view-loss"]),
        pytest.param(
            "question_scenes", ["--aux", "esvit", "--model", "mcan"], marks=pytest.mark.slow
        ),
    ],
)
def test_the_dictionary_projection_resumes_exactly(
    table, flags, request, relvit, tmp_path, during_training
):
    command = ["train", request.getfixturevalue(table), *SHORT_FLAGS, *flags, "--epochs", 1]
    command += ["--aux-projection", "dictionary", "--resume", "--out"]
    relvit(*command, tmp_path / "whole")
    during_training(2, lambda _: signal.raise_signal(signal.SIGINT))
    relvit(*command, tmp_path / "stopped", status=130)
    assert reached(tmp_path / "stopped") == (0, 2)
    relvit(*command, tmp_path / "stopped")
    assert_same_checkpoint(tmp_path / "stopped", tmp_path / "whole")
    run = rk.load_run(tmp_path / "stopped")
    assert (run.settings.aux_projection, run.settings.aux_weight) == ("dictionary", 1)
    assert bool(run.settings.view_loss) == (table == "scenes")


def test_a_full_disk_keeps_the_last_checkpoint(relvit, command, tmp_path, during_training):
    caps = resource.getrlimit(resource.RLIMIT_FSIZE)
    during_training(5, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, caps[1])))
    try:
        errors = relvit(*command, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, caps)
    assert "could not be written" in errors and "File too large" in errors
    assert reached(tmp_path) == (1, 0)
    assert rk.load_run(tmp_path).model.labels
    assert not list(tmp_path.glob(".partial*"))


def test_a_run_keeps_its_folder_to_itself_and_stops_at_a_loss_that_is_not_finite(
    relvit, command, tmp_path, during_training
):
    others = []

    def intrude_and_spoil(recorder):
        others.append(process("relvit_keras", *command))
        recorder.model.task_model.scorer.dense.bias.assign([np.nan] * 7)

    during_training(6, intrude_and_spoil)
    errors = relvit(*command, status=1)
    assert "the loss stopped being finite in epoch 2. The last good checkpoint is kept" in errors
    assert reached(tmp_path) == (1, 0)
    assert (others[0].returncode, "another process is training" in others[0].stderr) == (1, True)


@pytest.mark.slow_on("tensorflow")
def test_an_image_that_goes_during_training_is_named(relvit, scenes, tmp_path, during_training):
    table = shutil.copytree(scenes.parent, tmp_path / "copy") / scenes.name
    during_training(1, lambda _: (table.parent / "images/train_0003.png").unlink())
    errors = relvit("train", table, "--out", tmp_path / "run", *SHORT_FLAGS, status=1)
    assert f"error: {table}, row 5: {table.parent}/images/train_0003.png: No such file" in errors


def test_resuming_names_a_changed_row_or_image(relvit, scenes, untouched, tmp_path):
    table = shutil.copytree(scenes.parent, tmp_path / "moved") / scenes.name
    run = shutil.copytree(untouched, tmp_path / "run")
    command = "train", table, "--out", run, *SHORT_FLAGS, "--resume"
    *lines, last = table.read_text().splitlines()
    image, label, _ = last.split(",")

    table.write_text("\n".join([*lines, last.replace(label, "above:ball|on:box")]))
    assert f"row 73: {table.parent / image} has labels" in relvit(*command, status=1)
    table.write_text("\n".join([*lines[:50], *lines[51:], last]))  # It moves held-out rows too.
    assert "row 51: " in relvit(*command, status=1)
    table.write_text("\n".join([*lines, last]))
    assert "began with seed 0, not 1" in relvit(*command, "--seed", 1, status=1)
    relvit(*command)  # A move alone is no change.
    with open(table.parent / image, "ab") as file:
        file.write(os.urandom(1))
    assert "is not the image that the run began with" in relvit(*command, status=1)
