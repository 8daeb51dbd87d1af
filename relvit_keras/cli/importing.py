"""`--import`: the modules that define a user's own classes."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

from relvit_keras.errors import InputError


@contextmanager
def knowing_classes_of(names: Sequence[str]) -> Iterator[None]:
    """Within this, Keras knows these modules' layers and models, registered or not."""
    import keras

    from relvit_keras.models.files import is_own

    classes = {
        keras.saving.get_registered_name(value): value
        for module in map(_import, names)
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, keras.Layer) and is_own(value)
    }
    with keras.saving.custom_object_scope(classes):
        yield


def _import(name: str) -> ModuleType:
    folder, module = os.getcwd(), name
    if name.endswith(".py"):
        if not Path(name).is_file():
            raise InputError(f"--import {name}: no such file")
        folder, module = str(Path(name).resolve().parent), Path(name).stem
    sys.path.insert(0, folder)  # As for a script, which the `relvit` command is not.
    try:
        return import_module(module)
    except (ImportError, TypeError, ValueError) as error:
        raise InputError(f"--import {name}: {error}") from error
    finally:
        sys.path.remove(folder)
