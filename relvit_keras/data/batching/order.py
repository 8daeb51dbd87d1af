"""Which rows each epoch holds, and in what order."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from relvit_keras.data.tables.records import Record


def keys_in_order(count: int) -> tf.data.Dataset:
    """Every row once, in the form of `shuffled_keys`."""
    return tf.data.Dataset.range(count).map(lambda index: tf.fill([3], index))


def shuffled_keys(
    rows: Sequence[Record], count: int, balance: bool, seed: int, epochs: Sequence[int] | None
) -> tf.data.Dataset:
    """(epoch, place in it, row) for `count` rows of each epoch."""
    chances = _balanced_chances(rows) if balance else None
    passes = itertools.count()

    def order(index: int) -> NDArray[np.int64]:
        epoch = next(passes) if epochs is None else epochs[index]
        drawn = np.random.default_rng((seed, epoch)).choice(len(rows), count, balance, chances)
        return np.stack([np.full(count, epoch), np.arange(count), drawn], axis=1)

    def keys(index: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.numpy_function(order, [index], tf.int64), (count, 3))

    # Not `from_generator`, which sets `malloc` to hand memory back at once, for the whole process.
    total = 1 if epochs is None else len(epochs)
    stream = tf.data.Dataset.range(total).map(keys).unbatch()
    return stream.apply(tf.data.experimental.assert_cardinality(count * total))


def _balanced_chances(rows: Sequence[Record]) -> NDArray[np.float64]:
    """A row weighs one over the size of its rarest class. Unlabelled rows are a class."""
    classes = [row.labels or ("",) for row in rows]
    sizes = Counter(itertools.chain.from_iterable(classes))
    weights = np.array([1 / min(sizes[name] for name in names) for names in classes])
    return weights / weights.sum()
