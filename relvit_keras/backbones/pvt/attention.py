"""PVTv2's attention."""

from typing import Any

from keras import layers, ops

from relvit_keras._typing import Shape, Tensor
from relvit_keras.backbones.pvt.parts import LayerNorm, build_all, conv, dense
from relvit_keras.layers.arithmetic import project


class ReducedAttention(layers.Layer):
    """Self-attention whose keys and values come from a grid `reduction` times coarser."""

    def __init__(self, width: int, heads: int, reduction: int, epsilon: float, **kwargs: Any):
        super().__init__(**kwargs)
        self.heads = heads
        self.reduction = reduction
        self.epsilon = epsilon
        self.q = dense(width, "q", self.dtype_policy)
        self.kv = dense(2 * width, "kv", self.dtype_policy)
        self.proj = dense(width, "proj", self.dtype_policy)
        if reduction > 1:
            self.sr = conv(width, reduction, reduction, "sr", self.dtype_policy)
            self.norm = LayerNorm(epsilon=epsilon, dtype=self.dtype_policy, name="norm")

    def build(self, input_shape: Shape) -> None:
        build_all(input_shape, self.q, self.kv, self.proj)
        if self.reduction > 1:
            build_all(input_shape, self.sr, self.norm)

    def call(self, x: Tensor) -> Tensor:
        _, height, width, channels = ops.shape(x)
        tokens = ops.reshape(x, (-1, height * width, channels))
        context = self.norm(self._reduce(x)) if self.reduction > 1 else x
        both = ops.add(project(context, self.kv.kernel), self.kv.bias)
        keys, values = (self._by_head(half) for half in ops.split(both, 2, axis=-1))
        keys = keys * (channels // self.heads) ** -0.5
        attend = self._folded if self._folding_pays(tokens.shape[1], keys.shape[2]) else self._plain
        return ops.reshape(ops.add(attend(tokens, keys, values), self.proj.bias), ops.shape(x))

    def _plain(self, tokens: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries = self._by_head(ops.add(project(tokens, self.q.kernel), self.q.bias)[:, None])
        weights = ops.softmax(ops.matmul(queries, ops.swapaxes(keys, -1, -2)))
        attended = ops.swapaxes(ops.matmul(weights, values), 1, 2)
        return project(ops.reshape(attended, ops.shape(tokens)), self.proj.kernel)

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
        weights = ops.reshape(ops.softmax(scores + offsets[:, None]), (-1, count, heads * places))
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
        return ops.add(project(flat, ops.reshape(self.sr.kernel, (-1, channels))), self.sr.bias)

    def _by_head(self, x: Tensor) -> Tensor:
        """(B, H, W, C) -> (B, heads, H * W, C / heads)."""
        _, height, width, channels = ops.shape(x)
        split = ops.reshape(x, (-1, height * width, self.heads, channels // self.heads))
        return ops.swapaxes(split, 1, 2)
