"""The TensorFlow backend."""

import keras
import tensorflow as tf

from relvit_keras._typing import Tensor
from relvit_keras.backend.stateful import StatefulSteps

Steps = StatefulSteps
outside_trace = tf.init_scope


def read_rows(variable: keras.Variable, indices: Tensor) -> Tensor:
    return tf.gather(variable.value, indices)  # `ops.take` would first copy the whole variable.


def write_rows(variable: keras.Variable, indices: Tensor, rows: Tensor) -> None:
    if isinstance(variable.value, tf.Variable):
        variable.value.scatter_nd_update(indices[:, None], rows)
    else:  # In a stateless scope the value is a plain tensor.
        variable.assign(tf.tensor_scatter_nd_update(variable.value, indices[:, None], rows))


def compiling_for_cpu() -> bool:
    if tf.executing_eagerly() or tf.config.list_logical_devices("GPU"):
        return False
    return tf.__internal__.get_enclosing_xla_context() is not None
