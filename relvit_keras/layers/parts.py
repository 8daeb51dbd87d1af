"""Shorthand for a backbone's tokens, and for layers that build their parts at known sizes."""

from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Shape, Tensor


def max_pool(tokens: Tensor) -> Tensor:
    """(B, N, C) -> (B, C).

    The gradient of `ops.max` divides by how many tokens equal the maximum. XLA may compute the
    tokens twice, rounded differently, and then none does.
    """
    return ops.take_along_axis(tokens, ops.argmax(tokens, axis=1)[:, None], axis=1)[:, 0]


def softmax(scores: Tensor, visible: Tensor | None = None) -> Tensor:
    """Over the last axis, and in float32 whatever the dtype of the scores and the result."""
    logits = ops.cast(scores, "float32")
    if visible is not None:
        logits = ops.where(visible, logits, -1e9)
    return ops.cast(ops.softmax(logits), scores.dtype)


def as_tokens(features: Tensor) -> Tensor:
    """(B, H, W, C) -> (B, H * W, C). Tokens pass through."""
    rank = len(getattr(features, "shape", ()))
    if rank == 3:
        return features
    if rank != 4:
        raise ValueError(
            "A backbone must return one tensor, (B, N, C) or (B, H, W, C), without pooling; got "
            f"{keras.tree.map_structure(lambda tensor: tuple(tensor.shape), features)}"
        )
    _, height, width, channels = ops.shape(features)
    return ops.reshape(features, (-1, height * width, channels))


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
