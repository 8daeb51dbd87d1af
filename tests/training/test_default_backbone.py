"""Which backbone a run gets if it names none, and the precision of its stored features."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import keras
import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras import backend
from relvit_keras.backbones import hub_cache, sources
from relvit_keras.backbones.sources import DINOV2, SIGLIP
from relvit_keras.backend.internals import skipping_random_kernels
from relvit_keras.cli.arguments import parse_arguments
from relvit_keras.files import read_json
from relvit_keras.settings import from_flags
from relvit_keras.training import Settings
from relvit_keras.training.spec import Parts, RunSpec


def resolved(table, folder, settings, **parts):
    table = table if isinstance(table, rk.data.Table) else rk.data.load_table(table)
    return RunSpec.resolve(folder, table, settings, False, parts=Parts(**parts))


@pytest.fixture
def small_default(siglip, monkeypatch):
    """A small SigLIP stands in for the default one."""
    monkeypatch.setitem(sources.ARCHITECTURES, SIGLIP, read_json(siglip / "config.json"))
    monkeypatch.setattr(hub_cache, "download", lambda name, *_: {SIGLIP: siglip}[name])


@pytest.mark.parametrize(
    ("flags", "backbone", "folds"),
    [
        ("", SIGLIP, 5),
        ("--seed 3 --framing pad --dtype float32 --jit off", SIGLIP, 5),
        ("--folds 3", SIGLIP, 3),
        ("--prompt the{} --image-size 128", SIGLIP, 5),
        ("--head text", SIGLIP, 5),
        ("--epochs 0", SIGLIP, None),
        ("--tensorboard", SIGLIP, None),
        ("--epochs 3", DINOV2, None),
        ("--image-size 224", DINOV2, None),
        ("--trainable-blocks 0", DINOV2, None),
        ("--aux none", DINOV2, None),
        ("--queue-size 10", DINOV2, None),
        ("--head flat", DINOV2, None),
        ("--exclusive off", DINOV2, None),
        ("--model classifier", DINOV2, None),
        ("--mirror", DINOV2, None),
        (f"--backbone {DINOV2}", DINOV2, None),
    ],
)
def test_it_is_siglip_unless_a_flag_is_meant_for_dinov2(scenes, tmp_path, flags, backbone, folds):
    settings = from_flags(vars(parse_arguments(["train", str(scenes), *flags.split()])))
    spec = resolved(scenes, tmp_path, settings)
    assert (spec.settings.backbone, spec.settings.folds) == (backbone, folds)
    assert spec.table.val_split == (None if folds else "val")
    assert (spec.settings.head == "text") == (backbone == SIGLIP)


def test_a_script_that_names_dinov2_or_trains_by_itself_gets_it(scenes, tmp_path):
    table = rk.data.load_table(scenes)
    assert resolved(table, tmp_path, replace(Settings(), seed=1)).settings.backbone == SIGLIP
    for found in (
        Settings(),
        resolved(table, tmp_path, Settings(backbone=DINOV2)).settings,
        resolved(table, tmp_path, replace(Settings(), backbone=DINOV2)).settings,
        resolved(table, tmp_path, Settings().for_table(table)).settings,
        resolved(table, tmp_path, Settings(), is_watched=True).settings,
        rk.training.Experiment(tmp_path, table).settings,
    ):
        assert found.backbone == DINOV2


def test_questions_get_siglips_embedding(plain_table, tmp_path):
    found = resolved(plain_table, tmp_path, Settings(max_words=30)).settings
    assert (found.backbone, found.pooling, found.trainable_blocks) == (SIGLIP, "class", 0)
    found = resolved(plain_table, tmp_path, Settings(model="lr-capsule")).settings
    assert (found.backbone, found.pooling) == (DINOV2, None)


def test_with_no_flag_it_trains_into_runs_and_resumes(
    relvit, things, small_default, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    scores = relvit("train", things, "--json")
    run = rk.load_run("runs/things")
    assert (run.settings.backbone, run.manifest.given, scores["val"]["folds"]) == (SIGLIP, [], 5)
    assert relvit("train", things, "--resume", "--json") == scores
    assert "began with" in relvit("train", things, "--resume", "--backbone", DINOV2, status=1)
    assert "runs/things" in relvit("train", things, status=1)


def test_a_later_run_unfreezes_it_for_relvit(things, small_default, tmp_path):
    rk.train(things, tmp_path / "first", Settings(folds=1))
    for aux, blocks in {None: 0, "relvit": 2}.items():
        settings = Settings(init_from=str(tmp_path / "first"), aux=aux)
        found = resolved(things, tmp_path / "second", settings).settings
        assert (found.backbone, found.trainable_blocks) == (SIGLIP, blocks)


@pytest.mark.parametrize(
    ("given", "head", "pooling"),
    [
        ({}, "flat", "class"),
        ({"backbone": SIGLIP}, "flat", "class"),
        ({"backbone": SIGLIP, "trainable_blocks": 1, "pooling": "mean"}, "flat", "mean"),
        ({"head": "text"}, "text", None),
        ({"prompt": "the {}"}, "text", None),
    ],
)
def test_one_row_with_no_label_means_sigmoids_unless_words_are_asked_for(
    things, tmp_path, given, head, pooling
):
    table = rk.data.load_table(things)
    rows = (
        replace(x, labels=(), concepts=()) if x is table.rows("val")[0] else x
        for x in table.records
    )
    found = resolved(replace(table, records=tuple(rows)), tmp_path, Settings(**given)).settings
    assert (found.head, found.pooling) == (head, pooling)


def test_another_threads_layers_start_at_random_while_a_model_loads():
    def kernel():
        (layer := keras.layers.Dense(3)).build((None, 3))
        return layer.kernel.numpy()

    with skipping_random_kernels(), ThreadPoolExecutor(1) as other:
        assert not kernel().any() and other.submit(kernel).result().all()
    assert kernel().all()


@pytest.mark.parametrize("kept", [("box",), ("box", "cone")])
def test_photos_with_no_label_get_sigmoids(things, small_default, tmp_path, kept):
    table = rk.data.load_table(things)
    rows = (replace(x, labels=tuple(set(x.labels) & set(kept)), concepts=()) for x in table.records)
    run = rk.train(replace(table, records=tuple(rows)), tmp_path)
    assert (run.settings.backbone, run.settings.head, run.activation) == (SIGLIP, "flat", "sigmoid")


@pytest.mark.quick_on("tensorflow", "torch")
def test_features_in_bfloat16_are_stored_once_and_the_model_stays_in_float32(
    things, small_default, tmp_path, monkeypatch
):
    monkeypatch.setattr(backend.devices, "is_faster_in_bfloat16", lambda: True)
    run = rk.train(things, tmp_path / "quick")
    exact = rk.train(things, tmp_path / "exact", Settings(features_dtype="float32"))
    assert run.settings.features_dtype == "mixed_bfloat16"
    assert run.load_model().backbone.dtype_policy.name == "float32"
    images = [row.image for row in run.rows.rows("test")]
    quick, slow = (x.own_source.inputs(x.model, images)["features"] for x in (run, exact))
    np.testing.assert_allclose(slow, run.embed(images), atol=1e-4)
    assert 1e-4 < np.abs(quick - slow).max() < 0.05 * np.abs(slow).max()
