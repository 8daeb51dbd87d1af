"""Small pieces of PVTv2's layers."""

from typing import Any

import keras
from keras import layers

from relvit_keras._typing import Shape, Tensor
from relvit_keras.layers.arithmetic import normalize


class LayerNorm(layers.LayerNormalization):
    def call(self, inputs: Tensor) -> Tensor:
        return normalize(self, inputs)


def dense(units: int, name: str, dtype: Any) -> layers.Dense:
    initializer = keras.initializers.TruncatedNormal(stddev=0.02)
    return layers.Dense(units, kernel_initializer=initializer, dtype=dtype, name=name)


def conv(filters: int, size: int, stride: int, name: str, dtype: Any) -> layers.Conv2D:
    return layers.Conv2D(
        filters,
        size,
        stride,
        data_format="channels_last",
        kernel_initializer=keras.initializers.VarianceScaling(2.0, "fan_out"),
        dtype=dtype,
        name=name,
    )


def build_all(input_shape: Shape, *sublayers: keras.Layer) -> None:
    for layer in sublayers:
        layer.build(input_shape)
