"""The task's loss on the student's view, against a plain step on the image and the view."""

import keras
import numpy as np
import pytest

import relvit_keras as rk
from relvit_keras.losses import InteractionLoss
from relvit_keras.models import InteractionClassifier, RelViT
from tests.helpers import (
    CLASSES,
    assert_all_close,
    functional_model,
    quick_compiler,
    random_batch,
    small_backbone,
    values,
)

INPUTS, LABELS = random_batch()
BOTH = np.concatenate([INPUTS["image"], INPUTS["views"][:, 1]]), np.concatenate([LABELS] * 2)


def regularised():
    model = functional_model(small_backbone())
    model.layers[-1].kernel.regularizer = keras.regularizers.L2(0.5)
    return model


def factored():
    return InteractionClassifier(small_backbone(), ["a:x", "a:y", "b:x"], factored_loss="parts")


def compiled(make, jit_compile=False, **options):
    keras.utils.set_random_seed(0)
    model = RelViT(make(), CLASSES, queue_size=1, **options) if options else make()
    model.compile(keras.optimizers.SGD(0.1), InteractionLoss(), jit_compile=jit_compile)
    return model


@pytest.mark.parametrize(
    ("make", "options"),
    [
        pytest.param(regularised, {"mode": "none"}, marks=pytest.mark.every_backend),
        (factored, {"mode": "none"}),
        (regularised, {"alpha": 0, "schedule": "adaptive"}),
        (factored, {"alpha": 0, "projection": "dictionary"}),
    ],
)
def test_it_trains_as_if_the_view_were_another_row(make, options):
    model, plain = compiled(make, view_loss=True, **options), compiled(make)
    logs = model.train_on_batch(INPUTS, LABELS, return_dict=True)
    assert logs["loss"] == pytest.approx(plain.train_on_batch(*BOTH), rel=1e-5)
    assert_all_close(values(model.task_model.weights), values(plain.weights), atol=1e-6)


def with_class_token():
    backbone = rk.backbones.Backbone(small_backbone(), std=[1 / 255] * 3, prefix_tokens=1)
    return InteractionClassifier(backbone, list("abc"), pooling="class+mean")


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("make", "jit_compile"),
    [
        pytest.param(with_class_token, False, marks=pytest.mark.slow_on("tensorflow", "jax")),
        pytest.param(regularised, True, marks=pytest.mark.quick_on("tensorflow", "jax")),
    ],
)
def test_the_auxiliary_losses_share_the_views_pass(monkeypatch, make, jit_compile):
    def trained(**compiling):
        model = compiled(make, view_loss=True, projection="dictionary", **compiling)
        with quick_compiler():
            model.fit(INPUTS, LABELS, epochs=3, shuffle=False, verbose=0)
        return values(model.weights)

    with monkeypatch.context() as patch:
        patch.delattr(RelViT, "_student_tokens")
        shared = trained(jit_compile=jit_compile)
    on_view = RelViT._task_loss_on_view
    monkeypatch.setattr(RelViT, "_task_loss_on_view", lambda *a: (on_view(*a)[0], None))
    assert_all_close(shared, trained(), atol=1e-5)


def test_the_view_stays_out_of_batch_norms_statistics():
    means = []
    for view_loss in (False, True):
        model = compiled(
            lambda: functional_model(small_backbone(batch_norm=True)),
            mode="none",
            view_loss=view_loss,
        )
        model.train_on_batch(INPUTS, LABELS)
        means.append(values([model.task_model.get_layer("backbone").layers[2].moving_mean]))
    assert np.abs(means[0]).max() > 1e-3
    assert_all_close(*means, atol=1e-6)


def test_it_is_saved_and_asks_for_views(tmp_path):
    model = compiled(factored, mode="none", view_loss=True)
    model.evaluate(INPUTS["image"], LABELS, verbose=0)
    model.save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="a training batch needs 'views'"):
        rk.load_model(tmp_path / "model.keras").train_on_batch(INPUTS["image"], LABELS)
