import gc
import json
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from relvit_keras.cli.main import main

BACKEND = os.environ.setdefault("KERAS_BACKEND", "tensorflow")
# The models are so small that optimising them takes far longer than running them.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
XLA_FLAGS = "--xla_backend_optimization_level=0"
if BACKEND == "jax":  # TensorFlow's XLA aborts on this flag.
    XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)
# `make test` gives each process one core, where a library's waiting threads only take time.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Else this process would take all of a GPU's memory from those that it starts.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
gc.set_threshold(0)  # See `collected_garbage`.

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

BACKENDS = {"tensorflow", "jax", "torch"}
# What is built from `keras.ops` runs on every backend in `make test-all`. The rest needs only one.
EVERY_BACKEND = ("backbones", "layers", "losses", "metrics", "models")
# Where `make test` runs a folder's tests, if not on TensorFlow. PyTorch spends no time on tracing.
QUICK_ON = {
    **dict.fromkeys(("layers", "losses", "metrics"), BACKENDS),
    **dict.fromkeys(("backbones", "cli", "models", "recipes", "report", "training"), ("torch",)),
}


def pytest_addoption(parser):
    parser.addoption(
        "--suite",
        choices=("quick", "all"),
        help="Run only this backend's share of `make test`, or of `make test-all`.",
    )


def pytest_collection_modifyitems(config, items):
    if "tensorflow" in sys.modules:
        from tests.tracing import trace_quickly

        trace_quickly()
    gc.freeze()
    if suite := config.getoption("suite"):
        items[:] = [item for item in items if BACKEND in backends_of(item)[suite]]
    for item in items:
        if item.path.parent.name in EVERY_BACKEND:
            item.add_marker(pytest.mark.every_backend)
        if BACKEND in named_by(item, "slow_on"):
            item.add_marker(pytest.mark.slow)


def backends_of(item):
    """Those that run this test, for each suite."""
    folder, is_marked = item.path.parent.name, item.get_closest_marker
    usual = BACKENDS if is_marked("every_backend") else QUICK_ON.get(folder, ["tensorflow"])
    quick, slow = named_by(item, "quick_on") or set(usual), named_by(item, "slow_on")
    return {
        "quick": set() if is_marked("slow") else quick - slow,
        "all": BACKENDS if folder in EVERY_BACKEND else quick | slow,
    }


def named_by(item, marker):
    return {backend for mark in item.iter_markers(marker) for backend in mark.args}


@pytest.fixture(scope="module", autouse=True)
def collected_garbage(pytestconfig):
    """Once for each file. Left to itself, Python would go through each model many times over."""
    yield
    # TensorFlow's graphs are slow to free, and the quick tests' come to only 3 GB.
    if (BACKEND, pytestconfig.getoption("suite")) != ("tensorflow", "quick"):
        gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["RELVIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("RELVIT_TEST_DATA")
    if not folder:
        pytest.skip("RELVIT_TEST_DATA, the folder of real data and reference values, is unset")
    return Path(folder)


@pytest.fixture(scope="session")
def distillation_reference(test_data):
    return json.loads((test_data / "reference" / "distillation.json").read_text())


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """The path of a small table of drawn scenes, with train and test rows."""
    from relvit_keras.datasets.scenes import draw_scenes

    return draw_scenes(tmp_path_factory.mktemp("scenes"), {"train": 60, "test": 12}, size=40)


@pytest.fixture(scope="session")
def things(scenes):
    """The scenes, labelled by their object alone."""
    text = scenes.read_text()
    for relation in ("above:", "below:", "beside:", "on:"):
        text = text.replace(relation, "")
    (path := scenes.with_name("things.csv")).write_text(text)
    return path


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    """The folder of a small SigLIP checkpoint."""
    from tests.backbones.checkpoints import save_checkpoint

    save_checkpoint("siglip", folder := tmp_path_factory.mktemp("siglip"))
    return folder


@pytest.fixture(scope="session")
def question_scenes(tmp_path_factory):
    """The same, with questions, and with rows in condition B."""
    from relvit_keras.data import draw_question_scenes

    counts = {"train": 20, "test": 3, "test_b": 3}
    return draw_question_scenes(tmp_path_factory.mktemp("shapes"), counts, size=32)


@pytest.fixture(scope="session")
def plain_table(question_scenes):
    """As a user's: with no trees and no concepts."""
    path = question_scenes.with_name("plain.csv")
    path.write_text(question_scenes.read_text().replace("concepts,heads", "ignored,too"))
    return path


@pytest.fixture(scope="session")
def photo_run(scenes, tmp_path_factory):
    """A classifier that trained inside RelViT. Tests share it, so they change only copies."""
    from tests.helpers import PHOTO_FLAGS, train
    from tests.snapshots import copied_after_one_epoch

    folder = tmp_path_factory.mktemp("runs") / "run"
    with copied_after_one_epoch(folder, folder.with_name("unfinished")):
        return train(scenes, folder, *PHOTO_FLAGS)


@pytest.fixture(scope="session")
def question_run(plain_table, tmp_path_factory):
    """The same for a routed MCAN, inside RUBi and RelViT."""
    from tests.helpers import QUESTION_FLAGS, train

    flags = *QUESTION_FLAGS, "--model", "lr-mcan", "--rubi", "--max-concepts", 5, "--strength", 2
    return train(plain_table, tmp_path_factory.mktemp("runs") / "run", *flags)


@pytest.fixture
def relvit(capsys):
    """Run a command here. Returns its parsed output with --json, and else all that it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        actual = main(list(map(str, arguments)))
        os.environ["KERAS_BACKEND"] = BACKEND  # `export` sets it, for good.
        output, errors = capsys.readouterr()
        assert actual == status, errors
        return json.loads(output) if "--json" in arguments else output + errors

    return run
