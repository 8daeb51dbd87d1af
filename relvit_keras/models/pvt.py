"""PVTv2, from Wang et al., "PVT v2: Improved Baselines with Pyramid Vision Transformer", 2022.

KerasHub lacks it. Features stay (B, H, W, C) throughout. `backbones` reads its checkpoints.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from relvit_keras import backend
from relvit_keras._typing import Shape, Tensor
from relvit_keras.layers.parts import softmax

_OFFSETS = list(product(range(3), repeat=2))  # Of a 3 x 3 kernel's taps.


class LayerNorm(layers.LayerNormalization):
    """Over the last axis, in fewer operations than Keras's own."""

    def call(self, inputs: Tensor) -> Tensor:
        if keras.backend.backend() == "torch":  # It has one kernel for this.
            return super().call(inputs)
        x = ops.cast(inputs, keras.backend.result_type(inputs.dtype, "float32"))
        centered = x - ops.mean(x, axis=-1, keepdims=True)
        variance = ops.mean(ops.square(centered), axis=-1, keepdims=True)
        scaled = ops.multiply(centered * ops.rsqrt(variance + self.epsilon), self.gamma)
        return ops.cast(ops.add(scaled, self.beta), self.compute_dtype)


class PatchEmbedding(layers.Layer):
    """Overlapping patches: a strided convolution and LayerNorm."""

    def __init__(self, width: int, size: int, stride: int, epsilon: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.margin = size // 2
        self.proj = _conv(width, size, stride, "proj", self.dtype_policy)
        self.norm = LayerNorm(epsilon=epsilon, dtype=self.dtype_policy, name="norm")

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
        self.epsilon = epsilon
        self.q = _dense(width, "q", self.dtype_policy)
        self.kv = _dense(2 * width, "kv", self.dtype_policy)
        self.proj = _dense(width, "proj", self.dtype_policy)
        if reduction > 1:
            self.sr = _conv(width, reduction, reduction, "sr", self.dtype_policy)
            self.norm = LayerNorm(epsilon=epsilon, dtype=self.dtype_policy, name="norm")

    def build(self, input_shape: Shape) -> None:
        _build_all(input_shape, self.q, self.kv, self.proj)
        if self.reduction > 1:
            _build_all(input_shape, self.sr, self.norm)

    def call(self, x: Tensor) -> Tensor:
        _, height, width, channels = ops.shape(x)
        tokens = ops.reshape(x, (-1, height * width, channels))
        context = self.norm(self._reduce(x)) if self.reduction > 1 else x
        both = ops.add(_project(context, self.kv.kernel), self.kv.bias)
        keys, values = (self._by_head(half) for half in ops.split(both, 2, axis=-1))
        keys = keys * (channels // self.heads) ** -0.5
        attend = self._folded if self._folding_pays(tokens.shape[1], keys.shape[2]) else self._plain
        return ops.reshape(ops.add(attend(tokens, keys, values), self.proj.bias), ops.shape(x))

    def _plain(self, tokens: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries = self._by_head(ops.add(_project(tokens, self.q.kernel), self.q.bias)[:, None])
        weights = softmax(ops.matmul(queries, ops.swapaxes(keys, -1, -2)))
        attended = ops.swapaxes(ops.matmul(weights, values), 1, 2)
        return _project(ops.reshape(attended, ops.shape(tokens)), self.proj.kernel)

    def _folded(self, tokens: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The same, with `q` applied to the few keys and `proj` to the few values instead."""
        (_, count, channels), (_, heads, places, depth) = tokens.shape, keys.shape

        def through(kernel: Tensor, parts: Tensor) -> Tensor:
            """(C, N), head by head, on (B, heads, places, depth) -> (B, heads * places, N)."""
            rows = ops.reshape(ops.swapaxes(parts, 0, 1), (heads, -1, depth))
            mapped = ops.matmul(rows, ops.reshape(kernel, (heads, depth, -1)))
            mapped = ops.swapaxes(ops.reshape(mapped, (heads, -1, places, channels)), 0, 1)
            return ops.reshape(mapped, (-1, heads * places, channels))

        probes = ops.swapaxes(through(ops.transpose(self.q.kernel), keys), 1, 2)
        offsets = ops.sum(keys * ops.reshape(self.q.bias, (heads, 1, depth)), axis=-1)
        scores = ops.reshape(ops.matmul(tokens, probes), (-1, count, heads, places))
        weights = ops.reshape(softmax(scores + offsets[:, None]), (-1, count, heads * places))
        return ops.matmul(weights, through(self.proj.kernel, values))

    def _folding_pays(self, tokens: int | None, places: int | None) -> bool:
        """By the count of multiplications."""
        if tokens is None or places is None:
            return False
        width = self.q.units
        return places * (tokens * self.heads + width) < tokens * (width + places)

    def _reduce(self, x: Tensor) -> Tensor:
        """`sr`, whose windows don't overlap, as a matrix product: its gradient is faster."""
        size, (_, height, width, channels) = self.reduction, ops.shape(x)
        rows, columns = height // size, width // size
        if any(side is None or side % size for side in x.shape[1:3]):
            x = x[:, : rows * size, : columns * size]
        windows = ops.swapaxes(ops.reshape(x, (-1, rows, size, columns, size * channels)), 2, 3)
        flat = ops.reshape(windows, (-1, rows, columns, size * size * channels))
        return ops.add(_project(flat, ops.reshape(self.sr.kernel, (-1, channels))), self.sr.bias)

    def _by_head(self, x: Tensor) -> Tensor:
        """(B, H, W, C) -> (B, heads, H * W, C / heads)."""
        _, height, width, channels = ops.shape(x)
        split = ops.reshape(x, (-1, height * width, self.heads, channels // self.heads))
        return ops.swapaxes(split, 1, 2)


class Depthwise3x3(layers.Layer):
    """Holds the weights. The caller applies them, by `_convolve` and `bias_map`."""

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
        # The hidden maps are most of the memory traffic, so both biases reach them in one pass.
        biases = self.dwconv.bias_map(self.fc1.bias, *ops.shape(x)[1:3])
        hidden = _convolve(_project(x, self.fc1.kernel), self.dwconv.kernel)
        return ops.add(_project(_gelu(hidden + biases), self.fc2.kernel), self.fc2.bias)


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
        self.norm1 = LayerNorm(epsilon=epsilon, dtype=policy, name="norm1")
        self.attn = attn
        self.norm2 = LayerNorm(epsilon=epsilon, dtype=policy, name="norm2")
        self.mlp = mlp
        self.drop = layers.Dropout(drop_path, dtype=policy)

    def build(self, input_shape: Shape) -> None:
        _build_all(input_shape, self.norm1, self.attn, self.norm2, self.mlp)

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        x = x + self._drop_rows(self.attn(self.norm1(x)), training)
        return x + self._drop_rows(self.mlp(self.norm2(x)), training)

    def _drop_rows(self, update: Tensor, training: bool | None) -> Tensor:
        if not (training and self.drop.rate):
            return update
        kept = ops.ones((ops.shape(update)[0], 1, 1, 1), update.dtype)
        return update * self.drop(kept, training=True)


class Stage(layers.Layer):
    """A patch embedding that shrinks the grid, blocks, and LayerNorm."""

    def __init__(
        self,
        embedding: PatchEmbedding,
        blocks: Sequence[Block],
        epsilon: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.embedding = embedding
        self.blocks = list(blocks)
        self.norm = LayerNorm(epsilon=epsilon, dtype=self.dtype_policy, name="norm")

    def build(self, input_shape: Shape) -> None:
        self.embedding.build(input_shape)
        _build_all((None, None, None, self.embedding.proj.filters), *self.blocks, self.norm)

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        x = self.embedding(x)
        for block in self.blocks:
            x = block(x, training=training)
        return self.norm(x)


@keras.saving.register_keras_serializable(package="relvit_keras")
class PVTv2(keras.Model):
    """Maps normalised images of any size to the last stage's features, (B, H', W', C).

    The first stage divides each side by 4, and each later one by 2.

    Args:
        widths: Each stage's channels.
        depths: Its blocks.
        heads: Its attention heads.
        reductions: How much coarser its keys and values are than its queries.
        expansions: How much wider its feed-forward networks are inside.
        drop_path: The last block's stochastic depth, which grows from 0 at the first.
        epsilon: Of LayerNorm.
        conv_epsilon: Of the LayerNorms that follow a convolution, where the authors' model and
            the `transformers` one differ.
    """

    def __init__(
        self,
        widths: Sequence[int],
        depths: Sequence[int],
        heads: Sequence[int],
        reductions: Sequence[int],
        expansions: Sequence[int],
        drop_path: float = 0.1,
        epsilon: float = 1e-6,
        conv_epsilon: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._options = {
            "widths": list(widths),
            "depths": list(depths),
            "heads": list(heads),
            "reductions": list(reductions),
            "expansions": list(expansions),
            "drop_path": drop_path,
            "epsilon": epsilon,
            "conv_epsilon": conv_epsilon,
        }
        dtype = self.dtype_policy
        rates = iter(np.linspace(0, drop_path, sum(depths)).tolist())
        self.stages = []
        for i, width in enumerate(widths):
            size, stride = (3, 2) if i else (7, 4)
            embedding = PatchEmbedding(
                width, size, stride, conv_epsilon, dtype=dtype, name="embedding"
            )
            blocks = [
                Block(
                    ReducedAttention(
                        width, heads[i], reductions[i], conv_epsilon, dtype=dtype, name="attn"
                    ),
                    ConvFeedForward(width, expansions[i], dtype=dtype, name="mlp"),
                    next(rates),
                    epsilon,
                    dtype=dtype,
                    name=f"block{j}",
                )
                for j in range(depths[i])
            ]
            self.stages.append(Stage(embedding, blocks, epsilon, dtype=dtype, name=f"stage{i + 1}"))
        self.build((None, None, None, 3))

    def build(self, input_shape: Shape) -> None:
        channels = 3
        for stage in self.stages:
            if not stage.built:
                stage.build((None, None, None, channels))
            channels = stage.embedding.proj.filters

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        for stage in self.stages:
            x = stage(x, training=training)
        return x

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        stride = 2 ** (len(self.stages) + 1)
        sides = (side and -(-side // stride) for side in input_shape[1:3])
        return (input_shape[0], *sides, self.stages[-1].embedding.proj.filters)

    def block_groups(self) -> list[list[keras.Layer]]:
        """Each block, with the embedding before it and the norm after it where it ends a stage."""
        groups: list[list[keras.Layer]] = []
        for stage in self.stages:
            own = [[block] for block in stage.blocks]
            if groups:
                own[0].append(stage.embedding)
            own[-1].append(stage.norm)
            groups += own
        return groups

    def get_config(self) -> dict[str, Any]:
        return keras.layers.Layer.get_config(self) | self._options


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


def _pad(x: Tensor, margin: int) -> Tensor:
    return ops.pad(x, ((0, 0), (margin, margin), (margin, margin), (0, 0)))


def _project(x: Tensor, kernel: Tensor) -> Tensor:
    """`x @ kernel` as one product of two matrices, whose gradient then needs no transposed copy."""
    *leading, channels = ops.shape(x)
    rows = ops.matmul(ops.reshape(x, (-1, channels)), kernel)
    return ops.reshape(rows, (-1, *leading[1:], kernel.shape[-1]))


def _gelu(x: Tensor) -> Tensor:
    if keras.backend.backend() == "torch":
        return ops.gelu(x, approximate=False)
    wide = ops.cast(x, keras.backend.result_type(x.dtype, "float32"))
    return ops.cast(wide * (0.5 + 0.5 * ops.erf(wide * 0.5**0.5)), x.dtype)  # `erfc` is slower.


def _inside(side: Tensor) -> Tensor:
    """Which of the three taps at each place fall on the map: (side, 3)."""
    places = ops.arange(side, dtype="int32")[:, None] + ops.arange(-1, 2, dtype="int32")
    return (places >= 0) & (places < side)


def _convolve(x: Tensor, kernel: Tensor) -> Tensor:
    kernel = ops.convert_to_tensor(kernel)
    if backend.compiling_for_cpu():  # XLA's own is twenty times slower there.
        return _by_shifts(x, kernel[..., 0])
    return backend.depthwise_conv(x, kernel)


@ops.custom_gradient
def _by_shifts(x: Tensor, kernel: Tensor) -> Tensor:
    """The convolution of (B, H, W, C) with (3, 3, C), as nine shifted products."""
    padded = _pad(x, 1)

    def gradients(upstream: Tensor) -> tuple[Tensor, Tensor]:
        upstream = _pad(upstream, 1)
        return _mix(upstream, kernel[::-1, ::-1]), _kernel_gradient(padded, upstream)

    return _mix(padded, kernel), gradients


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
