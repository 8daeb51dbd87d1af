import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras import backend
from relvit_keras.datasets.scenes import draw_scenes
from relvit_keras.training.checkpoint import read_training_state
from tests.distribution import trainings
from tests.helpers import BACKEND, ROOT, SHORT_FLAGS, python

pytestmark = pytest.mark.every_backend
distributes = pytest.mark.skipif(BACKEND == "torch", reason="Keras has no distribution on it")
NAMES = [
    "clipped",
    "accumulated",
    "adaptive",
    "dictionary",
    *["uneven"] * (BACKEND == "tensorflow"),
]
TWO_CPUS = """
import sys, tensorflow as tf
tf.config.set_visible_devices([], "GPU")
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from relvit_keras.cli.main import main
sys.exit(main())
"""
STOPS_THE_SECOND_HOST = """
import os, signal, sys
from relvit_keras.cli.main import main
from relvit_keras.training import RunRecorder
if os.environ["KERAS_DISTRIBUTION_PROCESS_ID"] == "1":
    RunRecorder.on_train_batch_begin = lambda *_, **__: signal.raise_signal(signal.SIGTERM)
sys.exit(main())
"""


def on_two_hosts(*arguments, status=0):
    """Two JAX processes on loopback, each with its number for HOST. Returns what each printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def run(process):
        joining = {
            "CUDA_VISIBLE_DEVICES": "-1",  # Two hosts can't share one card.
            "JAX_COORDINATOR_BIND_ADDRESS": address,
            "KERAS_DISTRIBUTION_JOB_ADDRESSES": address,
            "KERAS_DISTRIBUTION_NUM_PROCESSES": "2",
            "KERAS_DISTRIBUTION_PROCESS_ID": str(process),
        }
        command = [sys.executable, *(str(a).replace("HOST", str(process)) for a in arguments)]
        options = {"capture_output": True, "text": True, "timeout": 1200}
        return subprocess.run(command, env=os.environ | joining, cwd=ROOT, **options)

    with ThreadPoolExecutor(2) as pool:
        ended = list(pool.map(run, range(2)))
    assert {done.returncode for done in ended} == {status}, [done.stderr[-4000:] for done in ended]
    return [done.stderr if status else done.stdout for done in ended]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    # Nine test rows, so that the last batch has one.
    table = draw_scenes(folder, {"train": 48, "val": 4, "test": 9}, size=16)
    trainings.main(folder, table, "one", *NAMES)
    launch = on_two_hosts if BACKEND == "jax" else python
    launch("-m", trainings.__name__, folder, table, "two", *NAMES)
    return folder


@distributes
@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_two_replicas_end_as_one_device_does(saved, name):
    expected = np.load(saved / f"{name} one 0.npz")
    state = "pooled" if name == "dictionary" else "centers"
    for part in ("slots", "writes", state, "kernel_"):  # The last is the teacher's.
        assert any(expected[key].any() for key in expected if part in key)
    for replica in range(2):
        found = np.load(saved / f"{name} two {replica}.npz")
        assert list(found) == list(expected)
        for key in expected:
            np.testing.assert_allclose(found[key], expected[key], atol=1e-4, rtol=0, err_msg=key)


@distributes
@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_the_command_trains_and_resumes_on_two_devices(question_scenes, tmp_path, relvit, frozen):
    command = ["train", question_scenes, "--out", tmp_path, "--model", "lr-capsule", "--json"]
    command += ["--backbone", "tiny_cnn", "--image-size", 16, "--epochs", 2, "--accumulate", 2]
    command += ["--trainable-blocks", 0] if frozen else ["--aux", "relvit"]
    if BACKEND == "jax":
        first, second = on_two_hosts("-m", "relvit_keras", *command, "--distribute")
        assert second.rstrip().endswith("{}")
    else:
        first = python("-c", TWO_CPUS, *command, "--distribute")
    scores = json.loads(first)
    assert scores == relvit("evaluate", tmp_path, "--json") == relvit(*command, "--resume")
    history = json.loads((tmp_path / "history.json").read_text())
    best = max(epoch["val_accuracy"] for epoch in history)
    assert best == pytest.approx(scores["val"]["accuracy"], abs=0.01)


@distributes
def test_hosts_join_before_anything_looks_for_a_device(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(backend.devices, "gpu_generation", Mock(side_effect=AssertionError))
    monkeypatch.setattr(backend.devices, "distribute", Mock(side_effect=ConnectionError))
    with pytest.raises(ConnectionError):
        rk.train(scenes, tmp_path, rk.training.Settings(backbone="tiny_cnn", distribute=True))


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "jax", reason="only JAX spans hosts")
def test_hosts_stop_together_and_resume_from_a_shared_folder(scenes, tmp_path):
    command = "train", scenes, *SHORT_FLAGS, "--distribute", "--resume", "--out"
    first, second = on_two_hosts("-c", STOPS_THE_SECOND_HOST, *command, tmp_path / "0", status=143)
    assert "is saved" in first and "is saved" not in second
    assert read_training_state(tmp_path / "0/checkpoint.safetensors").batches == 1
    for errors in on_two_hosts("-m", "relvit_keras", *command, tmp_path / "HOST", status=1):
        assert "they must share it" in errors
    on_two_hosts("-m", "relvit_keras", *command, tmp_path / "0")
    assert (tmp_path / "0/metrics.json").exists()


def test_what_cannot_work_is_refused_with_the_reason(scenes, monkeypatch):
    with pytest.raises(rk.InputError, match="a batch of 16 rows doesn't divide into 3 equal parts"):
        rk.data.batches(rk.data.load_table(scenes), "train", 8, 16, accumulate=3)
    if BACKEND != "jax":
        monkeypatch.setenv("KERAS_DISTRIBUTION_NUM_PROCESSES", "2")
        with pytest.raises(rk.InputError, match=r"can't .* Use .*JAX"), rk.training.distribute():
            pass
