"""A small dependency parser's network, with no recurrent loop for a server to wait on.

At this size a server's time goes by the number of ops. So the words of a batch are the rows of one
matrix, (B * N, C), on which a Dense layer is a single op.
"""

from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Tensor
from relvit_keras.language.words import PADDING
from relvit_keras.layers.parts import dense

_WIDTH = 64
_ATTENTION_HEADS = 4
_BLOCKS = "wwawaw"  # Windows and attention.
_FURTHEST = 16  # Greater distances between two words share this one's weights.
_NEVER = -1e9


class ParserNetwork(keras.Model):
    """Scores each word as the head of each other, and tells nouns from other words.

    Word ids (B, N) -> logits `"heads"`, (B, N, N), where a root chooses itself, and `"is_noun"`,
    (B, N, 2). N may be any number, and padding changes no word's result.
    """

    def __init__(self, num_ids: int, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        seeds = keras.random.SeedGenerator(0)
        vectors = keras.initializers.RandomNormal(stddev=0.3, seed=seeds)
        self.embedding = self.add_weight((num_ids, _WIDTH), vectors, name="embedding")
        kinds: dict[str, Any] = {"w": GatedWindow, "a": WordAttention}
        self.blocks = [kinds[kind](seeds, dtype="float32") for kind in _BLOCKS]
        self.arcs = PairScores(1, seeds, dtype="float32")
        self.nouns = _dense(self, "nouns", _WIDTH, 2, seeds)
        self.built = True

    def call(self, ids: Tensor) -> dict[str, Tensor]:
        is_word, length = ops.cast(ops.not_equal(ids, PADDING), "float32"), ops.shape(ids)[1]
        places = ops.arange(length, dtype="int32")
        distances = ops.clip(places - places[:, None], -_FURTHEST, _FURTHEST) + _FURTHEST
        pairs = distances, (1 - is_word[:, None, None]) * _NEVER
        has_left = ops.reshape(is_word * ops.cast(places > 0, "float32"), (-1, 1))
        neighbours = has_left, ops.pad(has_left[1:], [[0, 1], [0, 0]])

        states = ops.take(self.embedding, ops.reshape(ids, (-1,)), axis=0)
        for block in self.blocks:
            context = neighbours if isinstance(block, GatedWindow) else pairs
            states = states + block(states, *context)
        return {
            "heads": ops.squeeze(self.arcs(states, *pairs), 1),
            "is_noun": ops.reshape(self.nouns(states), (-1, length, 2)),
        }


class GatedWindow(keras.layers.Layer):
    """A gated convolution over a word and its two neighbours."""

    def __init__(self, seeds: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.window = _dense(self, "window", 3 * _WIDTH, 2 * _WIDTH, seeds)
        self.built = True

    def call(self, states: Tensor, has_left: Tensor, has_right: Tensor) -> Tensor:
        padded = ops.pad(states, [[1, 1], [0, 0]])
        left, right = padded[:-2] * has_left, padded[2:] * has_right
        values, gates = ops.split(self.window(ops.concatenate([left, states, right], 1)), 2, 1)
        return ops.tanh(values) * ops.sigmoid(gates)


class WordAttention(keras.layers.Layer):
    def __init__(self, seeds: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scores = PairScores(_ATTENTION_HEADS, seeds, dtype=self.dtype_policy)
        self.values = _dense(self, "values", _WIDTH, _WIDTH, seeds)
        self.built = True

    def call(self, states: Tensor, distances: Tensor, barred: Tensor) -> Tensor:
        weights = ops.softmax(self.scores(states, distances, barred))
        values = _by_head(self.values(states), _ATTENTION_HEADS, distances)
        return ops.reshape(ops.einsum("bhij,bjhc->bihc", weights, values), (-1, _WIDTH))


class PairScores(keras.layers.Layer):
    """(B * N, C) -> (B, heads, N, N), from each pair's states and distance."""

    def __init__(self, heads: int, seeds: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads = heads
        self.both = _dense(self, "both", _WIDTH, 2 * _WIDTH, seeds)
        self.by_distance = self.add_weight((2 * _FURTHEST + 1, _WIDTH // heads), "zeros")
        self.built = True

    def call(self, states: Tensor, distances: Tensor, barred: Tensor) -> Tensor:
        queries, keys = ops.split(_by_head(self.both(states), 2 * self.heads, distances), 2, 2)
        offsets = ops.take(self.by_distance, distances, axis=0)
        scores = ops.einsum("bihc,bjhc->bhij", queries, keys) * queries.shape[-1] ** -0.5
        return scores + ops.einsum("bihc,ijc->bhij", queries, offsets) + barred


def _by_head(states: Tensor, heads: int, distances: Tensor) -> Tensor:
    """(B * N, C) -> (B, N, heads, C / heads)."""
    return ops.reshape(states, (-1, ops.shape(distances)[0], heads, states.shape[-1] // heads))


def _dense(owner: keras.Layer, name: str, inputs: int, units: int, seeds: Any) -> Any:
    kernel = keras.initializers.GlorotUniform(seeds)
    return dense(owner, name, inputs, units, kernel_initializer=kernel)
