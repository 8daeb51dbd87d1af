"""Stores: a frozen model's output for each image, computed once and kept in the array cache."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from relvit_keras.choices import DTYPES, FRAMING
from relvit_keras.data.array_cache import ArrayCache
from relvit_keras.data.image_set import ImageSet
from relvit_keras.data.images import digests, in_threads, prepare_image
from relvit_keras.data.tables.records import TRAIN, Table
from relvit_keras.errors import InputError, some_of
from relvit_keras.progress import progress

if TYPE_CHECKING:
    import keras

_FORMAT_VERSION = 2  # Raise it with any change to the pixels that a file gives.
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 16, 64
_ONLY_NAMES = (
    "name", "source", "shared_object_id", "inbound_nodes", "input_layers", "output_layers",
)  # fmt: skip


class Store(ABC):
    """What stands in for the images in a batch.

    Attributes:
        has_views: Whether it stands in for the views too. If not, a batch has none.
    """

    has_views = False

    @abstractmethod
    def __getitem__(self, image: str) -> NDArray[Any]: ...

    @abstractmethod
    def require(self, images: Iterable[str]) -> None:
        """Raise unless it has each of these."""

    def inputs(self, image: str, turn: int) -> dict[str, NDArray[Any]]:
        """A model's inputs for one image. A store with several copies gives them in `turn`."""
        return {"features": self[image]}

    def two_views(self, image: str, seed: Sequence[int]) -> NDArray[Any]:
        raise NotImplementedError


class Look(NamedTuple):
    """One way to see an image.

    Attributes:
        name: Tells it from every other way.
        pixels: From the picture and its file's digest.
    """

    name: str
    pixels: Callable[[Image.Image, str], NDArray[Any]]


def whole(size: int, framing: str) -> Look:
    """As evaluation sees it."""
    return Look(f"{size} {framing}", lambda picture, _: prepare_image(picture, size, framing))


@dataclass(frozen=True, eq=False, repr=False)
class FeatureStore(Store):
    """From `store_features`. `store[image]` is that path's features."""

    cache: ArrayCache
    contents: dict[str, str]  # Each path's digest.
    look: Look

    def __getitem__(self, image: str) -> NDArray[Any]:
        return self.cache[self.key(image)]

    def require(self, images: Iterable[str]) -> None:
        if missing := [image for image in images if image not in self.contents]:
            raise InputError(f"no stored features for {some_of(missing, 1)}: store their split too")

    def key(self, image: str) -> bytes:
        return hashlib.sha256(f"{self.contents[image]} {self.look.name}".encode()).digest()


def store_features(
    backbone: "keras.Model",
    table: Table,
    image_size: int,
    splits: Sequence[str] | None = None,
    *,
    framing: str = FRAMING,
) -> FeatureStore:
    """Run a frozen backbone once on each image of these splits, for `batches(features=...)`.

    The splits are by default `train` and any `val`. Each image's features lie in the cache, under
    digests of the backbone and of that image. So a later run computes only those of new images, a
    stopped one goes on where it was, and any that have been damaged are computed again.
    """
    if not backbone.built:  # It has no weights yet to be known by.
        backbone(np.zeros((1, image_size, image_size, 3), np.float32))
    if backbone.trainable_weights:
        raise InputError("only a frozen backbone's features can be stored: use trainable_blocks=0")
    return store_outputs(backbone, table, image_size, splits, framing)


def store_outputs(
    backbone: "keras.Model",
    table: Table,
    image_size: int,
    splits: Sequence[str] | None,
    framing: str,
) -> FeatureStore:
    """`store_features`, of a model as it is now, whether or not it will go on to train."""
    splits = (
        splits or [split for split in table.splits if split in (TRAIN, table.val_split)] or [TRAIN]
    )
    store = _unfilled(backbone, table, image_size, splits, framing)
    fill(table, [store], in_full_batches(backbone), "Storing features")
    return store


def find_features(
    backbone: "keras.Model", table: Table, image_size: int, splits: Sequence[str], framing: str
) -> FeatureStore | None:
    """What `store_features` would return, if that would take no work."""
    with suppress(OSError):  # Such as an image that is gone, though nothing now needs it.
        store = _unfilled(backbone, table, image_size, splits, framing)
        if not store.cache.lacking(dict.fromkeys(map(store.key, store.contents))):
            return store
    return None


