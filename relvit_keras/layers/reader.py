"""Word ids to a state for each word and one for the whole question."""

from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Shape, Tensor
from relvit_keras.language.words import FIRST_WORD, PADDING
from relvit_keras.layers.parts import built


class QuestionReader(keras.layers.Layer):
    """An embedding, then a bidirectional GRU or else an LSTM. Padding changes neither result.

    (B, L) -> states (B, L, width) and a summary (B, width). With no `num_ids` it has no embedding,
    and is given each word's vector, (B, L, embedding_dim).
    """

    def __init__(
        self,
        num_ids: int | None,
        embedding_dim: int,
        units: int,
        bidirectional: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.width = units * (1 + bidirectional)
        self.embedding_dim = embedding_dim
        if num_ids:
            self.embedding = keras.layers.Embedding(
                num_ids, embedding_dim, _word_vectors, dtype=self.dtype_policy, name="embedding"
            )
        # Beside a GPU, cuDNN would switch XLA off for the whole model. `Bidirectional` turns it
        # back on in its copies, so the two directions are run here.
        options = {"return_sequences": True, "return_state": True, "use_cudnn": False}
        cell = keras.layers.GRU if bidirectional else keras.layers.LSTM
        self.directions = [
            cell(
                units,
                go_backwards=name == "backward",
                dtype=self.dtype_policy,
                name=name,
                **options,
            )
            for name in ("forward", "backward")[: 1 + bidirectional]
        ]

    def build(self, question_shape: Shape) -> None:
        if hasattr(self, "embedding"):
            built(self.embedding, question_shape)
        for direction in self.directions:
            built(direction, (None, None, self.embedding_dim))

    def call(self, question: Tensor, vectors: Tensor | None = None) -> tuple[Tensor, Tensor]:
        embedded = self.embedding(question) if vectors is None else vectors
        mask = word_mask(question)
        states, summaries = [], []
        for direction in self.directions:
            sequence, last, *_ = direction(embedded, mask=mask)
            states.append(ops.flip(sequence, axis=1) if direction.go_backwards else sequence)
            summaries.append(last)
        # A new tensor, free of the Keras mask that later layers would warn of dropping.
        joined = ops.where(mask[..., None], ops.concatenate(states, axis=-1), 0)
        return joined, ops.concatenate(summaries, axis=-1)


def word_mask(question: Tensor) -> Tensor:
    return never_empty(question != PADDING)


def never_empty(mask: Tensor) -> Tensor:
    """(B, N), with each first place counted. Attention over nothing would average the padding."""
    return ops.logical_or(mask, ops.arange(ops.shape(mask)[1]) == 0)


def _word_vectors(shape: Shape, dtype: Any = None) -> Tensor:
    """At GloVe's scale. Training may never see an unknown word, so that one starts neutral."""
    vectors = keras.initializers.RandomNormal(stddev=0.5)(shape, dtype)
    return vectors * ops.cast(ops.arange(shape[0]) >= FIRST_WORD, dtype)[:, None]
