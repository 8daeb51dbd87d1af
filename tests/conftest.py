import json
import os
from pathlib import Path

import pytest

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
# The models are so small that optimising them takes far longer than running them.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
XLA_FLAGS = "--xla_backend_optimization_level=0"
if os.environ["KERAS_BACKEND"] == "jax":  # TensorFlow's XLA aborts on this flag.
    XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)

# What is built from `keras.ops` runs on every backend. The rest needs only one.
EVERY_BACKEND = ("backbones", "layers", "losses", "metrics", "models")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in EVERY_BACKEND:
            item.add_marker(pytest.mark.every_backend)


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
    from relvit_keras.data.scenes import draw_scenes

    return draw_scenes(tmp_path_factory.mktemp("scenes"), {"train": 60, "test": 12}, size=40)


@pytest.fixture(scope="session")
def question_scenes(tmp_path_factory):
    """The same, with questions, and with rows in condition B."""
    from relvit_keras.data import draw_question_scenes

    counts = {"train": 20, "test": 3, "test_b": 3}
    return draw_question_scenes(tmp_path_factory.mktemp("shapes"), counts, size=32)
