"""What the transformers' steps spend their time on, each in its quickest form."""

import keras
from keras import ops

from relvit_keras import backend
from relvit_keras._typing import Tensor


def project(x: Tensor, kernel: Tensor) -> Tensor:
    """`x @ kernel` as one product of two matrices, whose gradient then needs no transposed copy."""
    *leading, channels = ops.shape(x)
    product = backend.matmul(ops.reshape(x, (-1, channels)), kernel)
    return ops.reshape(product, (-1, *leading[1:], kernel.shape[-1]))


def gelu(x: Tensor) -> Tensor:
    if keras.backend.backend() == "torch":
        return ops.gelu(x, approximate=False)
    wide = ops.cast(x, keras.backend.result_type(x.dtype, "float32"))
    return ops.cast(wide * (0.5 + 0.5 * ops.erf(wide * 0.5**0.5)), x.dtype)  # `erfc` is slower.


def normalize(norm: keras.layers.LayerNormalization, x: Tensor) -> Tensor:
    """What `norm`, over the last axis, gives."""
    if keras.backend.backend() == "torch":  # It has one kernel for this.
        return keras.layers.LayerNormalization.call(norm, x)
    epsilon = ops.array(norm.epsilon, "float32")
    return ops.cast(_normalize(x, norm.gamma, norm.beta, epsilon), norm.compute_dtype)


@backend.fused
def _normalize(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: Tensor) -> Tensor:
    x = ops.cast(x, keras.backend.result_type(x.dtype, "float32"))
    centered = x - ops.mean(x, axis=-1, keepdims=True)
    variance = ops.mean(ops.square(centered), axis=-1, keepdims=True)
    return ops.add(ops.multiply(centered * ops.rsqrt(ops.add(variance, epsilon)), gamma), beta)
