"""Small pieces of PVTv2's layers."""

from typing import Any

import keras
from keras import layers, ops

from relvit_keras import backend
from relvit_keras._typing import Shape, Tensor


class LayerNorm(layers.LayerNormalization):
    def call(self, inputs: Tensor) -> Tensor:
        if keras.backend.backend() == "torch":  # It has one kernel for this.
            return super().call(inputs)
        epsilon = ops.array(self.epsilon, "float32")
        return ops.cast(_normalize(inputs, self.gamma, self.beta, epsilon), self.compute_dtype)


@backend.fused
def _normalize(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: Tensor) -> Tensor:
    x = ops.cast(x, keras.backend.result_type(x.dtype, "float32"))
    centered = x - ops.mean(x, axis=-1, keepdims=True)
    variance = ops.mean(ops.square(centered), axis=-1, keepdims=True)
    return ops.add(ops.multiply(centered * ops.rsqrt(ops.add(variance, epsilon)), gamma), beta)


def project(x: Tensor, kernel: Tensor) -> Tensor:
    """`x @ kernel` as one product of two matrices, whose gradient then needs no transposed copy."""
    *leading, channels = ops.shape(x)
    product = backend.matmul(ops.reshape(x, (-1, channels)), kernel)
    return ops.reshape(product, (-1, *leading[1:], kernel.shape[-1]))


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
