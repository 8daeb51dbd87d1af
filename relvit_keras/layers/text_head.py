"""From an image's embedding to a logit for each label, starting from the labels' own words."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Shape, Tensor
from relvit_keras.choices import parts_of


class TextHead(keras.layers.Layer):
    """`logit = text[label] . x + verb[label] . x + object[label] . x`, with `x` of length 1.

    `text` is fixed. The other two start at zero, and pairs share them, so an unseen pair gains from
    what its verb and its object learn elsewhere. A label that is no pair has one vector of its own.
    """

    def __init__(self, labels: Sequence[str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._units = tuple(sorted({part for label in labels for part in parts_of(label)}))
        place = {unit: index for index, unit in enumerate(self._units)}
        # The place past the last stands for no unit, and adds 0.
        pairs = [(*map(place.__getitem__, parts_of(label)), len(place)) for label in labels]
        self._first, self._second = (tuple(pair[side] for pair in pairs) for side in (0, 1))
        self.dense = keras.layers.Dense(
            len(place), kernel_initializer="zeros", dtype="float32", name="dense"
        )

    def unit_names(self) -> list[str]:
        """What each output of `dense` stands for: `verb:`, `:object`, or a label."""
        return list(self._units)

    def build(self, input_shape: Shape) -> None:
        shape = (len(self._first), input_shape[-1])
        self.text = self.add_weight(shape=shape, initializer="zeros", trainable=False, name="text")
        self.dense.build(input_shape)

    def is_untrained(self) -> bool:
        return not self.dense.kernel.numpy().any()

    def call(self, features: Tensor) -> Tensor:
        direction = ops.normalize(features, axis=-1)
        # With channels of about 1, the learning rate means what it does for any Dense layer.
        learned = self.dense(direction * math.sqrt(features.shape[-1]))
        learned = ops.pad(learned, [[0, 0], [0, 1]])
        first, second = (
            ops.take(learned, ops.array(list(units), "int32"), axis=-1)
            for units in (self._first, self._second)
        )
        return ops.matmul(direction, ops.transpose(self.text)) + first + second
