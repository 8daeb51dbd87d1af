"""Position embeddings for another image size."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


def resize_positions(
    table: NDArray[Any], side: int, class_tokens: int = 1, antialias: bool = False
) -> NDArray[Any]:
    """Resize (..., class_tokens + n * n, C) to (..., class_tokens + side * side, C).

    This is PyTorch's bicubic interpolation, which the checkpoints were made for. Keras's own
    uses another kernel on TensorFlow and JAX, so one checkpoint would give three models.
    """
    head, grid = np.split(table.reshape(-1, table.shape[-1]), [class_tokens])
    old_side = math.isqrt(len(grid))
    weights = _bicubic_weights(old_side, side, antialias)
    grid = grid.reshape(old_side, old_side, -1)
    resized = np.einsum("yi,xj,ijc->yxc", weights, weights, grid, optimize=True)
    rows = np.concatenate([head, resized.reshape(side * side, -1)])
    return rows.reshape(*table.shape[:-2], *rows.shape).astype(table.dtype)


def _bicubic_weights(old: int, new: int, antialias: bool) -> NDArray[np.float64]:
    """How much each old cell adds to each new one: (new, old)."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    if antialias:  # A wider kernel, cut off at the edges.
        weights = _cubic((np.arange(old) - centres) / max(old / new, 1), a=-0.5)
        return weights / weights.sum(axis=1, keepdims=True)
    taps = np.arange(-2, old + 2)  # Those past an edge read the edge.
    return _cubic(taps - centres, a=-0.75) @ np.eye(old)[taps.clip(0, old - 1)]


def _cubic(offset: NDArray[Any], a: float) -> NDArray[np.float64]:
    """Keys' cubic convolution kernel."""
    x = np.abs(offset)
    near = (a + 2) * x**3 - (a + 3) * x**2 + 1
    far = a * (x**3 - 5 * x**2 + 8 * x - 4)
    return np.select([x <= 1, x < 2], [near, far])
