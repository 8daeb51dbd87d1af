"""RelViT's concept-feature dictionary."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from relvit_keras import backend
from relvit_keras._typing import Shape, Tensor
from relvit_keras.choices import DICTIONARY_DTYPES, SAMPLINGS
from relvit_keras.errors import InputError, require_choice, require_positive
from relvit_keras.layers.parts import max_pool
from relvit_keras.limits import require_dictionary_fits

_LARGEST_HALF = 65504.0


@keras.saving.register_keras_serializable(package="relvit_keras")
class ConceptFeatureDictionary(keras.layers.Layer):
    """Swaps each image's features for those of an earlier image with the same concept.

    Each concept has a queue of the last `queue_size` features written under it. A call reads
    for the whole batch, then writes it if `training`. With `n` entries in a queue, the `i`-th
    newest is drawn with probability `1 / n` (`"uniform"`) or in proportion to `n - i + 1`
    (`"most_recent"`). An image gets its own features back if its queue is empty, or if it has no
    concept: id -1, or any other outside `range(num_concepts)`.

    From section 2.2 of Ma et al., "RelViT", ICLR 2022.

    Args:
        num_concepts: The number of queues.
        queue_size: The length of each queue.
        sampling: `"most_recent"` or `"uniform"`.
        seed: The random seed for drawing entries.
        storage_dtype: `"float16"` halves the memory, and keeps three digits of each feature.

    Call arguments:
        features: (B, N, C).
        concept_ids: (B,) integers.
        training: Whether to write. `fit` passes true; `evaluate` and `predict` pass false.

    Returns:
        (B, N, C). Stored features carry no gradient.

    Example:

    >>> dictionary = ConceptFeatureDictionary(num_concepts=600)
    >>> _ = dictionary(ops.ones((1, 49, 512)), ops.array([7]))
    >>> float(ops.mean(dictionary(ops.zeros((1, 49, 512)), ops.array([7]))))
    1.0
    """

    def __init__(
        self,
        num_concepts: int,
        queue_size: int = 10,
        sampling: str = "most_recent",
        seed: int | None = None,
        *,
        storage_dtype: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(num_concepts=num_concepts, queue_size=queue_size)
        require_choice("sampling", sampling, SAMPLINGS)
        if storage_dtype is not None:
            require_choice("storage_dtype", storage_dtype, DICTIONARY_DTYPES)
        self.storage_dtype = storage_dtype
        self.num_concepts = num_concepts
        self.queue_size = queue_size
        self.sampling = sampling
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)

    def build(self, features_shape: Shape) -> None:
        if None in features_shape[1:]:
            raise ValueError(f"The dictionary needs features of a fixed size; got {features_shape}")
        state = {"initializer": "zeros", "trainable": False, "autocast": False}
        # The queues lie end to end. A spare last row takes the writes that must not land, which
        # keeps every shape static.
        rows = self.num_concepts * self.queue_size + 1
        item_bytes = np.dtype(self.storage_dtype or self.variable_dtype).itemsize
        size = math.prod([rows, *features_shape[1:], item_bytes])
        require_dictionary_fits(size, free_on_gpu=backend.free_gpu_memory())
        self.slots = self.add_weight(
            shape=(rows, *features_shape[1:]), dtype=self.storage_dtype, name="slots", **state
        )
        # "int" is int64 on TensorFlow, which would keep an int32 variable off the GPU.
        self.writes = self.add_weight(
            shape=(self.num_concepts,), dtype="int", name="writes", **state
        )

    def call(self, features: Tensor, concept_ids: Tensor, training: bool = True) -> Tensor:
        retrieved = self.read(features, concept_ids)
        if training:
            self.write(features, concept_ids)
        return retrieved

    def read(self, features: Tensor, concept_ids: Tensor) -> Tensor:
        """Draw an entry for each image, and leave the queues as they are."""
        features = self._accept(features)
        ids, has_concept, writes = self._look_up(concept_ids)
        filled = ops.where(has_concept, ops.minimum(writes, self.queue_size), 0)

        # Column a weighs the entry that is a writes old: (B, queue_size).
        weights = ops.maximum(filled[:, None] - ops.arange(self.queue_size, dtype="int32"), 0)
        if self.sampling == "uniform":
            weights = ops.minimum(weights, 1)
        bounds = ops.cast(ops.cumsum(weights, axis=1), "float32")
        draw = keras.random.uniform(ops.shape(ids), dtype="float32", seed=self.seed_generator)
        age = ops.sum(ops.cast(bounds < draw[:, None] * bounds[:, -1:], "int32"), axis=1)

        stored = backend.read_rows(self.slots, self._row(ids, writes - 1 - age))
        return ops.where(filled[:, None, None] > 0, ops.cast(stored, features.dtype), features)

    def write(self, features: Tensor, concept_ids: Tensor) -> None:
        """Add each image's features to its concept's queue, in batch order."""
        features = ops.stop_gradient(ops.cast(self._accept(features), self.slots.dtype))
        if self.slots.dtype == "float16":  # One infinity would spoil every later step.
            features = ops.clip(features, -_LARGEST_HALF, _LARGEST_HALF)
        backend.devices.with_whole_batch(self._store, features, ops.convert_to_tensor(concept_ids))

    def _store(self, features: Tensor, concept_ids: Tensor) -> None:
        ids, has_concept, writes = self._look_up(concept_ids)

        # Images that share a concept take successive slots. Where they outnumber the slots the
        # first are dropped here, since a scatter to one row twice has no defined winner.
        shares = ops.cast(ops.equal(ids[:, None], ids) & has_concept, "int32")  # (B, B)
        place = ops.sum(ops.tril(shares, -1), axis=1)
        lands = has_concept & (ops.sum(shares, axis=1) - place <= self.queue_size)
        rows = ops.where(lands, self._row(ids, writes + place), self.slots.shape[0] - 1)
        self._write_rows(rows, ops.where(lands[:, None, None], features, 0.0))

        concepts = ops.arange(self.num_concepts, dtype="int32")
        added = ops.cast(ops.equal(concepts[:, None], ids) & has_concept, self.writes.dtype)
        self.writes.assign_add(ops.sum(added, axis=1))

    def _write_rows(self, rows: Tensor, features: Tensor) -> None:
        backend.write_rows(self.slots, rows, features)

    def _accept(self, features: Tensor) -> Tensor:
        features = ops.convert_to_tensor(features)
        shape = tuple(features.shape)
        if len(shape) != 3:
            raise ValueError(f"features must be (batch, tokens, channels); got {shape}")
        if not self.built:
            self.build((None, *shape[1:]))
        if shape[1:] != tuple(self.slots.shape[1:]):
            raise ValueError(
                f"The dictionary holds features of shape {tuple(self.slots.shape[1:])}; "
                f"got {shape[1:]}. Keep one image size for the views."
            )
        return features

    def _look_up(self, concept_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Ids that are safe to index with, which of them are real, and their counts of writes."""
        ids = ops.cast(ops.convert_to_tensor(concept_ids), "int32")
        has_concept = (ids >= 0) & (ids < self.num_concepts)
        ids = ops.where(has_concept, ids, 0)
        return ids, has_concept, ops.cast(ops.take(self.writes, ids, axis=0), "int32")

    def _row(self, ids: Tensor, position: Tensor) -> Tensor:
        return ids * self.queue_size + ops.mod(position, self.queue_size)

    def load_own_variables(self, store: Any) -> None:
        # Inside `RelViT`, only a training batch or the file can tell the size of the features.
        if not self.built and "0" in store.keys():  # noqa: SIM118
            self.build((None, *store["0"].shape[1:]))
        super().load_own_variables(store)

    def compute_output_shape(self, features_shape: Shape) -> Shape:
        return features_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "num_concepts": self.num_concepts,
            "queue_size": self.queue_size,
            "sampling": self.sampling,
            "seed": self.seed,
            "storage_dtype": self.storage_dtype,
        }


