"""A DINOv2, ViT or SigLIP as a stem, blocks and an end, which can run apart.

The weights stay in KerasHub's layers, so files keep their form. The blocks' arithmetic is this
package's, which is quicker to trace and to run.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import keras
from keras import ops

from relvit_keras import backend
from relvit_keras._typing import Tensor
from relvit_keras.backend.internals import all_layers
from relvit_keras.layers.arithmetic import gelu, normalize, project


class Block(NamedTuple):
    """`x += attention(norm(x)) * scale`, and then likewise for two dense layers."""

    layer: keras.Layer
    norms: Sequence[Any]
    attention: Any
    mlp: Sequence[Any]
    scales: Sequence[Any] = (None, None)

    def __call__(self, x: Tensor) -> Tensor:
        # Each bias waits for the element-wise work after it, which then takes one pass.
        attention, (widen, narrow), (_, count, width) = self.attention, self.mlp, x.shape
        inward = attention.query_dense, attention.key_dense, attention.value_dense
        heads = (3, attention.num_heads, attention.key_dim)
        kernel = ops.concatenate([_kernel(one, x) for one in inward], axis=1)
        bias = ops.reshape(ops.concatenate([_bias(one, x) for one in inward]), heads)
        parts = ops.reshape(project(normalize(self.norms[0], x), kernel), (-1, count, *heads))
        attended = ops.reshape(backend.attend(parts, bias), (-1, count, width))
        x = _residual(x, attended, attention.output_dense, self.scales[0])
        hidden = project(normalize(self.norms[1], x), _kernel(widen, x))
        hidden = _activation(widen.activation)(hidden, _bias(widen, x))
        return _residual(x, hidden, narrow, self.scales[1])


class Transformer(NamedTuple):
    """`end(blocks(stem(images)))` is what the extractor gives.

    Attributes:
        token_shape: (tokens, channels) between two blocks.
        added_tokens: By the end.
    """

    stem: keras.Layer
    blocks: list[Block]
    end: Callable[[Tensor], Tensor]
    image_shape: tuple[int, ...]
    token_shape: tuple[int, int]
    added_tokens: int = 0

    def takes_pixels(self, inputs: Tensor) -> bool:
        return tuple(inputs.shape[1:]) == self.image_shape

    def takes_tokens(self, inputs: Tensor) -> bool:
        return tuple(inputs.shape[1:]) == self.token_shape

    def embed(self, images: Tensor) -> Tensor:
        return ops.reshape(self.stem(images), (-1, *self.token_shape))  # A trace loses the count.

    def frozen_depth(self) -> int:
        """How many blocks come before the first weight that trains; 0 if none of them trains."""
        trains = [_trains(block.layer) for block in self.blocks]
        return trains.index(True) if any(trains) and not _trains(self.stem) else 0

    def trains_before(self, depth: int) -> bool:
        return any(map(_trains, [self.stem, *(block.layer for block in self.blocks[:depth])]))

    def through(self, x: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        for block in self.blocks[start:stop]:
            x = block(x)
        return x


def as_transformer(extractor: Any) -> Transformer | None:
    """None for another family, and for one that drops, is quantised or has other blocks."""
    make = _FAMILIES.get(type(extractor).__name__)
    if not make or not all(map(_is_plain, all_layers(extractor))):
        return None
    return make(extractor)


def _dinov2(model: Any) -> Transformer:
    blocks = [
        Block(
            one,
            (one.norm1, one.norm2),
            one.attention.attention,
            (one.mlp.fc1, one.mlp.fc2),
            (one.layer_scale1.lambda1, one.layer_scale2.lambda1),
        )
        for one in model.encoder.layers
    ]
    return Transformer(model.embeddings, blocks, model.layernorm, *_shapes(model))


def _vit(model: Any) -> Transformer:
    _, stem, encoder = model.layers
    blocks = [
        Block(
            one, (one.layer_norm_1, one.layer_norm_2), one.mha, (one.mlp.dense_1, one.mlp.dense_2)
        )
        for one in encoder.encoder_layers
    ]
    return Transformer(stem, blocks, encoder.layer_norm, *_shapes(model))


def _siglip(model: Any) -> Transformer:
    encoder = model.encoder
    blocks = [
        Block(one, (one.layer_norm1, one.layer_norm2), one.self_attn, (one.mlp.fc1, one.mlp.fc2))
        for one in encoder.encoder_layers
    ]
    shapes = tuple(encoder.image_shape), (encoder.embedding.num_positions, encoder.hidden_dim)
    return Transformer(encoder.embedding, blocks, model.end, *shapes, added_tokens=1)


def _shapes(model: Any) -> tuple[Any, Any]:
    return tuple(model.image_shape), tuple(model.output.shape[1:])


_FAMILIES = {"DINOV2Backbone": _dinov2, "ViTBackbone": _vit, "SigLIPTokens": _siglip}


def _trains(layer: keras.Layer) -> bool:
    """`trainable_weights` would miss LoRA's, or a layer's that was unfrozen inside a frozen one."""
    return any(weight.trainable for weight in layer.weights)


def _is_plain(layer: keras.Layer) -> bool:
    kind = type(layer)
    return (
        kind.__module__.split(".")[0] in ("keras", "keras_hub", "relvit_keras")
        and kind.__name__ != "DINOV2SwiGLUFFN"
        and not (getattr(layer, "rate", 0) or layer.quantization_mode)
        and getattr(layer, "data_format", "channels_last") == "channels_last"
    )


def _kernel(layer: Any, x: Tensor) -> Tensor:
    """Of a dense layer on `x`, as a matrix, with any heads side by side."""
    return ops.reshape(ops.cast(layer.kernel, x.dtype), (x.shape[-1], -1))


def _bias(layer: Any, x: Tensor) -> Tensor:
    if layer.bias is None:
        return ops.zeros(math.prod(layer.kernel.shape) // x.shape[-1], x.dtype)
    return ops.reshape(ops.cast(layer.bias, x.dtype), (-1,))


def _residual(x: Tensor, inner: Tensor, layer: Any, scale: Any) -> Tensor:
    scales = [] if scale is None else [ops.cast(scale, x.dtype)]
    return _add(x, project(inner, _kernel(layer, inner)), _bias(layer, inner), *scales)


@backend.fused
def _add(x: Tensor, change: Tensor, bias: Tensor, scale: Tensor | None = None) -> Tensor:
    return x + (change + bias if scale is None else (change + bias) * scale)


@cache
def _activation(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    function = gelu if function is keras.activations.gelu else function
    return backend.fused(lambda x, bias: function(x + bias))
