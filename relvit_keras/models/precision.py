"""Running a mixed-precision model in float32, in which its weights are kept anyway."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from relvit_keras.backend.internals import all_layers


def use_float32(model: keras.Model) -> list[tuple[keras.Layer, Any]]:
    """Returns each changed layer, with the policy that it had."""
    mixed = [
        (layer, layer.dtype_policy)
        for layer in all_layers(model)
        if layer.dtype_policy.name.startswith("mixed_")
    ]
    for layer, _ in mixed:
        layer.dtype_policy = "float32"
    return mixed


@contextmanager
def in_float32(model: keras.Model) -> Iterator[None]:
    changed = use_float32(model)
    try:
        yield
    finally:
        for layer, policy in changed:
            layer.dtype_policy = policy
