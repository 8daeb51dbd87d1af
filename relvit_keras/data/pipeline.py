"""Records to batches, through `tf.data`, for every backend."""

import itertools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.backend import devices
from relvit_keras.backend.base import PADDING, Described, dataset_name, hide_gpus_from_tensorflow
from relvit_keras.data.examples import TARGET, Epochs, Examples, Reader
from relvit_keras.data.tables.records import Record
from relvit_keras.errors import InputError

try:
    import tensorflow as tf
except ImportError as error:
    raise ImportError(
        "batches() reads through tf.data: pip install tensorflow. Without it, feed fit() from "
        "your own loader, with make_views() and prepare_image()"
    ) from error

_MOST_READERS = 16  # Each holds a batch.


def require_equal_parts(batch_size: int, accumulate: int) -> None:
    if batch_size % (parts := accumulate * devices.count()):
        raise InputError(
            f"a batch of {batch_size} rows doesn't divide into {parts} equal parts: {accumulate} "
            f"on each of {devices.count()} device(s). Make the batch size a multiple of {parts}"
        )


def training_batch_size(source: Path, rows: int, batch_size: int, accumulate: int) -> int:
    """A table that is smaller than a batch makes one batch."""
    require_equal_parts(batch_size, accumulate)
    if rows < (parts := accumulate * devices.count()):
        raise InputError(f"{source}: {rows} rows are too few for {parts} parts")
    return min(batch_size, rows // parts * parts)


def stream(
    examples: Examples,
    read: Reader,
    batch_size: int,
    *,
    training: bool,
    balance: bool,
    accumulate: int,
    epochs: Sequence[int] | None,
    as_floats: bool,
) -> tf.data.Dataset:
    """`batches` explains the arguments."""
    hide_gpus_from_tensorflow()
    rows, seed = examples.rows, examples.seed
    if training:
        batch_size = training_batch_size(examples.table.source, len(rows), batch_size, accumulate)
        count = len(rows) // batch_size * batch_size
        keys = shuffled_keys(rows, count, balance, seed, epochs)
    else:
        keys = keys_in_order(len(rows))
    keys = keys.batch(batch_size // accumulate, drop_remainder=training)
    if training and isinstance(epochs, Epochs) and epochs.batches_done:
        # The batches that are done go last, where none is read, so that the length stays.
        done = min(epochs.batches_done, len(keys) // len(epochs) - 1)
        keys = keys.skip(done).concatenate(keys.take(done))
    pads = not training and devices.pads() and len(rows) % devices.count() > 0
    batches = _read_batches(keys, read, devices.count() if pads else 1, as_floats)
    options = tf.data.Options()
    options.dataset_name = dataset_name(Described(list(examples.table.labels), examples.framing))
    # The tuner sleeps for up to a minute, and `fit` could not return until it woke.
    options.autotune.enabled = False
    return batches.with_options(options)


def _read_batches(
    keys: tf.data.Dataset, read: Reader, multiple: int, as_floats: bool
) -> tf.data.Dataset:
    """This process's part of each batch, which is first padded to a `multiple` of rows."""
    first = read(0, 0, 0)
    shards, process = devices.shards(), devices.process()

    def stack(batch: NDArray[np.int64]) -> list[NDArray[Any]]:
        examples = [read(*key) for key in batch.tolist()]
        return [np.stack([example[name] for example in examples]) for name in first]

    def load(batch: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        if multiple > 1:
            spare = -tf.shape(batch)[0] % multiple
            batch = tf.concat([batch, tf.repeat(batch[:1], spare, axis=0)], axis=0)
        if shards > 1:
            batch = tf.split(batch, shards)[process]
        # Pillow works outside the interpreter's lock, so these calls do run side by side.
        tensors = tf.numpy_function(stack, [batch], [array.dtype for array in first.values()])
        inputs = {
            name: tf.ensure_shape(tensor, (batch.shape[0], *array.shape))
            for tensor, (name, array) in zip(tensors, first.items(), strict=True)
        }
        for name in inputs.keys() & {"image", "views"} if as_floats else ():
            inputs[name] = tf.cast(inputs[name], tf.float32)
        if multiple > 1:  # In a shape, which a compiled step can read.
            inputs[PADDING] = tf.zeros((tf.shape(batch)[0], 1 + spare), tf.bool)
        target = inputs.pop(TARGET)
        return inputs, target

    readers = min(os.cpu_count() or 1, _MOST_READERS)
    return keys.map(load, num_parallel_calls=readers, deterministic=True).prefetch(2)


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
