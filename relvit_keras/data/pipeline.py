"""Records to batches, through `tf.data`, for every backend."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from relvit_keras.choices import FRAMINGS, require_known_augmentations
from relvit_keras.data.images import open_image, prepare_image
from relvit_keras.data.records import TRAIN, Record, Table, locate, multi_hot
from relvit_keras.data.views import make_views, training_image
from relvit_keras.errors import InputError, require_choice, require_positive

try:
    import tensorflow as tf
except ImportError as error:
    raise ImportError(
        "batches() reads through tf.data: pip install tensorflow. Without it, feed fit() from "
        "your own loader, with make_views() and prepare_image()"
    ) from error

if keras.backend.backend() != "tensorflow":
    # TensorFlow only reads files here, and would otherwise claim all of the GPU's memory.
    with suppress(RuntimeError):  # Too late: the user's own code has started it.
        tf.config.set_visible_devices([], "GPU")


def batches(
    table: Table,
    split: str,
    image_size: int = 224,
    batch_size: int = 16,
    *,
    training: bool | None = None,
    views: bool = True,
    framing: str = "crop",
    skip: Collection[str] = (),
    balance: bool = False,
    seed: int = 0,
    epochs: Sequence[int] | None = None,
) -> tf.data.Dataset:
    """Stream one split as `({"image", "views", "concepts"}, labels)` for `fit`.

    Training batches are shuffled and augmented anew on each pass, and are all full, so that XLA
    compiles once: the rows left over differ from pass to pass. Other batches hold `"image"` alone,
    and every row in order.

    Args:
        table: From `load_table`. `labels` has a column for each of `table.labels`.
        split: Which rows.
        image_size: The side of the image and of the views.
        batch_size: Rows in a batch.
        training: By default, whether the split is `"train"`.
        views: False leaves out `"views"` and `"concepts"`, for training with no auxiliary loss.
        framing: `"crop"` or `"squash"`: see `prepare_image`.
        skip: Augmentations to leave out: see `make_views`.
        balance: Draw training rows with replacement, so that rare classes come as often as others.
        seed: With the epoch and the place in it, fixes every draw.
        epochs: Stream just these epochs, end to end, to repeat or resume a run exactly. Tell
            `fit` that `steps_per_epoch=len(dataset) // len(epochs)`.
    """
    require_positive(image_size=image_size, batch_size=batch_size)
    require_choice("framing", framing, FRAMINGS)
    require_known_augmentations(skip)
    rows = table.rows(split)
    training = split == TRAIN if training is None else training
    targets = multi_hot(rows, table.labels)
    concept_ids = _concept_ids(rows, table.concepts)

    shapes: dict[str, tuple[int, ...]] = {"image": (image_size, image_size, 3)}
    if training and views:
        shapes |= {"views": (2, *shapes["image"]), "concepts": concept_ids.shape[1:]}
    dtypes = [tf.int32 if key == "concepts" else tf.float32 for key in shapes]

    def read(key: NDArray[np.int64]) -> list[NDArray[Any]]:
        epoch, place, index = key.tolist()
        try:
            picture = open_image(rows[index].image)
        except InputError as error:
            raise InputError(f"{locate(table.source, rows[index].line)}: {error}") from error
        target = targets[index].astype(np.float32)
        if not training:
            return [prepare_image(picture, image_size, framing), target]
        image = training_image(picture, image_size, (seed, epoch, place, 1), framing, skip)
        if not views:
            return [image, target]
        pair = make_views(picture, image_size, (seed, epoch, place, 2), skip=skip)
        return [image, pair, concept_ids[index], target]

    def example(key: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        # Pillow works outside the interpreter's lock, so these calls do run side by side.
        *inputs, target = tf.numpy_function(read, [key], [*dtypes, tf.float32])
        return (
            dict(zip(shapes, map(tf.ensure_shape, inputs, shapes.values()), strict=True)),
            tf.ensure_shape(target, targets.shape[1:]),
        )

    if training:
        batch_size = min(batch_size, len(rows))
        keys = _shuffled_keys(rows, len(rows) // batch_size * batch_size, balance, seed, epochs)
    else:
        keys = tf.data.Dataset.range(len(rows)).map(lambda index: tf.fill([3], index))
    examples = keys.map(example, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
    return examples.batch(batch_size, drop_remainder=training).prefetch(2)


def _shuffled_keys(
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


def _concept_ids(rows: Sequence[Record], concepts: Sequence[str]) -> NDArray[np.int32]:
    id_of = {concept: index for index, concept in enumerate(concepts)}
    ids = np.full((len(rows), max(1, *(len(row.concepts) for row in rows))), -1, np.int32)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row.concepts)] = [id_of[concept] for concept in row.concepts]
    return ids
