"""Images and questions as a caller gives them, paired up row by row."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from relvit_keras.data.images.decoding import ImageLike
from relvit_keras.errors import InputError

Images: TypeAlias = Iterable[ImageLike] | ImageLike


class Queries(NamedTuple):
    """`names` holds each image's path, or else its place among those given.

    `heads` holds each question's tree, where a table gives it.
    """

    names: Sequence[str | int]
    images: Sequence[ImageLike]
    questions: Sequence[str] | None
    heads: Sequence[Sequence[int] | None] | None = None

    def blank_results(self) -> list[dict[str, Any]]:
        if self.questions is None:
            return [{"image": name} for name in self.names]
        pairs = zip(self.names, self.questions, strict=True)
        return [{"image": name, "question": question} for name, question in pairs]


def make_queries(images: Images, questions: Iterable[str] | str | None = None) -> Queries:
    """One question serves for every image, and one image for every question."""
    items = _as_list(images)
    names = [item if isinstance(item, str) else place for place, item in enumerate(items)]
    if questions is None:
        return Queries(names, items, None)
    texts = [questions] if isinstance(questions, str) else list(questions)
    if len(items) == 1:
        names, items = names * len(texts), items * len(texts)
    elif len(texts) == 1:
        texts *= len(items)
    if len(items) != len(texts):
        raise InputError(f"{len(items)} images, but {len(texts)} questions")
    return Queries(names, items, texts)


def _as_list(images: Any) -> list[ImageLike]:
    is_one = isinstance(images, str | os.PathLike | Image.Image) or (
        isinstance(images, np.ndarray) and images.dtype.kind in "uif" and images.ndim < 4
    )
    items = [images] if is_one else images
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
