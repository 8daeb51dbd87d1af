"""Shorthand for layers that build their parts at known sizes, and so need no trial call."""

from typing import Any

import keras

from relvit_keras._typing import Shape


def built(layer: keras.Layer, *shapes: Shape) -> Any:
    layer.build(*shapes)
    return layer


def dense(owner: keras.Layer, name: str, inputs: int, units: int, **kwargs: Any) -> Any:
    """A built Dense layer from `inputs` to `units`, with its owner's dtype policy."""
    kwargs.setdefault("dtype", owner.dtype_policy)
    return built(keras.layers.Dense(units, name=name, **kwargs), (None, inputs))


def layer_norm(owner: keras.Layer, name: str, shape: Shape) -> Any:
    norm = keras.layers.LayerNormalization(epsilon=1e-6, dtype=owner.dtype_policy, name=name)
    return built(norm, shape)


def batch_norm(owner: keras.Layer, name: str, channels: int) -> Any:
    """For (B, H, W, channels), with PyTorch's momentum: Keras's lags a short run."""
    norm = keras.layers.BatchNormalization(
        momentum=0.9, epsilon=1e-5, dtype=owner.dtype_policy, name=name
    )
    return built(norm, (None, None, None, channels))
