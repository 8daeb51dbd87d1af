"""The recipes of release 0.1.0, which users have copied, against this package."""

import io
import json
import runpy
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

import relvit_keras as rk
from tests.helpers import PHOTO_FLAGS, ROOT, assert_same_checkpoint, train

RELEASE = "e3adb3c"
SMOKE = "--smoke", "--random-weights"
SMALL = "--backbone", "tiny_cnn", "--image-size", 32
slow = pytest.mark.slow


@pytest.fixture
def earlier(monkeypatch, tmp_path):
    """Runs one of them in this process."""
    archive = subprocess.run(["git", "archive", RELEASE, "recipes"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    monkeypatch.syspath_prepend(tmp_path / "recipes")
    monkeypatch.chdir(tmp_path)

    def run(script, *flags):
        monkeypatch.setattr(sys, "argv", [path := f"recipes/{script}", *map(str, flags)])
        runpy.run_path(path, run_name="__main__")

    yield run
    for helper in ("_flags", "_steps", "_study"):
        sys.modules.pop(helper, None)


@pytest.mark.parametrize(
    ("script", "data", "flags"),
    [
        ("hico.py", "hico", [*SMALL, "--settings", "authors", "--queue-size", 3]),
        pytest.param("gqa.py", "gqa", SMALL, marks=slow),
        pytest.param("clevr_cogent.py", "CLEVR_CoGenT_v1.0", SMALL, marks=slow),
        pytest.param("vqa.py", "vqa", ["--model", "mcan"], marks=slow),
        pytest.param("vqa_cp.py", "vqa", [], marks=slow),
    ],
)
def test_a_benchmarks_recipe_ends_as_todays_does(script, data, flags, earlier, recipe, downloads):
    earlier(script, downloads[data], *SMOKE, *flags, "--out", "then")
    as_then = ["--factored-loss", "product"] * (script == "hico.py")
    recipe(script, data, *SMOKE, *flags, *as_then, "--out", "now")
    assert_same_checkpoint(Path("then"), Path("now"))
    assert rk.load_run("then").settings == rk.load_run("now").settings
    manifest = json.loads(Path("then/run.json").read_text())
    del manifest["settings"]["factored_loss"]  # As that release wrote it.
    Path("then/run.json").write_text(json.dumps(manifest))
    recipe(script, data, *SMOKE, *flags, "--out", "then", "--resume")
    assert Path("then/metrics.json").read_text() == Path("now/metrics.json").read_text()


def test_the_recipe_for_photos_still_trains_with_relvit_unasked_and_resumes(earlier, scenes):
    command = "photos.py", scenes, "--out", "run", *SMALL, "--epochs", 1
    earlier(*command)
    manifest = json.loads(Path("run/run.json").read_text())
    assert manifest["settings"]["aux"] == "relvit"
    del manifest["model"]  # As that release wrote it.
    for name in ("exclusive", "aux_schedule", "factored_loss", "probe"):
        del manifest["settings"][name]
    Path("run/run.json").write_text(json.dumps(manifest))
    Path("run/metrics.json").unlink()
    earlier(*command, "--resume")
    assert Path("run/metrics.json").exists()


@slow
def test_the_recipe_for_photos(earlier, scenes):
    earlier("photos.py", scenes, "--out", "run", *PHOTO_FLAGS)
    as_then = "--exclusive", "off", "--aux-schedule", "paper"
    assert_same_checkpoint(Path("run"), train(scenes, Path("now"), *PHOTO_FLAGS, *as_then))


@slow
def test_the_recipe_for_easy_vqa(earlier, capsys):
    earlier("easy_vqa.py", "--out", "run", "--epochs", 1)
    assert "test: accuracy" in capsys.readouterr().out


@slow
@pytest.mark.parametrize("name", ["relations", "cogent", "actions"])
def test_a_study(name, earlier, request, monkeypatch, capsys):
    def briefly(table, variants, *rest, compare=rk.training.compare):
        few = [row for split in table.splits for row in table.rows(split)[:: len(table) // 400]]
        short = {key: replace(settings, epochs=1) for key, settings in variants.items()}
        return compare(replace(table, records=tuple(few)), short, *rest)

    monkeypatch.setattr(rk.training, "compare", briefly)
    photos = []
    if name == "actions":  # The others draw their own.
        photos = [request.getfixturevalue("test_data") / "data/stanford40/table.csv"]
    earlier(f"study_{name}.py", *photos, "--seeds", 1)
    assert "same_concept_cosine" in capsys.readouterr().out
