"""Vectors whose dot products are cosines. Importing this loads no backend."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def unit_length(vectors: NDArray[Any]) -> NDArray[Any]:
    """Along the last axis. A vector of zeros stays so."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