class PooledDictionary(ConceptFeatureDictionary):
    """A dictionary that a step can compare an image with, without reading all of its tokens.

    Attributes:
        pooled: Each entry's max-pooled tokens, (entries + 1, C).
    """

    def build(self, features_shape: Shape) -> None:
        super().build(features_shape)
        self.pooled = self.add_weight(
            shape=(self.slots.shape[0], features_shape[-1]),
            initializer="zeros",
            dtype=self.slots.dtype,
            trainable=False,
            autocast=False,
            name="pooled",
        )

    def _write_rows(self, rows: Tensor, features: Tensor) -> None:
        super()._write_rows(rows, features)
        backend.write_rows(self.pooled, rows, max_pool(features))

    def is_filled(self) -> Tensor:
        """Which places hold an entry: (concepts, queue_size)."""
        return ops.arange(self.queue_size, dtype="int32") < self._lengths()[:, None]

    def sample_tokens(self, count: int) -> Tensor:
        """(count, C), spread evenly over the entries and over the places in an image.

        The sample moves on with each write. It needs no seed, so all replicas take the same.
        """
        lengths, turn = self._lengths(), ops.cast(ops.sum(self.writes), "int32")
        ends, steps = ops.cumsum(lengths), ops.arange(count, dtype="int32")
        entries = ops.maximum(ends[-1], 1)
        entry = ops.mod(steps * entries // count + turn, entries)
        is_before = ops.cast(ends <= entry[:, None], "int32")  # (count, concepts)
        empty_before = ops.sum(is_before * (self.queue_size - lengths), axis=1)
        token = ops.mod(steps + turn // entries, self.slots.shape[1])
        return backend.read_cells(self.slots, entry + empty_before, token)

    def _lengths(self) -> Tensor:
        return ops.minimum(ops.cast(self.writes, "int32"), self.queue_size)


def as_concept_ids(concepts: Tensor, count: int) -> Tensor:
    """Ids padded with -1, from those or from a 0/1 column for each of `count` concepts."""
    if concepts.shape[1] != count:
        if keras.backend.standardize_dtype(concepts.dtype) == "bool":
            raise InputError(f"multi-hot 'concepts' need {count} columns; got {concepts.shape[1]}")
        return concepts
    values, every = ops.cast(concepts, "int32"), ops.arange(count, dtype="int32")
    # So many ids that are all 0 or 1 would repeat one, unless each row names every concept.
    is_binary = ops.all(ops.logical_or(values == 0, values == 1))
    is_multi_hot = ops.logical_and(is_binary, ops.any(values != every))
    return ops.where(is_multi_hot, ops.where(values == 1, every, -1), values)
