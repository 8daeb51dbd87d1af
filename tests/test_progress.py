"""Progress where there is no terminal."""

import logging
import time

import pytest

from relvit_keras import progress
from relvit_keras.progress import Pace


@pytest.fixture
def clock(monkeypatch, caplog):
    """A list whose one item is the time."""
    caplog.set_level(logging.INFO, "relvit_keras")
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    return now


def test_training_says_every_half_minute_how_long_the_run_needs(clock, caplog):
    pace = Pace(epochs=100, steps=20)
    for step in range(65):
        if step % 20 == 0:
            pace.begin_epoch(step // 20, 0)
        clock[0] += 2 if step else 20  # The first step compiles.
        pace.trained(step % 20 + 1, 0.5)
    assert len(caplog.messages) == 4
    assert caplog.messages[-1] == "Epoch 3/100  batch 11 of 20  loss 0.5  about 1 h 5 min left"


def test_so_does_any_other_long_job(clock, caplog, capsys):
    for _ in progress.progress(range(10), "Storing"):
        clock[0] += 10
    assert caplog.messages[:2] == ["Storing: 30%  about 70 s left", "Storing: 60%  about 40 s left"]
    assert capsys.readouterr() == ("", "")


def test_the_command_prints_it(relvit, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("relvit_keras.training.recorder._SECONDS_BETWEEN_READS", 0)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    flags = "--backbone", "tiny_cnn", "--image-size", 16, "--epochs", 1
    lines = relvit("train", scenes, "--out", tmp_path, *flags).splitlines()
    assert any(line.startswith("Epoch 1/1  batch 2 of") and line.endswith("left") for line in lines)
