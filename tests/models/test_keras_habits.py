"""What a Keras user does without thinking."""

import warnings

import keras
import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras.losses import InteractionLoss
from relvit_keras.models import InteractionClassifier, RelViT
from relvit_keras.training import fine_tuning_optimizer
from tests.helpers import (
    CLASSES,
    assert_all_close,
    functional_model,
    random_batch,
    small_backbone,
    values,
)
from tests.models.own_models import TakesDict, TakesTensor

INPUTS, TARGETS = random_batch()


def guided():
    return RelViT(InteractionClassifier(small_backbone(), list("abc")), CLASSES)


def first_rates(model):
    """By a weight's id. Adam's first step is its rate, here an eleventh of the peak."""
    weights = model.trainable_weights
    before = values(weights)
    model.optimizer.apply([keras.ops.ones(weight.shape) for weight in weights], weights)
    steps = (11 * (old - new).mean() for old, new in zip(before, values(weights), strict=True))
    return {id(weight): round(float(step), 2) for weight, step in zip(weights, steps, strict=True)}


@pytest.mark.parametrize("how", ["relvit", "mode none", "preset", "argument"])
def test_an_own_head_gets_the_heads_rate(how, tmp_path):
    backbone = rk.backbones.from_preset("tiny_cnn", 8) if how == "preset" else small_backbone()
    images = keras.Input((8, 8, 3))
    model = keras.Model(
        images, keras.layers.Dense(CLASSES)(keras.layers.Flatten()(backbone(images)))
    )
    if how in ("relvit", "mode none"):
        model = RelViT(model, CLASSES, backbone, mode="none" if how == "mode none" else how)
    named = backbone if how == "argument" else None
    model.compile(fine_tuning_optimizer(1.0, 0.1, 100, backbone=named), InteractionLoss())
    model(INPUTS if isinstance(model, RelViT) else INPUTS["image"])
    slow = set(map(id, backbone.trainable_weights))
    rates = first_rates(model)
    assert rates == {key: 0.1 if key in slow else 1.0 for key in rates} and rates.keys() > slow

    model.save(tmp_path / "model.keras")
    loaded = rk.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.in_backbone == model.optimizer.in_backbone
    assert_all_close(values(loaded.optimizer.variables), values(model.optimizer.variables))


def test_an_unknown_backbone_gets_a_warning():
    model = functional_model(small_backbone())
    model.compile(fine_tuning_optimizer(1.0, 0.1, 100), InteractionLoss())
    with pytest.warns(UserWarning, match="Pass backbone="):
        assert set(first_rates(model).values()) == {0.1}


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_fit_after_the_schedule_warns(wrapped):
    backbone = small_backbone()
    model, x = (guided(), INPUTS) if wrapped else (functional_model(backbone), INPUTS["image"])
    optimizer = fine_tuning_optimizer(0.1, 0.1, steps=2)
    model.compile(optimizer, InteractionLoss())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fine_tuning_optimizer")
        model.fit(x, TARGETS, epochs=2, verbose=0)
    before = values(model.trainable_weights)
    with pytest.warns(UserWarning, match="schedule ended after its 2 steps") as caught:
        model.fit(x, TARGETS, verbose=0)
    assert sum("schedule ended" in str(warning.message) for warning in caught) == 1
    assert_all_close(values(model.trainable_weights), before, atol=1e-7)


def test_reduce_lr_on_plateau_scales_both_schedules():
    model = guided()
    model.compile(fine_tuning_optimizer(0.1, 0.01, steps=9), InteractionLoss())
    plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9)
    history = model.fit(INPUTS, TARGETS, epochs=4, callbacks=[plateau], verbose=0).history
    # Each is logged before that epoch's halving, and the first epoch is the best so far.
    shares = (1 + np.cos(np.pi * np.arange(1, 5) / 9)) / 2 * [1, 1, 0.5, 0.25]
    assert history["learning_rate_heads"] == pytest.approx(0.1 * shares, rel=1e-4)
    assert history["learning_rate_backbone"] == pytest.approx(0.01 * shares, rel=1e-4)

    for inner in model.optimizer.optimizers:  # The compiled step must see a change too.
        inner.learning_rate = 0.0
    before = values(model.trainable_weights)
    model.fit(INPUTS, TARGETS, verbose=0)
    assert_all_close(values(model.trainable_weights), before)


def test_reduce_lr_on_plateau_under_loss_scaling():
    model, optimizer = guided(), fine_tuning_optimizer(0.1, 0.01, steps=9)
    model.compile(keras.optimizers.LossScaleOptimizer(optimizer), InteractionLoss())
    plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9)
    model.fit(INPUTS, TARGETS, epochs=3, callbacks=[plateau], verbose=0)
    rates = [float(inner.learning_rate) for inner in optimizer.optimizers]
    assert rates == pytest.approx([0.1 * 0.75 / 4, 0.01 * 0.75 / 4], rel=1e-4)


@pytest.fixture(scope="module")
def trained():
    model = guided()
    model.compile(fine_tuning_optimizer(0.1, 0.1, steps=9), InteractionLoss())
    model.fit(INPUTS, TARGETS, epochs=2, verbose=0)
    return model


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: model.build((None, 8, 8, 3)),
        lambda model: model(INPUTS["image"]),
        lambda model: model(INPUTS),
    ],
    ids=["build", "image", "batch"],
)
def test_load_weights(trained, prepare, tmp_path):
    trained.save_weights(tmp_path / "model.weights.h5")
    prepare(model := guided())
    model.load_weights(tmp_path / "model.weights.h5")
    assert model.auxiliary.dictionary.writes.numpy().sum() == 8
    assert_all_close(values(model.weights), values(trained.weights))
    model.compile("sgd", InteractionLoss())
    model.fit(INPUTS, TARGETS, verbose=0)
    assert model.auxiliary.dictionary.writes.numpy().sum() == 12


@pytest.mark.parametrize("mode", ["relvit", "none"])
@pytest.mark.parametrize(("kind", "backbone"), [(TakesTensor, None), (TakesDict, "encoder")])
def test_load_weights_into_a_subclass_after_build(kind, backbone, mode, tmp_path):
    first, second = (RelViT(kind(), CLASSES, backbone, mode=mode) for _ in range(2))
    first(INPUTS)
    first.save_weights(tmp_path / "model.weights.h5")
    second.build((None, 8, 8, 3))
    second.load_weights(tmp_path / "model.weights.h5")
    assert_all_close(values(second.weights), values(first.weights))


@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")
def test_a_backbone_frozen_after_training_saves_and_reopens(trained, tmp_path):
    trained.save(tmp_path / "model.keras")
    model = rk.load_model(tmp_path / "model.keras")
    model.task_model.backbone.trainable = False
    model.save(tmp_path / "frozen.keras")
    loaded = rk.load_model(tmp_path / "frozen.keras")
    assert not loaded.task_model.backbone.trainable_weights
    assert_all_close(values(loaded.weights), values(trained.weights))
