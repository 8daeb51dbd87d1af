"""What each release stored still opens, predicts and resumes as it did.

A folder of `stored/` has the name of a release's commit, as the first two were both 0.1.0.
"""

import json
import shutil
import sys
from pathlib import Path
from statistics import median

import pytest

import relvit_keras as rk
from tests.compatibility import programs, results
from tests.helpers import BACKEND
from tests.serving.conftest import serving

STORED = Path(__file__).with_name("stored")
# `make test` has a classifier, an MCAN and a routed model on every backend, and the rest on one.
EVERY_BACKEND = ["e538aab-probed", "e3adb3c-question", "e3adb3c-routed"]
# These draw at random as they train, and each backend draws its own way.
RANDOM = ["run", "question", "regions", "own", "probed"]


def each(section, marks=lambda case: ()):
    """Runs a test on every entry in that section of every release's `expected.json`."""
    cases = []
    for path in sorted(STORED.glob("*/expected.json")):
        for name, expected in json.loads(path.read_text()).get(section, {}).items():
            case = f"{path.parent.name}-{name}"
            cases.append(pytest.param(path.parent.name, name, expected, id=case, marks=marks(case)))
    assert cases
    return pytest.mark.parametrize(("release", "name", "expected"), cases, indirect=["release"])


def backends(case):
    if case in EVERY_BACKEND:
        return pytest.mark.every_backend
    if case.partition("-")[2] in RANDOM:
        return pytest.mark.slow_on("jax", "torch")
    return pytest.mark.quick_on("torch"), pytest.mark.slow_on("tensorflow", "jax")


@pytest.fixture
def release(request, tmp_path, monkeypatch):
    """The test runs in a copy of that release's folder."""
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "copy"))
    return request.param


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(sys.executable, tmp_path_factory.mktemp("exports")) as started:
        yield started


def assert_as_recorded(found, expected, rel=0, where=""):
    """A later release may add keys, and says what is present in a run that has no thresholds."""
    if expected is None and where.endswith("/present"):
        return
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_as_recorded(found[key], value, rel, f"{where}/{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_as_recorded(*pair, rel, f"{where}/{index}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=rel, abs=1e-5), where
    else:
        assert found == expected, where


def assert_trained_as_recorded(found, expected):
    expected = dict(expected)
    moved = expected.pop("moved")
    assert_as_recorded(found, expected, rel=1e-4)
    # A bias that a softmax cancels has only rounding for a gradient, which Adam scales up.
    noise = 0.05 * median(filter(None, moved))
    assert found["moved"] == pytest.approx(moved, rel=1e-3, abs=noise)


def unpacked(export, folder):
    shutil.unpack_archive("exports.tar.xz", filter="data")
    return shutil.move(f"exports/{export}", folder)


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@each("opened", backends)
def test_a_run_predicts_as_it_did_and_stays_as_it_was(release, name, expected):
    before = files_in(name)
    assert_as_recorded(results.opened(name), expected)
    assert files_in(name) == before


def backends_that_resume(case):
    if case in EVERY_BACKEND[1:]:  # JAX takes long to compile a question model's step.
        return pytest.mark.every_backend, pytest.mark.slow_on("jax")
    return backends(case)


@each("resumed", backends_that_resume)
def test_a_run_resumes_as_it_did(release, name, expected):
    earlier = json.loads(Path(name, "history.json").read_text())
    found = results.resumed(name)
    # Starting over, or from the start of the epoch that was under way, would count otherwise.
    assert found["steps"] == expected["steps"]
    assert len(found["history"]) == len(expected["history"])
    assert json.loads(Path(name, "history.json").read_text())[: len(earlier)] == earlier
    if BACKEND == "tensorflow" or name not in RANDOM:
        assert_trained_as_recorded(found, expected)


@pytest.mark.quick_on("torch")
@pytest.mark.parametrize("release", ["e3adb3c"], indirect=True)
def test_a_run_that_held_out_rows_beside_valid_ones_resumes(release, relvit):
    held_out = Path("valid/rows.jsonl").read_text().count('"val"')
    flags = "--resume", "--image-size", 32, "--aux", "none", *programs.SMALL_PVT.split()
    scores = relvit("train", "run/scenes/valid.csv", "--out", "valid", *flags, "--json")
    assert {split: found["rows"] for split, found in scores.items()} == {
        "val": held_out,
        "valid": 4,
    }
    history = json.loads(Path("valid/history.json").read_text())
    assert held_out and [logs["epoch"] for logs in history] == [1, 2]


@each("models", backends)
def test_a_model_gives_the_logits_that_it_did(release, name, expected):
    assert_as_recorded(results.logits(rk.load_model(name)), expected)


@each("wrappers", backends)
@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_a_saved_wrapper_trains_on_as_it_did(release, name, expected):
    assert_trained_as_recorded(results.continued(name), expected)


@pytest.mark.parametrize("release", ["e3adb3c"], indirect=True)
@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_stored_weights_restore_the_optimizer_too(release):
    model = programs.tuned()
    model.load_weights("tuned.weights.h5")
    assert model.optimizer.iterations.numpy() == 3
    assert float(model.optimizer.optimizers[0].learning_rate) == pytest.approx(0.075)


@each("exports")
def test_an_export_replies_as_it_did(release, name, expected, server, relvit):
    folder = unpacked(name, server.repository / f"{release}-{name}")
    assert_as_recorded(results.exported(folder / "1", server.rest), expected)
    run, format = name.split("-")
    if format == "savedmodel":
        assert not relvit("verify", run, server.grpc, "--name", folder.name, "--json")["problems"]


def only_one_is_quick(case):
    return () if case == "e538aab-calibrated-savedmodel" else pytest.mark.slow


@each("exports", only_one_is_quick)
def test_a_new_version_beside_an_old_one_replies_alike(release, name, expected, server):
    folder = unpacked(name, server.repository / f"new-{release}-{name}")
    run, format = name.split("-")
    before = files_in(folder) | files_in(run)  # A run's fitted parser is used again.
    assert results.open_run(run).export(folder, format=format) == folder / "2"
    assert_as_recorded(results.exported(folder / "2", server.rest), expected)
    assert before.items() <= (files_in(folder) | files_in(run)).items()


@pytest.mark.parametrize("release", ["e538aab"], indirect=True)
def test_an_onnx_export_predicts_as_its_run_did(release, relvit):
    expected = json.loads(Path("expected.json").read_text())["opened"]["calibrated"]["predictions"]
    folder, image = unpacked("calibrated-onnx", "onnx"), "calibrated/data/images/val_0000.png"
    found = relvit("predict", folder, image, "--top", 99, "--json")
    assert_as_recorded(results.by_label(found), expected)
