"""A Keras model as the next version of a TF Serving model."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import keras
from numpy.typing import ArrayLike

from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.models.wrapping import unwrapped
from relvit_keras.serving.exporting.plan import Plan, make_plan
from relvit_keras.serving.exporting.versions import add_version, require_model_folder


def export(
    model: keras.Model,
    folder: str | os.PathLike[str],
    *,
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
    """Write `model` as a SavedModel that takes encoded images and returns labels, on any backend.

    The SavedModel is loaded and compared with `model` before it gets its number. This package's
    models need only `folder`. Your own needs `labels` and `activation` too. A routed model gets the
    signature `ask` only from `Run.export`, which has questions to fit a parser to.

    Args:
        model: Bare, or inside `RelViT` or `RUBi`, which are left out.
        folder: The model's folder, such as `savedmodels/photos`. Versions start at 1.
        labels: The name of each output.
        activation: What makes scores of the outputs: `"sigmoid"`, `"softmax"`, or `"none"` if they
            already are.
        top: How many of the best labels a reply holds.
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
    )
    return publish(unwrapped(model), plan, Path(folder))


def require_publishable(folder: Path) -> None:
    if not (find_spec("tensorflow") and find_spec("tensorflow_serving")):
        raise ImportError("export needs TensorFlow: pip install tensorflow tensorflow-serving-api")
    require_model_folder(folder)


def publish(model: keras.Model, plan: Plan, folder: Path) -> Path:
    require_publishable(folder)
    if _on_tensorflow_cpu():
        from relvit_keras.serving.exporting.writing import write_version

        return add_version(folder, partial(write_version, model, plan))
    from relvit_keras.serving.exporting.worker import write_version_apart

    return add_version(folder, partial(write_version_apart, model, plan))


def _on_tensorflow_cpu() -> bool:
    """Beside a GPU, Keras would trace cuDNN's ops, which a server without one can't run."""
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.config.get_visible_devices("GPU")