def _unfilled(
    backbone: "keras.Model", table: Table, image_size: int, splits: Sequence[str], framing: str
) -> FeatureStore:
    contents = digests(row.image for split in splits for row in table.rows(split))
    return FeatureStore(cache_of(backbone, backbone.weights), contents, whole(image_size, framing))


def cache_of(model: "keras.Model", weights: Iterable["keras.Variable"]) -> ArrayCache:
    """For the output that these of its weights give. Each backend rounds it in its own way."""
    import keras

    parts = [_FORMAT_VERSION, keras.backend.backend(), type(model).__name__, _plain_config(model)]
    return ArrayCache(weights_digest(weights, json.dumps(parts).encode()).hex()[:24])


def fill(
    table: Table,
    stores: Sequence[FeatureStore],
    predict: Callable[[Sequence[NDArray[Any]]], NDArray[Any]],
    title: str,
    is_optional: bool = False,
) -> None:
    """Compute what these stores of one cache lack. Raises `CannotStore` if there is no room."""
    cache = stores[0].cache
    wanted = {store.key(path): (path, store) for store in stores for path in store.contents}
    if not (lacking := cache.lacking(wanted)):
        return
    images = ImageSet(table, {path: store.contents[path] for path, store in wanted.values()})

    def seen(of_one_image: Sequence[tuple[str, FeatureStore]]) -> list[NDArray[Any]]:
        with images.open(path := of_one_image[0][0]) as picture:
            return [store.look.pixels(picture, store.contents[path]) for _, store in of_one_image]

    def read(keys: Sequence[bytes]) -> list[NDArray[Any]]:
        by_image = [list(own) for _, own in groupby((wanted[k] for k in keys), itemgetter(0))]
        return [one for own in in_threads(seen, by_image) for one in own]

    def write(keys: Sequence[bytes], outputs: NDArray[Any]) -> None:
        for key, output in zip(keys, outputs, strict=True):
            cache.put(key, output)

    with cache.writing(), ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        lacking = cache.lacking(dict.fromkeys(lacking))  # Another job may have stored some since.
        lacking.sort(key=lambda key: wanted[key][0])
        size = batch_size()
        batches = [lacking[start : start + size] for start in range(0, len(lacking), size)]
        # While the model computes one batch, the next is decoded and the last is written.
        coming, written = reader.submit(read, batches[0] if batches else []), None
        for number, keys in enumerate(progress(batches, title), 1):
            pixels = coming.result()
            if number < len(batches):
                coming = reader.submit(read, batches[number])
            outputs = predict(pixels)
            if written:
                written.result()
            else:
                cache.require_room(len(lacking) * outputs[0].nbytes, is_optional)
            written = writer.submit(write, keys, outputs)
        if written:
            written.result()


def _plain_config(model: "keras.Model") -> Any:
    """What shapes the output besides the weights, without the layers' generated names."""

    def plain(config: dict[str, Any]) -> dict[str, Any]:
        is_policy = config.get("name") in DTYPES
        return {key: x for key, x in config.items() if is_policy or key not in _ONLY_NAMES}

    return json.loads(json.dumps(model.get_config(), default=str), object_hook=plain)


def weights_digest(weights: Iterable["keras.Variable"], prefix: bytes = b"") -> bytes:
    digest = hashlib.sha256(prefix)
    for weight in weights:
        digest.update(weight.numpy().tobytes())
    return digest.digest()


def batch_size() -> int:
    from relvit_keras import backend

    return _GPU_BATCH_SIZE if backend.devices.gpu_generation() else _CPU_BATCH_SIZE


def in_full_batches(model: "keras.Model") -> Callable[[Sequence[NDArray[Any]]], NDArray[Any]]:
    """Predicts for up to `batch_size` rows. With one shape, no row's output depends on the rest."""
    from relvit_keras import backend

    predict, size = backend.devices.local_predictor(model), batch_size()

    def outputs(rows: Sequence[NDArray[Any]]) -> NDArray[Any]:
        batch = np.resize(np.asarray(rows, np.float32), (size, *rows[0].shape))
        return np.asarray(predict(batch), np.float32)[: len(rows)]

    return outputs
