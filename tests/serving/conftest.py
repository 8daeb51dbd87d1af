import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import relvit_keras as rk


@contextmanager
def serving(python, repository):
    command = [python, Path(__file__).with_name("server.py"), repository]
    plain = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}  # As on a CPU that lacks it.
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=plain, text=True) as process:
        rest, grpc, version = process.stdout.readline().split()
        yield SimpleNamespace(
            repository=repository,
            rest=f"http://127.0.0.1:{rest}",
            grpc=f"grpc://127.0.0.1:{grpc}",
            version=version,
        )


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The stand-in server's `repository`, and its `rest` and `grpc` addresses."""
    with serving(sys.executable, tmp_path_factory.mktemp("savedmodels")) as started:
        yield started


@pytest.fixture(scope="session")
def image_server(server, tmp_path_factory):
    """The same repository under the TensorFlow of the compose file's image. This downloads."""
    compose = (Path(__file__).parents[2] / "savedmodels/compose.yaml").read_text()
    (version,) = re.findall(r"SERVING_VERSION:-([\d.]+)", compose)
    subprocess.check_call([sys.executable, "-m", "venv", venv := tmp_path_factory.mktemp("venv")])
    install = [venv / "bin/pip", "install", "--quiet", "--no-compile"]
    subprocess.check_call([*install, f"tensorflow-cpu=={version}"])
    subprocess.check_call([*install, "--no-deps", f"tensorflow-serving-api=={version}"])
    with serving(venv / "bin/python", server.repository) as started:
        assert started.version == version
        yield started
    shutil.rmtree(venv)


@pytest.fixture(scope="session")
def routed_export(question_run, server, tmp_path_factory):
    """A copy of that `run`, and the `path` of its export, which is served as `routed`."""
    run = shutil.copytree(question_run, tmp_path_factory.mktemp("routed") / "run")
    return SimpleNamespace(run=run, path=rk.load_run(run).export(server.repository / "routed"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Seven files of different formats and sizes, each of which a client sends as it is."""
    kinds = {
        "wide.jpg": ("RGB", (301, 120)),
        "tall.png": ("RGB", (45, 150)),
        "grey.jpg": ("L", (64, 64)),
        "grey.png": ("L", (70, 33)),
        "clear.png": ("RGBA", (80, 61)),
        "small.jpg": ("RGB", (9, 7)),
        "small.png": ("RGBA", (1, 5)),
    }
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for name, (mode, size) in kinds.items():
        blotches = Image.fromarray(rng.integers(0, 256, (5, 5, 4), np.uint8))
        blotches.convert(mode).resize(size, Image.Resampling.NEAREST).save(folder / name)
    return [str(folder / name) for name in kinds]
