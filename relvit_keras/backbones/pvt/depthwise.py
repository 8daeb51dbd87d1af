"""PVTv2's depthwise convolution, with the form that XLA needs on a CPU."""

from itertools import product

import keras
from keras import ops

from relvit_keras import backend
from relvit_keras._typing import Shape, Tensor

_OFFSETS = list(product(range(3), repeat=2))


class Depthwise3x3(keras.layers.Layer):
    """Holds the weights. The caller applies them, by `convolve` and `bias_map`."""

    def build(self, input_shape: Shape) -> None:
        channels = input_shape[-1]
        initializer = keras.initializers.RandomNormal(stddev=(2 / 9) ** 0.5)
        self.kernel = self.add_weight((3, 3, channels, 1), initializer, name="kernel")
        self.bias = self.add_weight((channels,), "zeros", name="bias")

    def bias_map(self, input_bias: Tensor, height: Tensor, width: Tensor) -> Tensor:
        """The bias, plus what the convolution makes of one that its input lacks: (H, W, C)."""
        rows, columns = (ops.cast(_inside(side), self.compute_dtype) for side in (height, width))
        taps = ops.reshape(rows[:, None, :, None] * columns[:, None], (-1, 9))
        weights = ops.multiply(ops.reshape(self.kernel, (9, -1)), input_bias)
        spread = ops.reshape(ops.matmul(taps, weights), (height, width, self.bias.shape[0]))
        return ops.add(spread, self.bias)


def convolve(x: Tensor, kernel: Tensor) -> Tensor:
    kernel = ops.convert_to_tensor(kernel)
    if backend.compiling_for_cpu():  # XLA's own is twenty times slower there.
        return by_shifts(x, kernel[..., 0])
    return backend.depthwise_conv(x, kernel)


def _inside(side: Tensor) -> Tensor:
    """Which of the three taps at each place fall on the map: (side, 3)."""
    places = ops.arange(side, dtype="int32")[:, None] + ops.arange(-1, 2, dtype="int32")
    return (places >= 0) & (places < side)


@ops.custom_gradient
def by_shifts(x: Tensor, kernel: Tensor) -> Tensor:
    """The convolution of (B, H, W, C) with (3, 3, C), as nine shifted products."""
    padded = pad(x, 1)

    def gradients(upstream: Tensor) -> tuple[Tensor, Tensor]:
        upstream = pad(upstream, 1)
        return _mix(upstream, kernel[::-1, ::-1]), _kernel_gradient(padded, upstream)

    return _mix(padded, kernel), gradients


def pad(x: Tensor, margin: int) -> Tensor:
    return ops.pad(x, ((0, 0), (margin, margin), (margin, margin), (0, 0)))


def _mix(padded: Tensor, kernel: Tensor) -> Tensor:
    height, width = (side - 2 for side in ops.shape(padded)[1:3])
    return sum(padded[:, i : i + height, j : j + width] * kernel[i, j] for i, j in _OFFSETS)


def _kernel_gradient(x: Tensor, upstream: Tensor) -> Tensor:
    """Both are padded. One row at a time stays in the cache, and is five times as fast."""
    _, _, side, channels = ops.shape(x)
    x, upstream = (ops.reshape(maps, (-1, side, channels)) for maps in (x, upstream))

    def add_row(row: Tensor, sums: list[Tensor]) -> list[Tensor]:
        window = ops.cast(ops.slice(x, (row, 0, 0), (3, side, channels)), "float32")
        middle = ops.slice(upstream, (row + 1, 1, 0), (1, side - 2, channels))[0]
        products = (window[i, j : j + side - 2] * ops.cast(middle, "float32") for i, j in _OFFSETS)
        return [total + more for total, more in zip(sums, products, strict=True)]

    zeros = [ops.zeros((side - 2, channels), "float32")] * len(_OFFSETS)
    sums = ops.fori_loop(0, ops.shape(x)[0] - 2, add_row, zeros)
    return ops.cast(ops.reshape(ops.sum(ops.stack(sums), axis=1), (3, 3, channels)), x.dtype)
