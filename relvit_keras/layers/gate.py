"""What a pooled MCAN has in place of attention over regions."""

from typing import Any

import keras

from relvit_keras._typing import Shape, Tensor
from relvit_keras.layers.parts import dense, layer_norm


class ImageGate(keras.layers.Layer):
    """From an image's one vector, (B, 1, C), to that normalised and to factors, (B, units).

    `factors = 1 + gelu(W x)`. They scale the question's vector, so that the question picks what
    of the image counts. One vector names its image, and a model would soon learn each image's
    answers by heart, so the input and the joined vector both have a high dropout.
    """

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.input_dropout = keras.layers.Dropout(0.3, dtype=self.dtype_policy)
        self.output_dropout = keras.layers.Dropout(0.4, dtype=self.dtype_policy)

    def build(self, input_shape: Shape) -> None:
        self.norm = layer_norm(self, "norm", input_shape)
        self.dense = dense(self, "dense", input_shape[-1], self.units, activation="gelu")

    def call(self, image: Tensor, training: bool | None = None) -> tuple[Tensor, Tensor]:
        image = self.input_dropout(self.norm(image), training=training)
        return image, 1 + self.dense(image[:, 0])
