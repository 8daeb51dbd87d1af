"""A saved task model's logits, a batch at a time."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.data.images import ImageLike, prepare_images
from relvit_keras.progress import progress
from relvit_keras.training.settings import Settings

_IMAGES, _QUESTIONS = 32, 64  # In a batch.


def photo_logits(
    model: Any, settings: Settings, images: Sequence[ImageLike], title: str
) -> NDArray[Any]:
    logits = np.empty((len(images), len(model.labels)))
    for part, pixels in _pixels(settings, images, title):
        logits[part] = model.predict_on_batch(pixels)
    return logits


def question_logits(
    model: Any,
    settings: Settings,
    images: Sequence[ImageLike],
    text: dict[str, NDArray[np.int32]],
    title: str,
) -> Iterator[tuple[int, NDArray[Any]]]:
    """(row, its logits), in any order. The backbone runs once for each distinct image."""
    keys = [image if isinstance(image, str) else id(image) for image in images]
    distinct = dict(zip(keys, images, strict=True))
    place = {key: index for index, key in enumerate(distinct)}
    sources = np.array([place[key] for key in keys], int)
    by_batch = groupby(np.argsort(sources, kind="stable"), lambda row: sources[row] // _IMAGES)
    size = min(_QUESTIONS, len(images))

    for (part, pixels), (_, group) in zip(
        _pixels(settings, list(distinct.values()), title), by_batch, strict=True
    ):
        features = np.asarray(model.backbone.predict_on_batch(pixels), np.float32)
        waiting = list(group)
        for start in range(0, len(waiting), size):
            rows = waiting[start : start + size]
            padded = np.resize(rows, size)  # One shape, so one compilation.
            batch = {key: values[padded] for key, values in text.items()}
            batch["features"] = features[sources[padded] - part.start]
            yield from zip(rows, model.predict_on_batch(batch), strict=False)


def _pixels(
    settings: Settings, images: Sequence[ImageLike], title: str
) -> Iterator[tuple[slice, NDArray[np.float32]]]:
    assert settings.framing
    for start in progress(range(0, len(images), _IMAGES), title):
        part = slice(start, start + _IMAGES)
        yield part, prepare_images(images[part], settings.image_size, settings.framing)
