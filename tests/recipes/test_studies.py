import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import keras
import pytest

import relvit_keras as rk
from tests.helpers import ROOT

compare = rk.training.compare


class Stopped(Exception):
    pass


@pytest.fixture
def study(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(name, *flags):
        path = str(shutil.copy(ROOT / "recipes" / f"study_{name}.py", tmp_path))
        monkeypatch.setattr(sys, "argv", [path, *map(str, flags)])
        runpy.run_path(path, run_name="__main__")

    return run


@pytest.fixture(scope="module")
def drawn_once(tmp_path_factory):
    """An `--out` that keeps the scenes of `relations`, for tests that stop before it trains."""
    return tmp_path_factory.mktemp("relations")


@pytest.fixture
def planned(study, monkeypatch):
    """The table and variants that a study would compare."""

    def stop(table, variants, *_):
        raise Stopped(table, variants)

    def plan(name, *flags):
        with pytest.raises(Stopped) as stopped:
            study(name, *flags)
        return stopped.value.args

    monkeypatch.setattr(rk.training, "compare", stop)
    monkeypatch.setattr(rk.recipes.Study, "scored", lambda _, name, seed, *run: stop(*run))
    return plan


def photo_table(path, train=60, extra=""):
    rows = [
        f"{label}_{split}_{number:02}.jpg,{label},{split}"
        for split, count in (("train", train), ("test", 30))
        for label in ("cook", "read")
        for number in reversed(range(count))
    ]
    path.write_text("\n".join(["image,labels,split", *rows, extra]))
    return path


def test_tuning_sees_no_test_scene_or_unseen_pair(planned, drawn_once):
    images, unseen = [], []
    for flags in (["--tune"], []):
        table, _ = planned("relations", "--out", drawn_once, *flags)
        images.append({Path(row.image).read_bytes() for row in table.records})
        unseen.append(set(table.labels) - {row.labels[0] for row in table.rows("train")})
    assert images[0].isdisjoint(images[1])
    assert all(unseen) and unseen[0].isdisjoint(unseen[1])


def test_the_first_photos_of_each_action_are_taken_by_name(planned, tmp_path):
    photos = photo_table(tmp_path / "photos.csv")
    for flags, tested in [([], ("test", range(25))), (["--tune"], ("train", range(30, 55)))]:
        table, _ = planned("relvit", photos, *flags)
        taken = {"train": ("train", range(25)), "val": ("train", range(25, 30)), "test": tested}
        for split, (source, numbers) in taken.items():
            assert [Path(row.image).stem for row in table.rows(split)] == [
                f"{label}_{source}_{number:02}" for label in ("cook", "read") for number in numbers
            ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"train": 10}, "'cook' has 10 train rows, and needs 30"),
        ({"extra": "both.jpg,cook|read,train"}, "one label a photo"),
    ],
)
def test_a_table_that_does_not_suit_the_study_is_refused(study, tmp_path, table, message):
    with pytest.raises(rk.InputError, match=message):
        study("relvit", photo_table(tmp_path / "photos.csv", **table))


def test_the_study_of_pairs_tunes_on_training_rows_alone(planned, scenes):
    table, _ = planned("relvit", scenes, "--part", "pairs")
    tuning, _ = planned("relvit", scenes, "--part", "pairs", "--tune")
    assert {row.image for row in table.rows("test")}.isdisjoint(r.image for r in tuning.records)
    assert set(tuning.labels) - {row.labels[0] for row in tuning.rows("train")}


def test_a_scored_run_is_trained_once_and_only_under_its_settings(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["study.py", "--out", str(tmp_path)])
    study, table = rk.recipes.Study("x", 1), rk.data.load_table(scenes)
    settings = rk.training.Settings(backbone="tiny_cnn", image_size=16, epochs=1)
    result = study.scored("plain", 3, table, settings)
    run = rk.train(table, tmp_path / "run", replace(settings, seed=3))
    assert result["scores"]["test"] == pytest.approx(run.evaluate()["test"]["map"], abs=1e-3)
    assert study.scored("plain", 3, table, settings) == result  # Even its seconds.
    with pytest.raises(rk.InputError, match="is of other settings"):
        study.scored("plain", 3, table, replace(settings, epochs=2))


def test_the_teachers_settings_reach_the_model(study, drawn_once, monkeypatch):
    def stop(model, *_, **__):
        raise Stopped(model.auxiliary.teacher.momentum, model.auxiliary.temperatures["teacher"])

    def guided_first(table, variants, *rest):
        teacher = {"teacher_momentum": 0.99, "teacher_temperature": 0.02}
        guided = replace(variants["relvit"], **teacher)
        return compare(table, {"guided": guided, "none": variants["none"]}, *rest)

    monkeypatch.setattr(keras.Model, "fit", stop)
    monkeypatch.setattr(rk.training, "compare", guided_first)
    with pytest.raises(Stopped) as stopped:
        study("relations", "--out", drawn_once)
    assert stopped.value.args == (0.99, 0.02)


@pytest.mark.slow
def test_a_study_prints_its_scores_and_measurements(study, monkeypatch, capsys):
    def briefly(table, variants, *rest):
        return compare(table, {name: replace(v, epochs=1) for name, v in variants.items()}, *rest)

    monkeypatch.setattr(rk.training, "compare", briefly)
    study("relations", "--seeds", 2)
    printed = capsys.readouterr().out
    assert all(
        part in printed for part in ("test: unseen", "last epoch", " to +", "same_concept_cosine")
    )
    assert Path("runs/relations/test/comparison.png").exists()
