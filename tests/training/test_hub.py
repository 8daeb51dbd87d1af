"""A run's hub model: its revision, and what happens when the hub fails."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest

import relvit_keras as rk
from tests.backbones.checkpoints import save_checkpoint
from tests.helpers import train

NAME, FIRST, SECOND = "hf://someone/siglip", "a" * 40, "b" * 40
FLAGS = "--backbone", NAME, "--image-size", 32, "--epochs", 0
PIXELS = np.full((32, 32, 3), 90, np.uint8)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The hub's cache, with one revision of a small SigLIP. Every download fails."""

    def refuse(*_, **__):
        raise OSError("503 Service Unavailable")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    folder = tmp_path / "hub" / "models--someone--siglip"
    (folder / "refs").mkdir(parents=True)
    (folder / "refs" / "main").write_text(FIRST)
    (folder / "snapshots" / FIRST).mkdir(parents=True)
    save_checkpoint("siglip", folder / "snapshots" / FIRST)
    return folder


def test_a_cached_model_trains_and_keeps_to_its_revision(cached, relvit, scenes, tmp_path):
    printed = relvit("train", scenes, "--out", run := tmp_path / "run", *FLAGS)
    assert "503 Service Unavailable), so the cached copy is used" in printed
    assert json.loads((run / "run.json").read_text())["versions"]["backbone"] == FIRST

    before = rk.load_run(run).predict(PIXELS, labels=["a box", "a cone"])
    newer = shutil.copytree(cached / "snapshots" / FIRST, cached / "snapshots" / SECOND)
    (newer / "model.safetensors").write_bytes(b"other weights")
    (cached / "refs" / "main").write_text(SECOND)
    assert rk.load_run(run).predict(PIXELS, labels=["a box", "a cone"]) == before


def test_a_cached_configuration_is_no_cached_model(cached):
    (cached / "snapshots" / FIRST / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"could not download it \(503"):
        rk.backbones.from_preset(NAME, 32)


def test_a_replaced_folder_reads_no_new_labels(cached, scenes, tmp_path):
    folder = cached / "snapshots" / FIRST
    run = rk.load_run(train(scenes, tmp_path / "run", *FLAGS, "--backbone", folder))
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"1234")
    assert run.predict(PIXELS, labels=run.labels[:2])
    with pytest.raises(ValueError, match="has been replaced since the run began"):
        run.predict(PIXELS, labels=["a box", "a cone"])
