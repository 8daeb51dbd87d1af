"""Shorthand for a backbone's tokens."""

import keras
from keras import ops

from relvit_keras._typing import Tensor


def max_pool(tokens: Tensor) -> Tensor:
    """(B, N, C) -> (B, C).

    The gradient of `ops.max` divides by how many tokens equal the maximum. XLA may compute the
    tokens twice, rounded differently, and then none does.
    """
    return ops.take_along_axis(tokens, ops.argmax(tokens, axis=1)[:, None], axis=1)[:, 0]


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
