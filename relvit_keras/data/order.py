"""Which rows each epoch holds, and in what order."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from relvit_keras.data.records import Record


def keys_in_order(count: int) -> tf.data.Dataset:
    """Every row once, in the form of `shuffled_keys`."""
    return tf.data.Dataset.range(count).map(lambda index: tf.fill([3], index))


def shuffled_keys(
    rows: Sequence[Record], count: int, balance: bool, seed: int, epochs: Sequence[int] | None
) -> tf.data.Dataset:
    """(epoch, place in it, row) for `count` rows of each epoch."""
    chances = _balanced_chances(rows) if balance else None
    passes = itertools.count()

    def orders() -> Iterator[NDArray[np.int64]]:
        for epoch in [next(passes)] if epochs is None else epochs:
            rng = np.random.default_rng((seed, epoch))
            order = rng.choice(len(rows), count, replace=balance, p=chances)
            yield np.stack([np.full(count, epoch), np.arange(count), order], axis=1)

    keys = tf.data.Dataset.from_generator(
        orders, output_signature=tf.TensorSpec((count, 3), tf.int64)
    )
    total = count * (1 if epochs is None else len(epochs))
    return keys.unbatch().apply(tf.data.experimental.assert_cardinality(total))


def _balanced_chances(rows: Sequence[Record]) -> NDArray[np.float64]:
    """A row weighs one over the size of its rarest class. Unlabelled rows are a class."""
    classes = [row.labels or ("",) for row in rows]
    sizes = Counter(itertools.chain.from_iterable(classes))
    weights = np.array([1 / min(sizes[name] for name in names) for names in classes])
    return weights / weights.sum()
