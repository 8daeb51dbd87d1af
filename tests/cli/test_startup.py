"""What a command does before, and without, its backend."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras.runs.replay import keeping
from relvit_keras.runs.replay.program import trace
from relvit_keras.runs.run import contents_of
from tests.backbones.checkpoints import random_images, save_checkpoint
from tests.helpers import ROOT, to_numpy, train

COMMANDS = """
import json, sys
from relvit_keras.cli.main import main
for arguments in json.loads(sys.argv[1]):
    print(main(arguments), "keras" in sys.modules)
"""


def fresh(*commands):
    """The lines that one new process printed, and its standard error."""
    given = json.dumps([list(map(str, command)) for command in commands])
    environment = {name: value for name, value in os.environ.items() if name[:3] != "TF_"}
    options = {"cwd": ROOT, "env": environment, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", COMMANDS, given], check=True, **options)
    return done.stdout.splitlines(), done.stderr


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("startup")
    save_checkpoint("siglip", folder)
    return train(scenes, folder / "run", "--backbone", folder, "--image-size", 32, "--epochs", 0)


def test_a_second_prediction_needs_no_backend(run, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("RELVIT_CACHE", str(tmp_path))
    command = "predict", run, *sorted(scenes.parent.glob("images/test_*"))[:2], "--json"
    (first, errors), (second, _) = fresh(command), fresh(command)
    assert (first.pop(), second.pop(), errors) == ("0 True", "0 False", "")
    for left, right in zip(*(json.loads("".join(lines)) for lines in (first, second)), strict=True):
        assert right["predictions"] == [pytest.approx(one, abs=1e-5) for one in left["predictions"]]


def test_a_damaged_program_is_not_used_and_few_are_kept(run, tmp_path, monkeypatch):
    monkeypatch.setenv("RELVIT_CACHE", str(tmp_path))
    (tmp_path / "programs").mkdir()
    for number in range(6):
        (tmp_path / f"programs/{number}.safetensors").touch()
        os.utime(tmp_path / f"programs/{number}.safetensors", (number, number))
    contents = contents_of(rk.load_run(run))
    keeping.keep_program(contents)
    assert keeping.find_program(contents).steps
    *others, kept = sorted(tmp_path.glob("programs/*.safetensors"), key=os.path.getmtime)
    assert [path.stem for path in others] == ["3", "4", "5"]
    kept.write_bytes(kept.read_bytes()[:-4000] + bytes(4000))
    assert keeping.find_program(contents) is None


@pytest.mark.parametrize(
    ("kind", "labels"), [("registers", ["a:x", "a:y", "b:x"]), ("vit", "ab"), ("tiny_cnn", "ab")]
)
def test_a_program_gives_the_models_outputs(kind, labels, tmp_path):
    if kind != "tiny_cnn":
        save_checkpoint(kind, tmp_path)
    backbone = rk.backbones.from_preset(kind if kind == "tiny_cnn" else tmp_path, 32)
    pooling = "mean" if kind == "tiny_cnn" else None
    model = rk.models.InteractionClassifier(backbone, list(labels), pooling=pooling)
    images = random_images(32)
    np.testing.assert_allclose(trace(model, 32)(images), to_numpy(model(images)), atol=1e-5)


def test_a_model_that_has_no_program_is_not_traced_again(photo_run, tmp_path, monkeypatch):
    monkeypatch.setenv("RELVIT_CACHE", str(tmp_path))
    keeping.keep_program(contents := contents_of(rk.load_run(photo_run)))
    assert keeping.find_program(contents).steps == []


def test_bad_arguments_load_no_backend(run, scenes, tmp_path):
    image = scenes.parent / "images/test_0000.png"
    (broken := tmp_path / "broken.png").write_text("broken")
    commands = [
        ["predict", run, image, "--top", 0],
        ["predict", run, image, "--question", "What is it?"],
        ["predict", run, image, "--labels", "a|a"],
        ["predict", run, broken],
        ["predict", tmp_path, image],
        ["embed", run, broken, "--out", tmp_path / "out.npy"],
        ["evaluate", run, tmp_path / "gone.csv"],
        ["calibrate", run, "--recall", 90],
        ["export", run, "--to", broken],
        ["export", run, "--to", tmp_path / "out", "--top", 0],
        ["report", run, tmp_path / "gone.csv"],
        ["train", scenes, "--out", run],
        ["train", scenes, "--out", tmp_path / "new", "--epochs", 0],
        ["compare", scenes, "--out", tmp_path / "new", "--variant", "alone="],
    ]
    lines, errors = fresh(*commands)
    assert lines == ["1 False"] * len(commands), errors
