"""Opening `.keras` files."""

import os
from collections.abc import Mapping
from typing import Any

import keras

from relvit_keras.models.wrapping import open_model


def load_model(
    path: str | os.PathLike[str],
    custom_objects: Mapping[str, Any] | None = None,
    compile: bool = True,
) -> keras.Model:
    """Load a `.keras` file that may hold this package's classes.

    This is `keras.saving.load_model` in safe mode, after registering those classes with Keras.

    Args:
        path: A `.keras` file, saved on any backend.
        custom_objects: Your own classes by name, unless they are registered with Keras.
        compile: Whether to restore the optimizer and the loss, in order to continue training.
    """
    return open_model(path, custom_objects, compile)
