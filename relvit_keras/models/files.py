"""`.keras` files, opened in Keras's safe mode."""

import os
import zipfile
from collections.abc import Mapping
from typing import Any

import keras

import relvit_keras.losses  # Importing a class registers it with Keras.
import relvit_keras.metrics.streaming  # noqa: F401
from relvit_keras.backend.internals import all_layers
from relvit_keras.errors import InputError


def open_model(
    path: str | os.PathLike[str], custom_objects: Mapping[str, Any] | None, compile: bool
) -> keras.Model:
    if not zipfile.is_zipfile(path):
        cause = "not a whole .keras file" if os.path.exists(path) else "no such file"
        raise InputError(f"{path}: {cause}")
    try:
        return keras.saving.load_model(path, custom_objects, compile=compile, safe_mode=True)
    except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
        # Keras nests the cause in copies of the whole configuration, and advises unsafe loading.
        cause = str(error).rpartition("Exception encountered: ")[2].partition(". ")[0][:300]
        raise InputError(f"{path}: can't be opened in Keras's safe mode: {cause}") from error


def is_own(value: Any) -> bool:
    """Whether a class or function is the user's, and so unknown to a fresh process."""
    return value.__module__.split(".")[0] not in ("keras", "keras_hub", "relvit_keras")


def own_classes(model: keras.Model) -> dict[str, type]:
    """The user's classes among the model's layers, by the names that a file has for them."""
    classes = filter(is_own, map(type, all_layers(model)))
    return {keras.saving.get_registered_name(kind): kind for kind in classes}
