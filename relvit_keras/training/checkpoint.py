"""All of a model's training state in one file.

A `.keras` file won't do: it leaves out the seed generators, so dropout and the dictionary's
draws would start over.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from relvit_keras.errors import InputError
from relvit_keras.training.folder import replacing

History = list[dict[str, float]]


def save_checkpoint(path: Path, model: keras.Model, history: History) -> None:
    arrays = {name: np.array(v.numpy(), order="C", copy=None) for name, v in _state(model).items()}
    with replacing(path) as partial:
        save_file(arrays, partial, metadata={"history": json.dumps(history)})


def checkpoint_history(path: Path) -> History:
    """The logs of each epoch that the checkpoint has behind it."""
    with _open(path) as file:
        return json.loads(file.metadata()["history"])


def restore_checkpoint(path: Path, model: keras.Model) -> None:
    state = _state(model)
    with _open(path) as file:
        stored = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        if stored != {name: tuple(variable.shape) for name, variable in state.items()}:
            raise InputError(f"{path}: it was saved from a model or optimizer of another shape")
        for name, variable in state.items():
            variable.assign(file.get_tensor(name).astype(variable.dtype))


def _state(model: keras.Model) -> dict[str, keras.Variable]:
    parts = {"model": model.variables, "optimizer": model.optimizer.variables}
    return {f"{part}/{i}": v for part, variables in parts.items() for i, v in enumerate(variables)}


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise InputError(f"{path}: not a whole checkpoint ({error})") from error
