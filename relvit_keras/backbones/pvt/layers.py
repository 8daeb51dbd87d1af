"""The layers of PVTv2. Features stay (B, H, W, C) throughout."""

from typing import Any

from keras import layers, ops

from relvit_keras import backend
from relvit_keras._typing import Shape, Tensor
from relvit_keras.backbones.pvt.attention import ReducedAttention
from relvit_keras.backbones.pvt.depthwise import Depthwise3x3, convolve, pad
from relvit_keras.backbones.pvt.parts import LayerNorm, build_all, conv, dense
from relvit_keras.layers.arithmetic import gelu, project


class PatchEmbedding(layers.Layer):
    """Overlapping patches: a strided convolution and LayerNorm."""

    def __init__(self, width: int, size: int, stride: int, epsilon: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.margin = size // 2
        self.proj = conv(width, size, stride, "proj", self.dtype_policy)
        self.norm = LayerNorm(epsilon=epsilon, dtype=self.dtype_policy, name="norm")

    def build(self, input_shape: Shape) -> None:
        self.proj.build(input_shape)
        self.norm.build((None, None, None, self.proj.filters))

    def call(self, x: Tensor) -> Tensor:
        # Under a stride, "same" pads one side more than the other. The checkpoints pad evenly.
        return self.norm(self.proj(pad(x, self.margin)))


class ConvFeedForward(layers.Layer):
    """A feed-forward network with a depthwise convolution, which is all PVTv2 knows of position."""

    def __init__(self, width: int, expansion: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fc1 = dense(width * expansion, "fc1", self.dtype_policy)
        self.dwconv = Depthwise3x3(dtype=self.dtype_policy, name="dwconv")
        self.fc2 = dense(width, "fc2", self.dtype_policy)

    def build(self, input_shape: Shape) -> None:
        self.fc1.build(input_shape)
        build_all((*input_shape[:-1], self.fc1.units), self.dwconv, self.fc2)

    def call(self, x: Tensor) -> Tensor:
        # The hidden maps are most of the memory traffic, so both biases reach them in one pass.
        biases = self.dwconv.bias_map(self.fc1.bias, *ops.shape(x)[1:3])
        kernels = (layer.kernel for layer in (self.fc1, self.dwconv, self.fc2))
        return ops.add(_feed_forward(x, biases, *kernels), self.fc2.bias)


@backend.by_rows
def _feed_forward(x: Tensor, biases: Tensor, widen: Tensor, mix: Tensor, narrow: Tensor) -> Tensor:
    return _activate_and_project(convolve(project(x, widen), mix), biases, narrow)


@backend.fused
def _activate_and_project(x: Tensor, biases: Tensor, kernel: Tensor) -> Tensor:
    return project(gelu(x + biases), kernel)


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
        build_all(input_shape, self.norm1, self.attn, self.norm2, self.mlp)

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        kind = self.attn.heads, self.attn.epsilon, self.norm1.epsilon, self.compute_dtype
        for branch in ((self.norm1, self.attn), (self.norm2, self.mlp)):
            x = x + self._drop_rows(backend.repeated(branch, kind, x), training)
        return x

    def _drop_rows(self, update: Tensor, training: bool | None) -> Tensor:
        if not (training and self.drop.rate):
            return update
        kept = ops.ones((ops.shape(update)[0], 1, 1, 1), update.dtype)
        return update * self.drop(kept, training=True)
