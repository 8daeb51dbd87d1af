"""Export from another backend, or beside a GPU: a fresh process does it, from a `.keras` file."""

import os
from pathlib import Path
from typing import Any

import keras
import loky
import numpy as np

from relvit_keras.errors import InputError
from relvit_keras.models.files import is_own, own_classes
from relvit_keras.models.precision import in_float32
from relvit_keras.saving import load_model
from relvit_keras.serving.exporting.formats import writer_of
from relvit_keras.serving.exporting.plan import Plan
from relvit_keras.serving.exporting.samples import keras_reply, make_sample
from relvit_keras.serving.protocol import Tensors

_TOLERANCE = 2e-2  # A GPU may multiply with ten bits of mantissa.
_IDLE_SECONDS = 10  # So that the process ends by itself if this one is killed.


def write_version_apart(model: keras.Model, plan: Plan, path: Path) -> None:
    with in_float32(model):
        here = keras_reply(model, plan, make_sample(plan))["outputs"]
    file = path.with_name("model.keras")
    model.save(file)
    environment = {
        "KERAS_BACKEND": "tensorflow",
        "CUDA_VISIBLE_DEVICES": "-1",
        "TF_CPP_MIN_LOG_LEVEL": os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3"),
    }
    # loky carries classes that a script or a notebook defines, and doesn't run the script again.
    with loky.ProcessPoolExecutor(1, timeout=_IDLE_SECONDS, env=environment) as pool:
        there = pool.submit(_work, file, _own_objects(model), plan, path).result()["outputs"]
    # Before the activation: over thousands of answers, any two softmaxes are close.
    if not np.abs(there - here).max() <= _TOLERANCE * np.abs(here).max():
        raise InputError(
            f"nothing was exported: {model.name} scores differently once saved and loaded on "
            "TensorFlow. Check that each of your layers has all its arguments in get_config"
        )


def _work(file: Path, objects: dict[str, Any], plan: Plan, path: Path) -> Tensors:
    return writer_of(plan.format)(load_model(file, objects, compile=False), plan, path)


def _own_objects(model: keras.Model) -> dict[str, Any]:
    registered = keras.saving.get_custom_objects()
    return {name: value for name, value in registered.items() if is_own(value)} | own_classes(model)
