"""A Keras model as the next numbered export in a folder, by a fresh process where need be."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import loky
import numpy as np
from numpy.typing import ArrayLike

from relvit_keras.errors import InputError, require_boolean
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.models.wrapping import in_policy, is_own, own_classes, unwrapped
from relvit_keras.saving import load_model
from relvit_keras.serving.checking import keras_reply, make_sample
from relvit_keras.serving.protocol import SAVEDMODEL, Tensors, require_installed, writer_of
from relvit_keras.serving.spec import ExportSpec, make_spec
from relvit_keras.serving.versions import (
    add_version,
    enlist,
    require_model_folder,
    require_same_places,
)

_TOLERANCE = 2e-2  # A GPU may multiply with ten bits of mantissa.
_IDLE_SECONDS = 10  # So that the process ends by itself if this one is killed.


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
    move_labels: bool = False,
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
        thresholds: By label, the score from which it is `present`. By default 0.5, or after
            an `InteractionLoss` the score that then stands for even odds.
        image_size: The side of the images, if the model doesn't say.
        framing: As in training: see `data.prepare_image`. By default `"squash"`.
        encoder: For your own question model, what made its `"question"` and `"layout"`.
        example: A batch of any other inputs, by key. Requests then hold these too, in the same
            shapes. `"features"` takes the place of the image.
        backbone: As for `RelViT`: the sub-model whose mean token the `embed` signature returns.
        move_labels: Allow the new version to move or drop a label of the last one in `folder`.
            Programs read `present` and `all_scores` by position, so by default that is refused.

    Returns:
        The new version's folder.
    """
    spec = make_spec(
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
    require_publishable(Path(folder), format, spec.labels, move_labels)
    return publish(unwrapped(model), spec, Path(folder))


def require_publishable(
    folder: Path, format: str, labels: Sequence[str], move_labels: bool
) -> None:
    require_boolean(move_labels=move_labels)
    require_installed(format)
    require_model_folder(folder, format)
    if not move_labels:
        require_same_places(folder, format, labels)


def publish(
    model: keras.Model,
    spec: ExportSpec,
    folder: Path,
    finish: Callable[[Path], None] | None = None,
) -> Path:
    """Call `require_publishable` first. `finish` may change the version, or refuse it."""

    def write(draft: Path) -> None:
        (writer_of(spec.format) if _on_tensorflow_cpu() else _write_apart)(model, spec, draft)
        if finish:
            finish(draft)

    path = add_version(folder, write, spec.format)
    if spec.format == SAVEDMODEL:
        enlist(folder)
    return path


def _on_tensorflow_cpu() -> bool:
    """Beside a GPU, Keras would trace cuDNN's ops, which a server without one can't run."""
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.config.get_visible_devices("GPU")


def _write_apart(model: keras.Model, spec: ExportSpec, path: Path) -> None:
    """In a fresh process, which runs on TensorFlow and sees no GPU."""
    with in_policy(model, "float32"):
        here = keras_reply(model, spec, make_sample(spec))["outputs"]
    file = path.with_name("model.keras")
    model.save(file)
    environment = {
        "KERAS_BACKEND": "tensorflow",
        "CUDA_VISIBLE_DEVICES": "-1",
        "TF_CPP_MIN_LOG_LEVEL": os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3"),
    }
    # loky carries classes that a script or a notebook defines, and doesn't run the script again.
    with loky.ProcessPoolExecutor(1, timeout=_IDLE_SECONDS, env=environment) as pool:
        reply = pool.submit(_load_and_write, file, _own_objects(model), spec, path).result()
    # Before the activation: over thousands of answers, any two softmaxes are close.
    if not np.abs(reply["outputs"] - here).max() <= _TOLERANCE * np.abs(here).max():
        raise InputError(
            f"nothing was exported: {model.name} scores differently once saved and loaded on "
            "TensorFlow. Check that each of your layers has all its arguments in get_config"
        )


def _load_and_write(file: Path, objects: dict[str, Any], spec: ExportSpec, path: Path) -> Tensors:
    return writer_of(spec.format)(load_model(file, objects, compile=False), spec, path)


def _own_objects(model: keras.Model) -> dict[str, Any]:
    registered = keras.saving.get_custom_objects()
    return {name: value for name, value in registered.items() if is_own(value)} | own_classes(model)
