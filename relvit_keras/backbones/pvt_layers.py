"""The parts of PVTv2. Features stay (B, H, W, C) throughout."""

from itertools import product
from typing import Any

import keras
from keras import layers, ops

from relvit_keras import backend
from relvit_keras._typing import Shape, Tensor


def _dense(units: int, name: str, dtype: Any) -> layers.Dense:
    initializer = keras.initializers.TruncatedNormal(stddev=0.02)
    return layers.Dense(units, kernel_initializer=initializer, dtype=dtype, name=name)


def _conv(filters: int, size: int, stride: int, name: str, dtype: Any) -> layers.Conv2D:
    return layers.Conv2D(
        filters,
        size,
        stride,
        data_format="channels_last",
        kernel_initializer=keras.initializers.VarianceScaling(2.0, "fan_out"),
        dtype=dtype,
        name=name,
    )


def _build_all(input_shape: Shape, *sublayers: keras.Layer) -> None:
    for layer in sublayers:
        layer.build(input_shape)


class PatchEmbedding(layers.Layer):
    """Overlapping patches: a strided convolution and LayerNorm."""

    def __init__(self, width: int, size: int, stride: int, epsilon: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.margin = size // 2
        self.proj = _conv(width, size, stride, "proj", self.dtype_policy)
        self.norm = layers.LayerNormalization(epsilon=epsilon, dtype=self.dtype_policy, name="norm")

    def build(self, input_shape: Shape) -> None:
        self.proj.build(input_shape)
        self.norm.build((None, None, None, self.proj.filters))

    def call(self, x: Tensor) -> Tensor:
        # Under a stride, "same" pads one side more than the other. The checkpoints pad evenly.
        return self.norm(self.proj(_pad(x, self.margin)))


class ReducedAttention(layers.Layer):
    """Self-attention whose keys and values come from a grid `reduction` times coarser."""

    def __init__(self, width: int, heads: int, reduction: int, epsilon: float, **kwargs: Any):
        super().__init__(**kwargs)
        self.heads = heads
        self.reduction = reduction
        self.q = _dense(width, "q", self.dtype_policy)
        self.kv = _dense(2 * width, "kv", self.dtype_policy)
        self.proj = _dense(width, "proj", self.dtype_policy)
        if reduction > 1:
            self.sr = _conv(width, reduction, reduction, "sr", self.dtype_policy)
            self.norm = layers.LayerNormalization(
                epsilon=epsilon, dtype=self.dtype_policy, name="norm"
            )

    def build(self, input_shape: Shape) -> None:
        _build_all(input_shape, self.q, self.kv, self.proj)
        if self.reduction > 1:
            _build_all(input_shape, self.sr, self.norm)

    def call(self, x: Tensor) -> Tensor:
        context = self.norm(self.sr(x)) if self.reduction > 1 else x
        keys, values = (self._by_head(half) for half in ops.split(self.kv(context), 2, axis=-1))
        queries = self._by_head(self.q(x))
        scores = ops.matmul(queries * queries.shape[-1] ** -0.5, ops.swapaxes(keys, -1, -2))
        attended = ops.matmul(ops.softmax(scores), values)
        return self.proj(ops.reshape(ops.swapaxes(attended, 1, 2), ops.shape(x)))

    def _by_head(self, x: Tensor) -> Tensor:
        """(B, H, W, C) -> (B, heads, H * W, C / heads)."""
        _, height, width, channels = ops.shape(x)
        split = ops.reshape(x, (-1, height * width, self.heads, channels // self.heads))
        return ops.swapaxes(split, 1, 2)


class Depthwise3x3(layers.Layer):
    def build(self, input_shape: Shape) -> None:
        channels = input_shape[-1]
        initializer = keras.initializers.RandomNormal(stddev=(2 / 9) ** 0.5)
        self.kernel = self.add_weight((3, 3, channels, 1), initializer, name="kernel")
        self.bias = self.add_weight((channels,), "zeros", name="bias")

    def call(self, x: Tensor) -> Tensor:
        kernel = ops.convert_to_tensor(self.kernel)
        if not backend.compiling_for_cpu():
            mixed = ops.depthwise_conv(x, kernel, padding="same", data_format="channels_last")
            return ops.add(mixed, self.bias)
        # On a CPU, XLA takes several times as long over this convolution's gradient as over
        # that of nine shifted products.
        _, height, width, _ = ops.shape(x)
        padded = _pad(x, 1)
        products = (
            padded[:, row : row + height, column : column + width] * kernel[row, column, :, 0]
            for row, column in product(range(3), repeat=2)
        )
        return sum(products, start=ops.convert_to_tensor(self.bias))


class ConvFeedForward(layers.Layer):
    """A feed-forward network with a depthwise convolution, which is all PVTv2 knows of position."""

    def __init__(self, width: int, expansion: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fc1 = _dense(width * expansion, "fc1", self.dtype_policy)
        self.dwconv = Depthwise3x3(dtype=self.dtype_policy, name="dwconv")
        self.fc2 = _dense(width, "fc2", self.dtype_policy)

    def build(self, input_shape: Shape) -> None:
        self.fc1.build(input_shape)
        _build_all((*input_shape[:-1], self.fc1.units), self.dwconv, self.fc2)

    def call(self, x: Tensor) -> Tensor:
        return self.fc2(ops.gelu(self.dwconv(self.fc1(x)), approximate=False))


class Block(layers.Layer):
    """Attention, then feed-forward, each pre-normed and residual, with stochastic depth."""

    def __init__(
        self,
        attn: ReducedAttention,
        mlp: ConvFeedForward,
        drop_path: float,
        epsilon: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        policy = self.dtype_policy
        self.norm1 = layers.LayerNormalization(epsilon=epsilon, dtype=policy, name="norm1")
        self.attn = attn
        self.norm2 = layers.LayerNormalization(epsilon=epsilon, dtype=policy, name="norm2")
        self.mlp = mlp
        self.drop = layers.Dropout(drop_path, noise_shape=(None, 1, 1, 1), dtype=policy)

    def build(self, input_shape: Shape) -> None:
        _build_all(input_shape, self.norm1, self.attn, self.norm2, self.mlp)

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        x = x + self.drop(self.attn(self.norm1(x)), training=training)
        return x + self.drop(self.mlp(self.norm2(x)), training=training)


def _pad(x: Tensor, margin: int) -> Tensor:
    return ops.pad(x, ((0, 0), (margin, margin), (margin, margin), (0, 0)))
