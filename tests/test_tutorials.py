"""The tutorials, followed from top to bottom. `python -m tools.tutorials` updates their output."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import relvit_keras as rk
from relvit_keras.cli.main import main
from tools import tutorials

SMALLER = {
    "photos": {
        '"train": 480, "test": 120': '"train": 48, "test": 12',
        "--image-size 84": "--image-size 16 --backbone tiny_cnn",
        "--epochs 4": "--epochs 1",
    },
    "questions": {
        '"train": 5000, "val": 200, "test": 200, "test_b": 200': (
            '"train": 30, "val": 4, "test": 4, "test_b": 4'
        ),
        "--epochs 7": "--epochs 1",
    },
    "own-model": {
        '"train": 1920, "val": 192, "test": 384': '"train": 32, "val": 12, "test": 12',
        "epochs=5": "epochs=1",
    },
}
# The least test score that bears out what each page says of its run.
LEAST = {
    "photos": ("photos", "map", 70),
    "questions": ("shapes", "accuracy", 90),
    "own-model": ("plain", "map", 70),
}


class QuickReader(tutorials.Reader):
    """Runs `relvit` in this process, which has already imported the backend."""

    def run(self, command):
        if command.startswith("relvit "):
            assert main(shlex.split(command)[1:]) == 0
        else:
            super().run(command)


def outline(output):
    """The first line's words, less the figures and predictions, which depend on the training."""
    varying = r"\d[\d.,e-]*|\w+:(ball|box|cone)|model: \w+|\[\{.*"
    line = re.sub(varying, "", (output or "").split("\n")[0])
    return re.findall(r"[a-z]+", line.lower())


def follow(text, reader):
    if "curl" in text and not shutil.which("curl"):
        pytest.skip("curl is not on PATH")
    steps = tutorials.steps_of(text)
    assert sum(bool(step.shown) for step in steps) > 5
    for step in steps:
        assert outline(reader.follow(step)) == outline(step.shown), step.code


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x == "questions")) for x in SMALLER]
)
def test_a_smaller_version_prints_what_the_page_shows(name, tmp_path, monkeypatch):
    text = tutorials.page_of(name).read_text()
    for large, small in SMALLER[name].items():
        assert large in text
        text = text.replace(large, small)
    monkeypatch.chdir(tmp_path)
    with QuickReader() as reader:
        follow(text, reader)


def assert_learned(name):
    run, metric, least = LEAST[name]
    assert json.loads(Path("runs", run, "metrics.json").read_text())["test"][metric] > least


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*tutorials.NAMES} - {tutorials.NOTEBOOK.stem}))
def test_as_written_it_learns_its_task(name, tmp_path, monkeypatch):
    if name == "photos" and not os.environ.get("RELVIT_TEST_DOWNLOADS"):
        pytest.skip("RELVIT_TEST_DOWNLOADS is unset")
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.chdir(tmp_path)
    with tutorials.Reader() as reader:
        follow(tutorials.page_of(name).read_text(), reader)
    assert_learned(name)


def test_the_notebook_is_its_page():
    page = tutorials.NOTEBOOK.with_suffix(".md").read_text()
    stored = json.loads(tutorials.NOTEBOOK.read_text())
    assert stored == tutorials.notebook_of(page), "run python -m tools.tutorials --notebook"
    code = ["".join(cell["source"]) for cell in stored["cells"] if cell["cell_type"] == "code"]
    assert code == re.findall(r"```\w+(?<!text)\n(.*?)\n```", page, re.DOTALL)


@pytest.mark.slow
def test_the_notebook_runs_in_jupyter(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    def outlines(notebook):
        """Of each cell's last line, since in Jupyter TensorFlow logs to standard output too."""
        cells = (cell.get("outputs", ()) for cell in notebook.cells)
        texts = ("".join(x.text for x in cell if x.get("name") == "stdout") for cell in cells)
        return [outline(text.strip().split("\n")[-1]) for text in texts]

    notebook = nbformat.read(tutorials.NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    shown = outlines(notebook)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    nbclient.execute(notebook, cwd=tmp_path)
    assert outlines(notebook) == shown
    assert_learned(tutorials.NOTEBOOK.stem)
    assert rk.load_run("runs/guided").settings.aux == "relvit"
