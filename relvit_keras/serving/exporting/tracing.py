"""Tracing a model into TensorFlow's plain ops, with none that needs XLA."""

from collections.abc import Callable, Iterable
from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf

GraphTensors = dict[str, tf.Tensor]


def trace(function: Callable[[GraphTensors], GraphTensors], specs: Iterable[tf.TensorSpec]) -> Any:
    """The concrete function, which takes its tensors by the names of `specs`."""
    # Keras asks XLA for some ops, such as grouped convolutions, and TF Serving has XLA off.
    # This setting inlines those inner functions as plain ops.
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        # Here and not in a subclass of Swin, so that the files that are already stored export too.
        with patch.object(keras.ops, "slice_update", _slice_update):
            traced = tf.function(function, autograph=False)
            return traced.get_concrete_function({spec.name: spec for spec in specs})
    finally:
        tf.config.run_functions_eagerly(before)


def _slice_update(inputs: Any, start_indices: Any, updates: Any) -> tf.Tensor:
    """By padding. Keras's own, with which KerasHub draws Swin's window mask, is an op of XLA's."""
    inputs, updates = map(keras.ops.convert_to_tensor, (inputs, updates))
    room = tf.shape(inputs) - tf.shape(updates)
    starts = tf.clip_by_value(tf.cast(start_indices, tf.int32), 0, room)  # As XLA's does.
    margins = tf.stack([starts, room - starts], axis=1)
    is_updated = tf.pad(tf.ones_like(updates, tf.int32), margins) > 0
    return tf.ensure_shape(tf.where(is_updated, tf.pad(updates, margins), inputs), inputs.shape)
