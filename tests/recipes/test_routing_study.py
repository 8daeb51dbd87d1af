import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import relvit_keras as rk
from tests.helpers import ROOT

SCRIPT = str(ROOT / "recipes" / "study_cogent.py")
draw = rk.data.draw_grid_questions


@pytest.fixture
def study(monkeypatch, tmp_path):
    """Runs the script on a few questions, and returns its variables and what it drew."""
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        draws = []

        def draw_few(count, **options):
            draws.append(options)
            return draw(96, **options)

        monkeypatch.setattr(rk.data, "draw_grid_questions", draw_few)
        monkeypatch.setattr(sys, "argv", [SCRIPT, *map(str, flags)])
        return SimpleNamespace(**runpy.run_path(SCRIPT, run_name="__main__"), draws=draws)

    return run


@pytest.fixture
def fits(monkeypatch):
    """What each run was given. None of them trains, and the nth scores n% on every test."""
    calls = []

    def fit(model, inputs, *_, **options):
        start = keras.ops.convert_to_numpy(model.stem.kernel)
        routing, rate = model.get_config()["routing"], model.optimizer.get_config()["learning_rate"]
        rate = rate["config"]["warmup_target"]
        calls.append(SimpleNamespace(routing=routing, rate=rate, start=start, **inputs))
        return SimpleNamespace(history={"val_accuracy": [0.5, 0.98 if routing == "none" else 1]})

    monkeypatch.setattr(rk.models.LRCapsule, "fit", fit)
    monkeypatch.setattr(
        rk.models.LRCapsule, "evaluate", lambda *_, **__: {"accuracy": len(calls) / 100}
    )
    return calls


def test_only_the_routing_the_trees_and_the_tuned_rate_differ(study, fits, capsys):
    rates = study("--seeds", 1).CHOSEN_RATES
    assert [run.rate for run in fits] == list(rates.values())
    assert [run.routing for run in fits] == ["none", "unary", "parser", "parser"]
    none, _, parser, scrambled = fits
    assert np.array_equal(parser.layout, none.layout)
    assert not np.array_equal(parser.layout, scrambled.layout)
    for name in ("features", "question", "start"):
        assert all(np.array_equal(vars(run)[name], vars(none)[name]) for run in fits)
    printed = " ".join(capsys.readouterr().out.split())
    assert "| parser - none | +2.0: untested | +2.0: untested |" in printed
    assert "| parser - scrambled | -1.0: untested | -1.0: untested |" in printed
    assert "| unary - none |" + 3 * " +1.0: untested |" + " -19000.0: untested |" in printed
    assert "| none | never | 1000 |" in printed and "| parser | 1000 | 1000 |" in printed


def test_each_variant_tries_the_same_rates_on_no_test_question(study, fits):
    tuning = study("--tune", "--seeds", 1)
    assert [run.rate for run in fits] == 4 * tuning.RATES
    assert set(tuning.CHOSEN_RATES.values()) <= set(tuning.RATES)
    assert tuning.draws == [{"seed": 0}, {"seed": 1}]
    assert [options["seed"] for options in study("--seeds", 1).draws] == [0, 1, 2, 2, 2, 2]


def test_it_goes_on_beside_the_earlier_study_and_refuses_other_settings(study, fits):
    out = Path("runs/cogent/test")
    earlier = [out / "comparison.json", out / "scenes/table.csv", out / "none/seed-0/metrics.json"]
    for path in earlier:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("earlier")
    study("--seeds", 1)
    (out / "results/unary/seed-3.json").unlink()
    results = study("--seeds", 1).results
    assert [runs[0]["scores"]["B"] for runs in results.values()] == pytest.approx([1, 5, 3, 4])
    assert [path.read_text() for path in earlier] == ["earlier"] * 3

    kept = json.loads((path := out / "results/none/seed-3.json").read_text())
    kept["plan"]["step_limit"] += 1
    path.write_text(json.dumps(kept))
    with pytest.raises(rk.InputError, match="other settings"):
        study("--seeds", 1)


def test_differences_are_paired_by_seed(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT])
    results = {
        name: [{"scores": {"B": score}, "counts": {}, "seconds": 1} for score in scores]
        for name, scores in {"none": (10, 50, 90), "parser": (14, 55, 96)}.items()
    }
    rk.recipes.Study("cogent", seeds=3).print_results(results, [("parser", "none")])
    assert "+5.0 (+2.5 to +7.5): better" in capsys.readouterr().out  # 4.303 / sqrt(3) is 2.48.


def test_all_but_the_main_contrast_allow_for_their_number(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT])
    results = {
        name: [{"scores": dict.fromkeys("BCD", x), "counts": {}, "seconds": 1} for x in scores]
        for name, scores in {"none": (10, 50, 90), "parser": (14, 55, 96)}.items()
    }
    rk.recipes.Study("cogent", seeds=3).print_results(results, [("parser", "none")], list("BCD"))
    main, other = "+5.0 (+2.5 to +7.5): better", "+5.0 (+1.4 to +8.6): better"  # t is 6.205.
    assert f"| {main} | {other} | {other} |" in capsys.readouterr().out


def test_the_seeds_count_up_from_the_first(study, fits):
    study("--seeds", 2, "--first-seed", 7)
    stored = Path("runs/cogent/test/results/none").iterdir()
    assert sorted(path.name for path in stored) == ["seed-7.json", "seed-8.json"]


@pytest.mark.slow
def test_a_run_trains_until_the_target_or_the_limit(study, monkeypatch):
    with monkeypatch.context() as untrained:
        untrained.setattr(rk.recipes.Study, "once", lambda *_: None)
        untrained.setattr(rk.recipes.Study, "print_results", lambda *_, **__: None)
        script = study()
    for target, steps in ((1, 6), (0, 3)):
        script.PLAN.update(batch_size=16, check_every=3, step_limit=6, target=target)
        result = script.train("none", 0, script.PLAN | {"rate": 1e-3}, ["B"])
        assert result["counts"] == {"steps to 99%": None, "steps trained": steps}
        assert list(result["scores"]) == ["val", "B", "steps to 99%"]
