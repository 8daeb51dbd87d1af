"""Lets a function of one image run inside `tf.data.Dataset.map`."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_symbolic(*values: Any) -> bool:
    """Whether any is a tensor in a graph. None can be, unless the program imported TensorFlow."""
    tf = sys.modules.get("tensorflow")
    return tf is not None and any(map(tf.is_symbolic_tensor, values))


def as_graph_op(
    function: Callable[..., NDArray[np.float32]], shape: tuple[int, ...], image: Any, *more: Any
) -> Any:
    """`function(image, *more)`, called on each element's values. A string tensor is a path."""
    import tensorflow as tf

    def call(image: Any, *more: Any) -> NDArray[np.float32]:
        return function(image.decode() if isinstance(image, bytes) else image, *more)

    return tf.ensure_shape(tf.numpy_function(call, [image, *more], tf.float32), shape)
