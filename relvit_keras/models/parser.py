"""A small dependency parser's network, with no recurrent loop for a server to wait on."""

from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Tensor
from relvit_keras.language.words import PADDING
from relvit_keras.layers.parts import dense

_WIDTH = 64
_ATTENTION_HEADS = 4
_BLOCKS = "ccacac"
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
        self.blocks = [
            (GatedWindow if kind == "c" else WordAttention)(seeds, dtype="float32")
            for kind in _BLOCKS
        ]
        self.arcs = PairScores(1, seeds, dtype="float32")
        self.nouns = _dense(self, "nouns", _WIDTH, 2, seeds)
        self.built = True

    def call(self, ids: Tensor) -> dict[str, Tensor]:
        is_word = ops.cast(ops.not_equal(ids, PADDING), "float32")
        places = ops.arange(ops.shape(ids)[1], dtype="int32")
        distances = ops.clip(places[None] - places[:, None], -_FURTHEST, _FURTHEST) + _FURTHEST
        context = is_word[..., None], distances, (1 - is_word[:, None, None]) * _NEVER
        states = ops.take(self.embedding, ids, axis=0)
        for block in self.blocks:
            states = states + block(states, *context)
        return {"heads": self.arcs(states, *context[1:])[:, 0], "is_noun": self.nouns(states)}


class GatedWindow(keras.layers.Layer):
    """Gated, over a word and its two neighbours."""

    def __init__(self, seeds: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.window = _dense(self, "window", 3 * _WIDTH, 2 * _WIDTH, seeds)
        self.built = True

    def call(self, states: Tensor, is_word: Tensor, distances: Tensor, barred: Tensor) -> Tensor:
        padded = ops.pad(states * is_word, [[0, 0], [1, 1], [0, 0]])
        windows = ops.concatenate([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], axis=-1)
        values, gates = ops.split(self.window(windows), 2, axis=-1)
        return ops.tanh(values) * ops.sigmoid(gates)


class WordAttention(keras.layers.Layer):
    def __init__(self, seeds: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scores = PairScores(_ATTENTION_HEADS, seeds, dtype=self.dtype_policy)
        self.values = _dense(self, "values", _WIDTH, _WIDTH, seeds)
        self.built = True

    def call(self, states: Tensor, is_word: Tensor, distances: Tensor, barred: Tensor) -> Tensor:
        weights = ops.softmax(self.scores(states, distances, barred))
        mixed = ops.matmul(weights, _apart(self.values(states), _ATTENTION_HEADS))
        return ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), ops.shape(states))


class PairScores(keras.layers.Layer):
    """(B, N, C) -> (B, heads, N, N), from each pair's states and distance."""

    def __init__(self, heads: int, seeds: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads = heads
        self.both = _dense(self, "both", _WIDTH, 2 * _WIDTH, seeds)
        self.by_distance = self.add_weight((2 * _FURTHEST + 1, _WIDTH // heads), "zeros")
        self.built = True

    def call(self, states: Tensor, distances: Tensor, barred: Tensor) -> Tensor:
        queries, keys = ops.split(_apart(self.both(states), 2 * self.heads), 2, axis=1)
        offsets = ops.take(self.by_distance, distances, axis=0)
        scores = ops.einsum("bhic,bhjc->bhij", queries, keys) * queries.shape[-1] ** -0.5
        return scores + ops.einsum("bhic,ijc->bhij", queries, offsets) + barred


def _apart(states: Tensor, heads: int) -> Tensor:
    """(B, N, C) -> (B, heads, N, C / heads)."""
    shape = (-1, ops.shape(states)[1], heads, states.shape[-1] // heads)
    return ops.transpose(ops.reshape(states, shape), (0, 2, 1, 3))


def _dense(owner: keras.Layer, name: str, inputs: int, units: int, seeds: Any) -> Any:
    kernel = keras.initializers.GlorotUniform(seeds)
    return dense(owner, name, inputs, units, kernel_initializer=kernel)
