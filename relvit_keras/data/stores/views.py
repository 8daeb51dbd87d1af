"""The frozen blocks' output for a fixed set of views of each image, in half precision."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image

from relvit_keras.cache import cache_path
from relvit_keras.data.images.decoding import open_image, prepare_image
from relvit_keras.data.images.views import random_view, training_image
from relvit_keras.data.stores.checked import FEATURES, CheckedRows
from relvit_keras.data.stores.features import (
    BATCH_SIZE,
    FeatureStore,
    distinct_images,
    lacking_batches,
    plain_config,
    weights_digest,
)
from relvit_keras.data.tables.records import Table
from relvit_keras.errors import InputError
from relvit_keras.progress import progress

DTYPE = np.dtype(np.float16)
_FORMAT_VERSION = 1


class Draw(NamedTuple):
    """One way to see each image, fixed by the image's content and so the same for every seed.

    Attributes:
        kind: `"whole"` is as in evaluation, `"image"` as the task's loss sees it in training, and
            `"view"` as the auxiliary losses do.
        number: Tells the draws of one kind apart.
    """

    kind: Literal["whole", "image", "view"]
    number: int = 0


@dataclass(frozen=True)
class Augmentation:
    size: int
    framing: str
    skip: tuple[str, ...]
    jitter: bool

    def apply(self, draw: Draw, picture: Image.Image, content: str) -> NDArray[Any]:
        seed = (int(content, 16), draw.number, int(draw.kind == "view"))
        if draw.kind == "view":
            return random_view(picture, self.size, np.random.default_rng(seed), self.skip)
        if draw.kind == "image":
            return training_image(picture, self.size, seed, self.framing, self.skip, self.jitter)
        return prepare_image(picture, self.size, self.framing)


@dataclass(frozen=True)
class StoredViews:
    """What stands in for pixels in a batch: a store for each draw."""

    images: Sequence[FeatureStore]
    views: Sequence[FeatureStore]

    def image(self, path: str, turn: int) -> NDArray[Any]:
        return self.images[turn % len(self.images)][path]

    def two_views(self, path: str, seed: Sequence[int]) -> NDArray[Any]:
        pair = np.random.default_rng(seed).choice(len(self.views), 2, replace=False)
        return np.stack([self.views[number][path] for number in pair])


class ViewStore:
    """A file for each draw, so that runs which need other draws share those that they both do."""

    def __init__(
        self, frozen: Any, table: Table, splits: Sequence[str], augmentation: Augmentation
    ) -> None:
        """`frozen` is a `FrozenBlocks`."""
        self._frozen, self._augmentation = frozen, augmentation
        distinct, self._rows = distinct_images(table, splits)
        self._images = list(distinct.items())
        parts = [_FORMAT_VERSION, repr(augmentation), list(distinct), plain_config(frozen)]
        digest = weights_digest(frozen.frozen_weights(), json.dumps(parts).encode())
        self.folder = cache_path("views") / digest.hex()[:24]

    def unwritten_images(self, draws: Sequence[Draw]) -> int:
        return len(self._images) * sum(not self._path(draw).exists() for draw in draws)

    def filled(self, draws: Sequence[Draw]) -> StoredViews:
        """Computes what is lacking or damaged."""
        for draw in draws:
            self._path(draw).parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / "lock"):
            self._fill(draws)
        stores = {draw: FeatureStore(self._path(draw), self._rows) for draw in draws}
        return StoredViews(
            [store for draw, store in stores.items() if draw.kind != "view"],
            [store for draw, store in stores.items() if draw.kind == "view"],
        )

    def _path(self, draw: Draw) -> Path:
        return self.folder / f"{draw.kind}-{draw.number}" / FEATURES

    def _fill(self, draws: Sequence[Draw]) -> None:
        from relvit_keras import backend

        predict = backend.devices.local_predictor(self._frozen)
        files = {draw: CheckedRows(self._path(draw).parent, len(self._images)) for draw in draws}
        lacking = {draw: lacking_batches(rows) for draw, rows in files.items()}
        with ThreadPoolExecutor() as pool:
            for start in progress(sorted(set().union(*lacking.values())), "Storing views"):
                needed = [draw for draw in draws if start in lacking[draw]]
                images = self._images[start : start + BATCH_SIZE]
                drawn = list(pool.map(partial(self._drawn, needed), images))
                for draw, pixels in zip(needed, zip(*drawn, strict=True), strict=True):
                    # The last batch is filled up, so that there is one shape to compile for.
                    batch = np.resize(np.float32(pixels), (BATCH_SIZE, *pixels[0].shape))
                    files[draw].write(start, _halved(predict(batch))[: len(images)])

    def _drawn(self, draws: Sequence[Draw], image: tuple[str, str]) -> list[NDArray[Any]]:
        content, path = image
        picture = open_image(path)
        return [self._augmentation.apply(draw, picture, content) for draw in draws]


def _halved(tokens: Any) -> NDArray[Any]:
    if not np.abs(tokens := np.asarray(tokens)).max() <= np.finfo(DTYPE).max:
        raise InputError(
            "the frozen blocks' output doesn't fit half precision, so it needs --stored-views 0"
        )
    return tokens.astype(DTYPE)
