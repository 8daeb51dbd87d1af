"""The blocks of MCAN (Yu et al., CVPR 2019)."""

from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Shape, Tensor
from relvit_keras.layers.capsule import LinguisticRoutingCapsule
from relvit_keras.layers.parts import built, dense, layer_norm, softmax


class _PostNorm(keras.layers.Layer):
    """`LayerNorm(x + dropout(update))`, for a subclass's update."""

    def __init__(self, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dropout = keras.layers.Dropout(dropout, dtype=self.dtype_policy, name="dropout")

    def build(self, x_shape: Shape) -> None:
        self.norm = layer_norm(self, "norm", x_shape)

    def _add(self, x: Tensor, update: Tensor, training: bool | None) -> Tensor:
        return self.norm(ops.cast(x, update.dtype) + self.dropout(update, training=training))


class Attention(_PostNorm):
    """`x` attends to the places of `source` that `visible`, (B, N), marks."""

    def __init__(self, heads: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(dropout, **kwargs)
        self.heads = heads

    def build(self, x_shape: Shape) -> None:
        super().build(x_shape)
        width = x_shape[-1]
        self.query, self.key, self.value, self.merge = (
            dense(self, name, width, width) for name in ("query", "key", "value", "merge")
        )

    def call(
        self, x: Tensor, source: Tensor, visible: Tensor, training: bool | None = None
    ) -> Tensor:
        width = x.shape[-1]
        depth = width // self.heads

        def by_head(values: Tensor) -> Tensor:  # (B, heads, N, depth)
            split = ops.reshape(values, (-1, ops.shape(values)[1], self.heads, depth))
            return ops.transpose(split, (0, 2, 1, 3))

        keys = ops.swapaxes(by_head(self.key(source)), -1, -2)
        scores = ops.matmul(by_head(self.query(x) * depth**-0.5), keys)
        weights = self.dropout(_softmax(scores, visible[:, None, None]), training=training)
        mixed = ops.transpose(ops.matmul(weights, by_head(self.value(source))), (0, 2, 1, 3))
        return self._add(x, self.merge(ops.reshape(mixed, (-1, ops.shape(x)[1], width))), training)


class FeedForward(_PostNorm):
    def __init__(self, units: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(dropout, **kwargs)
        self.units = units

    def build(self, x_shape: Shape) -> None:
        super().build(x_shape)
        self.expand = dense(self, "expand", x_shape[-1], self.units, activation="relu")
        self.reduce = dense(self, "reduce", self.units, x_shape[-1])

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        return self._add(x, self.reduce(self.dropout(self.expand(x), training=training)), training)


class RoutedFeedForward(_PostNorm):
    """Stands in for `FeedForward`: each region's channels are cut into capsules, and routed.

    Args:
        capsules: The layer, whose capsules together are as wide as `x`.
        fuse: Multiply each capsule that holds a word by that word's state first.
    """

    def __init__(
        self, capsules: LinguisticRoutingCapsule, fuse: bool, dropout: float, **kwargs: Any
    ) -> None:
        super().__init__(dropout, autocast=False, **kwargs)
        self.capsules = capsules
        self.fuse = fuse

    def build(self, x_shape: Shape) -> None:
        super().build(x_shape)
        count, channels = self.capsules.num_capsules, self.capsules.capsule_dim
        built(self.capsules, (*x_shape[:-1], count, channels))
        if self.fuse:
            self.word_projection = dense(self, "word_projection", x_shape[-1], channels)

    def call(
        self,
        x: Tensor,
        word_states: Tensor,
        words: Tensor,
        layout_level: Tensor,
        training: bool | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The regions, the capsules' words, and the routing."""
        _, regions, width = ops.shape(x)
        parts = ops.reshape(x, (-1, regions, self.capsules.num_capsules, self.capsules.capsule_dim))
        if self.fuse:
            held = ops.cast(words, x.dtype)  # (B, K, L): one word or none in each row.
            own_word = ops.matmul(held, self.word_projection(word_states))[:, None]
            holds_one = ops.sum(held, axis=-1)[:, None, :, None] > 0
            parts = ops.where(holds_one, ops.relu(parts * own_word), parts)
        parts, words, routing = self.capsules(parts, words, layout_level, return_routing=True)
        return self._add(x, ops.reshape(parts, (-1, regions, width)), training), words, routing


class AttentionPooling(keras.layers.Layer):
    """(B, N, C) -> (B, units): a mean weighted by a small network's scores, then Dense."""

    def __init__(self, units: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.dropout = keras.layers.Dropout(dropout, dtype=self.dtype_policy, name="dropout")

    def build(self, x_shape: Shape) -> None:
        width = x_shape[-1]
        self.hidden = dense(self, "hidden", width, width, activation="relu")
        self.score = dense(self, "score", width, 1, use_bias=False)
        self.merge = dense(self, "merge", width, self.units)

    def call(self, x: Tensor, visible: Tensor, training: bool | None = None) -> Tensor:
        scores = self.score(self.dropout(self.hidden(x), training=training))[..., 0]
        return self.merge(ops.sum(_softmax(scores, visible)[..., None] * x, axis=1))


def _softmax(scores: Tensor, visible: Tensor) -> Tensor:
    if scores.shape[-1] == 1:  # Keras would warn of this softmax, and of weights with no gradient.
        return 0 * scores + 1
    return softmax(scores, visible)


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
