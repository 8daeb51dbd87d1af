"""A Keras model as the next numbered export in a folder."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import keras
from numpy.typing import ArrayLike

from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.models.wrapping import unwrapped
from relvit_keras.serving.exporting.formats import SAVEDMODEL, require_installed, writer_of
from relvit_keras.serving.exporting.plan import Plan, make_plan
from relvit_keras.serving.exporting.versions import add_version, require_model_folder


def export(
    model: keras.Model,
    folder: str | os.PathLike[str],
    *,
    format: str = "savedmodel",
    labels: Sequence[str] | None = None,
    activation: str | None = None,
    top: int = 5,
    thresholds: Mapping[str, float] | None = None,
    image_size: int | None = None,
    framing: str | None = None,
    encoder: QuestionEncoder | None = None,
    example: Mapping[str, ArrayLike] | None = None,
    backbone: keras.Layer | str | None = None,
) -> Path:
    """Export `model` for TF Serving, ONNX Runtime or LiteRT, from any backend.

    The export is loaded in its own runtime and compared with `model` before it gets its number.
    This package's models need only `folder`. Your own needs `labels` and `activation` too. A routed
    model gets the signature `ask` only from `Run.export`, which has questions to fit a parser to.

    Args:
        model: Bare, or inside `RelViT` or `RUBi`, which are left out.
        folder: The model's folder, such as `savedmodels/photos`. Versions start at 1.
        format: A `"savedmodel"` takes encoded images and returns label names. It is added to the
            `models.config` beside `folder`. An `"onnx"` or `"litert"` file takes pixels and returns
            every label's score, and needs this package's extra of that name.
        labels: The name of each output.
        activation: What makes scores of the outputs: `"sigmoid"`, `"softmax"`, or `"none"` if they
            already are.
        top: How many of the best labels a SavedModel's reply holds.
        thresholds: By label, the score from which it is `present`. By default 0.5.
        image_size: The side of the images, if the model doesn't say.
        framing: As in training: see `data.prepare_image`. By default `"crop"`, and `"squash"` for
            questions.
        encoder: For your own question model, what made its `"question"` and `"layout"`.
        example: A batch of any other inputs, by key. Requests then hold these too, in the same
            shapes. `"features"` takes the place of the image.
        backbone: As for `RelViT`: the sub-model whose mean token the `embed` signature returns.

    Returns:
        The new version's folder.
    """
    plan = make_plan(
        model,
        labels=labels,
        activation=activation,
        top=top,
        thresholds=thresholds,
        image_size=image_size,
        framing=framing,
        encoder=encoder,
        example=example,
        backbone=backbone,
        format=format,
    )
    return publish(unwrapped(model), plan, Path(folder))


def require_publishable(folder: Path, format: str) -> None:
    require_installed(format)
    require_model_folder(folder, format)


def publish(model: keras.Model, plan: Plan, folder: Path) -> Path:
    require_publishable(folder, plan.format)
    write: Callable[..., object]
    if _on_tensorflow_cpu():
        write = writer_of(plan.format)
    else:
        from relvit_keras.serving.exporting.worker import write_version_apart

        write = write_version_apart

    path = add_version(folder, partial(write, model, plan), plan.format)
    if plan.format == SAVEDMODEL:
        from relvit_keras.serving.exporting.server_config import enlist

        enlist(folder)
    return path


def _on_tensorflow_cpu() -> bool:
    """Beside a GPU, Keras would trace cuDNN's ops, which a server without one can't run."""
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.config.get_visible_devices("GPU")
