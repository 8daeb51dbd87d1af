"""A table as batches for `fit`."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from relvit_keras.choices import require_known_augmentations
from relvit_keras.data.cache import Store
from relvit_keras.data.examples import Epochs, Examples
from relvit_keras.data.tables.records import TRAIN, Table
from relvit_keras.errors import require_positive
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.tasks.tables import task_of

if TYPE_CHECKING:
    import tensorflow as tf

    from relvit_keras.models.text_encoder import TextEncoder


def batches(
    table: Table,
    split: str,
    image_size: int = 224,
    batch_size: int = 16,
    *,
    labels: Sequence[str] | None = None,
    encoder: QuestionEncoder | None = None,
    text_encoder: "TextEncoder | None" = None,
    features: Store | None = None,
    training: bool | None = None,
    views: bool = True,
    view_size: int | None = None,
    framing: str | None = None,
    jitter: bool = False,
    mirror: bool = False,
    skip: Collection[str] = (),
    balance: bool = False,
    accumulate: int = 1,
    seed: int = 0,
    epochs: Sequence[int] | None = None,
    as_floats: bool = True,
) -> "tf.data.Dataset":
    """Stream one split of a table as a `tf.data.Dataset`, which `fit` accepts on any backend.

    Each batch is `({"image", "views", "concepts", ...}, targets)`.

    Training batches are shuffled and augmented anew in each epoch. They are all full, so that XLA
    compiles once, and the leftover rows differ from epoch to epoch. The batches of other splits
    have no views or concepts, and hold every row in order.

    Args:
        table: A table from `load_table`. `targets` has a column for each of `table.labels`.
        split: The split to stream, such as `"train"` or `"test"`.
        image_size: The side of the image.
        batch_size: Rows in a batch, over all devices.
        labels: The targets' columns, in place of `table.labels`. For a model that was built for
            another table, give `model.labels`. A row's other labels are left out.
        encoder: For a table of questions, the model's `encoder`, which adds its keys.
        text_encoder: The model's, if it has one. It then runs here, once for each distinct
            question, and not in every step: `"word_vectors"` replaces `"pieces"`.
        features: From `store_features` or `store_regions`: `"features"` then replaces `"image"`,
            and there are no views.
        training: Whether to shuffle and augment. By default, true if the split is `"train"`.
        views: False leaves out `"views"` and `"concepts"`, for training with no auxiliary loss.
        view_size: The side of the views, if it is to differ from `image_size`. The backbone must
            accept both sizes.
        framing: See `prepare_image`. By default `"squash"`, which shows the whole image.
        jitter: Also jitter the colours of the task's own image in training. An image with a
            question is never jittered.
        mirror: Mirror the task's own image half of the time in training, unless it has a question.
        skip: Augmentations to leave out: see `make_views`.
        balance: Draw training rows with replacement, so that rare classes come as often as others.
        accumulate: Stream each batch in this many equal parts, for an optimizer with as many
            `gradient_accumulation_steps`.
        seed: The random seed. Every random choice follows from it, the epoch, and the position in
            the epoch.
        epochs: Stream just these epochs, end to end, to repeat or resume a run exactly. Tell
            `fit` that `steps_per_epoch=len(dataset) // len(epochs)`.
        as_floats: False leaves augmented pixels as bytes, which are quicker to copy to a GPU. A
            backbone from `from_preset` takes either.
    """
    from relvit_keras.data.pipeline import require_equal_parts, stream

    require_positive(image_size=image_size, view_size=view_size, batch_size=batch_size)
    require_positive(accumulate=accumulate)
    require_equal_parts(batch_size, accumulate)
    require_known_augmentations(skip)
    if labels is not None:
        table = replace(table, outputs=tuple(labels))
    task = task_of(table)
    training = split == TRAIN if training is None else training
    has_views = training and views and (features is None or features.has_views)
    view_size = (view_size or image_size) if has_views else None
    if isinstance(epochs, Epochs):  # A resumed run goes on as it began.
        framing, mirror = framing or epochs.framing, mirror or epochs.mirror
    framing = task.choose_framing(framing)
    rows = table.rows(split)
    if features is not None:
        features.require(dict.fromkeys(row.image for row in rows))
    examples = Examples(
        table, rows, image_size, view_size, framing, skip, seed, features, jitter, mirror
    )
    return stream(
        examples,
        task.reader(examples, encoder, text_encoder, training),
        batch_size,
        training=training,
        balance=balance,
        accumulate=accumulate,
        epochs=epochs,
        as_floats=as_floats,
    )
