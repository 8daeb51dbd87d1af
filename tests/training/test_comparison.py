import json
import shutil

import numpy as np
import pytest
from PIL import Image

import relvit_keras as rk
from relvit_keras.metrics.paired import paired_difference
from relvit_keras.runs.folder import RunFolder
from relvit_keras.runs.migrate import as_comparison_began
from relvit_keras.settings import with_defaults
from tests.helpers import ROOT

FLAGS = "--backbone", "tiny_cnn", "--image-size", 16, "--epochs", 1, "--aux", "none", "--seeds", 2


def test_the_interval_is_that_of_a_paired_t_test():
    scores, baseline = [3, 5, 4.5, 9], [1, 4, 4, 6]
    # The gaps have the mean 1.625 and the deviation 1.10868. A table gives t(0.975, 3) = 3.18245.
    reach = 3.18245 * 1.10868 / 2
    expected = pytest.approx([1.625 - reach, 1.625 + reach], abs=1e-4)
    assert paired_difference(scores, baseline)["interval"] == expected
    assert paired_difference([1, 2], [11, 12.1])["verdict"] == "worse"
    assert paired_difference([1, 2], [1, 2])["verdict"] == "within noise"
    assert paired_difference([52, 62], [50, 60])["verdict"] == "untested"


@pytest.mark.parametrize(("gap", "least", "most"), [(0, 30, 70), (3, 901, 1000)])
def test_of_a_thousand_studies_it_flags(gap, least, most):
    """Five seeds. Every run's noise is its own, which is the hardest case for pairing."""
    studies = np.random.default_rng(0).normal(size=(1000, 2, 5))
    flagged = sum(paired_difference(a + gap, b)["verdict"] != "within noise" for a, b in studies)
    print(f"{flagged} of 1,000 flagged at a gap of {gap}")
    assert least <= flagged <= most


def test_compares_on_a_systematic_split_and_trains_nothing_twice(relvit, compared, tmp_path):
    out = shutil.copytree(compared.folder, tmp_path / "study")
    command = *compared.command, "--out", out

    assert "never sees 'on:box'" in compared.split
    assert list(compared.result["splits"]) == ["val"]
    assert not list(out.rglob("metrics.json"))
    saved = {path: path.stat().st_mtime_ns for path in out.rglob("*.safetensors")}
    result = relvit(*command, "--json")
    assert len(saved) == 4 and saved == {path: path.stat().st_mtime_ns for path in saved}
    assert result == json.loads((out / "comparison.json").read_text())
    assert list(result["splits"]) == ["val", "test", "test: seen", "test: unseen"]

    test = relvit("evaluate", out / "fast/seed-1", "--per-class", "--json")["test"]
    unseen = test["per_class"].pop("on:box")
    assert result["splits"]["test: unseen"]["fast"]["scores"][1] == pytest.approx(unseen)
    assert test["seen"]["map"] == pytest.approx(np.mean(list(test["per_class"].values())))
    found = result["splits"]["test"]
    assert found["fast"]["difference"] == pytest.approx(
        found["fast"]["mean"] - found["slow"]["mean"]
    )
    assert f"On test, fast is {found['fast']['verdict']}" in relvit(*command)
    assert Image.open(out / "comparison.png").width > 1000
    assert "fast needs more seeds" in relvit(*command, "--seeds", 1)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("b=--epochs 2", "must share their epochs"),
        ("b=--balance", "must share their balance"),
        ("../b", "also a folder's"),
        ("a=--head flat", "a name of its own"),
    ],
)
def test_an_unfair_comparison_is_refused(relvit, scenes, tmp_path, variant, message):
    variants = "--variant", "a", "--variant", variant
    assert message in relvit("compare", scenes, "--out", tmp_path, *FLAGS, *variants, status=1)
    assert not list(tmp_path.iterdir())


def test_a_backbone_may_not_train_in_only_some_variants(question_scenes, tmp_path):
    variants = {aux: rk.training.Settings(aux=aux) for aux in ("none", "relvit")}
    with pytest.raises(rk.InputError, match="give trainable_blocks"):
        rk.training.compare(rk.data.load_table(question_scenes), variants, tmp_path)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--backbone tiny_cn", "no such backbone"),
        ("--pooling class", "needs a class token"),
        ("--backbone tiny --image-size 4096", "image_size"),
    ],
)
def test_every_variant_is_checked_before_one_trains(flags, cause, relvit, scenes, tmp_path):
    variants = "--variant", "good", "--variant", "also_good", "--variant", f"bad={flags}"
    assert cause in relvit("compare", scenes, "--out", tmp_path, *FLAGS, *variants, status=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("order", [("lr-mcan", "mcan"), ("mcan", "lr-mcan")])
def test_each_variant_of_an_earlier_comparison_goes_on_as_it_began(order, question_run, tmp_path):
    runs = [RunFolder(tmp_path / model) for model in order]
    for run, model in zip(runs, order, strict=True):
        manifest = json.loads((question_run / "run.json").read_text())
        del manifest["settings"]["num_capsules"]
        manifest["settings"]["model"] = model
        run.path.mkdir()
        run.manifest.write_text(json.dumps(manifest))
        run.model.touch()
    table = rk.data.load_table(question_run / "rows.jsonl")
    found = {
        m: as_comparison_began(rk.training.Settings(model=m), table, runs).num_capsules
        for m in order
    }
    assert found == {"lr-mcan": 8, "mcan": rk.training.Settings.num_capsules}


def test_an_earlier_comparison_keeps_the_papers_heads_and_gains_no_relvit(scenes):
    runs = [RunFolder(ROOT / "tests/compatibility/stored/e538aab/probed")]
    table = rk.data.load_table(scenes)
    plain, guided = (
        with_defaults(as_comparison_began(rk.training.Settings(aux=aux), table, runs), table)
        for aux in (None, "relvit")
    )
    assert plain.aux == "none"
    assert (guided.aux_projection, guided.aux_schedule) == ("mlp", "adaptive")
