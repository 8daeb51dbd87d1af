"""The TensorFlow backend."""

from typing import Any

import keras
import tensorflow as tf

from relvit_keras._typing import Tensor
from relvit_keras.backend.stateful import StatefulSteps


class Steps(StatefulSteps):
    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        # Build before the first step, as the other backends do. Inside it, XLA can't create a
        # teacher from a student's values, and the step would be traced twice.
        self._symbolic_build(iterator=iterator, data_batch=data_batch)


def write_rows(variable: keras.Variable, indices: Tensor, rows: Tensor) -> None:
    if isinstance(variable.value, tf.Variable):
        variable.value.scatter_nd_update(indices[:, None], rows)
    else:  # In a stateless scope the value is a plain tensor.
        variable.assign(tf.tensor_scatter_nd_update(variable.value, indices[:, None], rows))


def compiling_for_cpu() -> bool:
    if tf.executing_eagerly() or tf.config.list_logical_devices("GPU"):
        return False
    return tf.__internal__.get_enclosing_xla_context() is not None
