"""What a model looks at: pixels, stored features, stored views or regions. It loads no backend."""

import logging
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from relvit_keras._typing import Shape
from relvit_keras.backbones.families import separable_blocks
from relvit_keras.backbones.siglip import has_text_tower
from relvit_keras.choices import reads_text
from relvit_keras.data.array_cache import CannotStore, fits_easily
from relvit_keras.data.cache import FeatureStore, Store, find_features, store_features
from relvit_keras.data.images import ImageLike, digests, open_image, prepare_images
from relvit_keras.data.regions import RegionStore, coco_id, store_regions
from relvit_keras.data.stored_views import DTYPE, WHOLE, Augmentation, Draw, store_views
from relvit_keras.data.tables.records import TRAIN, VAL, Record, Table
from relvit_keras.data.tables.screening import require_images
from relvit_keras.errors import InputError
from relvit_keras.files import read_npy
from relvit_keras.progress import progress
from relvit_keras.tasks.models import ANSWERING, models_for

if TYPE_CHECKING:
    from relvit_keras.settings import Settings


_log = logging.getLogger(__name__)
IMAGES_IN_A_BATCH = 32
_TAKE_FEATURES = models_for(ANSWERING, own=False)
_LEAST_VIEWS, _EPOCHS_A_VIEW = 4, 5
_Arrays = dict[str, NDArray[np.float32]]


class Source(ABC):
    """Turns images into a model's inputs, for training, for prediction and for a server."""

    has_pixels: ClassVar[bool]

    @property
    def views(self) -> int:
        """How many copies of each image its stores would hold."""
        return 0

    @abstractmethod
    def identities(self, images: Iterable[str]) -> dict[str, str]:
        """What tells each image from any other, wherever it lies."""

    def found(self, table: Table) -> dict[str, str]:
        """The `identities` of those of a table's images that are there."""
        images = (row.image for row in table.records)
        return self.identities(filter(os.path.isfile, images) if self.has_pixels else images)

    @abstractmethod
    def require(self, table: Table, rows: Sequence[Record]) -> None:
        """Raise unless each of these rows' images can be read."""

    def require_readable(self, model: Any, image: ImageLike) -> None:
        if self.has_pixels:
            open_image(image)
        else:
            self.inputs(model, [image])

    @abstractmethod
    def pixels(self, images: Sequence[ImageLike]) -> NDArray[np.float32]: ...

    @abstractmethod
    def inputs(self, model: Any, images: Sequence[ImageLike]) -> _Arrays:
        """What a task model takes of these images, with all that can be computed once for each."""

    def stores(self, model: Any, table: Table, jitter: bool) -> dict[str, Store]:
        """What `batches` takes as `features`, for each split that training reads from a store."""
        return {}

    def footprint(self, table: Table, token_shape: tuple[int, int]) -> dict[str, Any]:
        """The size of those stores, as entries of the report of `relvit check`."""
        return {}

    @abstractmethod
    def export_options(self, model: Any) -> dict[str, Any]:
        """What `export` must be told of a request's images."""

    @abstractmethod
    def for_client(self, model: Any, images: Sequence[ImageLike]) -> dict[str, Any]:
        """These images, as arguments of `Client.predict`."""

    def for_rows(self, model: Any, table: Table) -> "Source":
        """The same, for a run's own `table`, with whatever training stored of its images."""
        return self

    def for_split(self, folder: Path, split: str) -> "Source":
        """The same, for a benchmark's split that has files of its own in `folder`."""
        return self


@dataclass(frozen=True)
class Pixels(Source):
    settings: "Settings"
    has_pixels: ClassVar[bool] = True
    _embedders: dict[Any, Any] = field(default_factory=dict, compare=False, kw_only=True)

    @property
    def image_size(self) -> int:
        return self.settings.image_side

    @property
    def framing(self) -> str:
        return str(self.settings.framing)

    @property
    def is_augmented(self) -> bool:
        """Whether training crops or mirrors the task's own image. A script may jitter it too."""
        return self.framing == "crop" or self.settings.mirror

    def identities(self, images: Iterable[str]) -> dict[str, str]:
        return digests(images)

    def require(self, table: Table, rows: Sequence[Record]) -> None:
        require_images(table, rows)

    def pixels(self, images: Sequence[ImageLike]) -> NDArray[np.float32]:
        return prepare_images(images, self.image_size, self.framing)

    def inputs(self, model: Any, images: Sequence[ImageLike]) -> _Arrays:
        pixels = self.pixels(images)
        if self.settings.model not in _TAKE_FEATURES:
            return {"image": pixels}

        from relvit_keras.models.wrapping import predict_rows

        return {"features": np.asarray(predict_rows(self._eyes(model), pixels), np.float32)}

    def _eyes(self, model: Any) -> Any:
        """What makes the model's `"features"`. It is kept, so that it compiles once."""
        from relvit_keras.models.pooling import Embedder

        if model.pooling and model not in self._embedders:
            self._embedders[model] = Embedder(model)
        return self._embedders.get(model, model.backbone)

    def export_options(self, model: Any) -> dict[str, Any]:
        return {"image_size": self.image_size, "framing": self.framing}

    def for_client(self, model: Any, images: Sequence[ImageLike]) -> dict[str, Any]:
        return {"images": images}


class StoredFeatures(Pixels):
    """Pixels that a frozen backbone sees only once for the whole of training."""

    def stores(self, model: Any, table: Table, jitter: bool) -> dict[str, Store]:
        from relvit_keras.models.wrapping import unwrapped

        backbone = unwrapped(model).backbone
        try:
            store = store_features(backbone, table, self.image_size, framing=self.framing)
        except CannotStore as error:
            _log.warning(f"This run stores no features, and so is slower: {error}")
            return {}
        return dict.fromkeys((TRAIN, VAL), store)

    def footprint(self, table: Table, token_shape: tuple[int, int]) -> dict[str, Any]:
        images = len({row.image for row in table.records if row.split in (TRAIN, table.val_split)})
        return {"stored_features": {"images": images, "bytes": images * math.prod(token_shape) * 4}}


@dataclass(frozen=True)
class StoredEmbeddings(Pixels):
    """The same for a model that pools: only its pooled features are stored, for every split."""

    store: FeatureStore | None = None

    def inputs(self, model: Any, images: Sequence[ImageLike]) -> _Arrays:
        if self.store is None:
            return super().inputs(model, images)
        return {"features": np.stack([self.store[str(image)] for image in images])}

    def stores(self, model: Any, table: Table, jitter: bool) -> dict[str, Store]:
        from relvit_keras.models.pooling import Embedder
        from relvit_keras.models.wrapping import unwrapped

        embedder = Embedder(unwrapped(model), policy=self.settings.features_dtype)
        store = store_features(embedder, table, self.image_size, table.splits, framing=self.framing)
        return dict.fromkeys((TRAIN, VAL), store)

    def footprint(self, table: Table, token_shape: tuple[int, int]) -> dict[str, Any]:
        images = len({row.image for row in table.records})
        usual = "class" if reads_text(self.settings.head) else "class+mean"
        channels = len((self.settings.pooling or usual).split("+")) * token_shape[1]
        return {"stored_features": {"images": images, "bytes": images * channels * 4}}

    def for_rows(self, model: Any, table: Table) -> "StoredEmbeddings":
        from relvit_keras.models.pooling import Embedder

        embedder = Embedder(model, policy=self.settings.features_dtype)
        found = find_features(embedder, table, self.image_size, table.splits, self.framing)
        return replace(self, store=found)


class FrozenClassifier(StoredEmbeddings):
    """The same, wherever the model would make just those embeddings of the pixels in each epoch."""

    def stores(self, model: Any, table: Table, jitter: bool) -> dict[str, Store]:
        from relvit_keras.models.wrapping import embeds_alike

        return super().stores(model, table, jitter) if embeds_alike(model) and not jitter else {}

    def for_rows(self, model: Any, table: Table) -> StoredEmbeddings:
        from relvit_keras.models.wrapping import embeds_alike

        return super().for_rows(model, table) if embeds_alike(model) else self


class StoredViews(Pixels):
    """Pixels whose augmented copies go only once through a backbone's frozen first blocks."""

    @property
    def views(self) -> int:
        """Unasked, none in a run so short that storing would take half as long as the blocks do."""
        if self.settings.stored_views is not None:
            return self.settings.stored_views
        epochs = self.settings.epochs or 0
        count = max(_LEAST_VIEWS, epochs // _EPOCHS_A_VIEW)
        return count if epochs >= 2 * count else 0

    def stores(self, model: Any, table: Table, jitter: bool) -> dict[str, Store]:
        from relvit_keras.models.backbone import FrozenBlocks
        from relvit_keras.models.wrapping import backbone_that_takes_tokens

        if not (self.views and (backbone := backbone_that_takes_tokens(model))):
            return {}
        frozen, skip = FrozenBlocks(backbone), self.settings.skipped_augmentations
        changes = Augmentation(self.image_size, self.framing, skip, jitter, self.settings.mirror)
        is_optional = not self.settings.stored_views
        try:
            return dict(
                store_views(frozen, table, changes, self._draws(table, jitter), is_optional)
            )
        except CannotStore as error:
            if not is_optional:
                raise
            _log.warning(f"This run stores no views, and so is slower: {error}")
            return {}

    def footprint(self, table: Table, token_shape: tuple[int, int]) -> dict[str, Any]:
        blocks = self.settings.trainable_blocks or 0
        if not (self.views and 0 < blocks < separable_blocks(self.settings.backbone)):
            return {}
        copies = sum(
            len(draws) * len({row.image for row in table.rows(split)})
            for split, draws in self._draws(table, jitter=False).items()
        )
        size = copies * math.prod(token_shape) * DTYPE.itemsize
        return {"stored_views": {"views": self.views, "bytes": size, "fits": fits_easily(size)}}

    def _draws(self, table: Table, jitter: bool) -> dict[str, list[Draw]]:
        varies = (self.is_augmented or jitter) and not table.has_questions
        images = [Draw("image", n) for n in range(self.views if varies else 1)]
        views = [Draw("view", n) for n in range(self.views if self.settings.uses_views else 0)]
        return {TRAIN: images + views} | ({VAL: [WHOLE]} if table.val_split else {})


class Regions(Source):
    has_pixels = False

    def __init__(self, file: str) -> None:
        self._file = file

    def identities(self, images: Iterable[str]) -> dict[str, str]:
        return {image: coco_id(image) or image for image in set(images)}

    def require(self, table: Table, rows: Sequence[Record]) -> None:
        if stored := [row.image for row in rows if not row.image.endswith(".npy")]:
            self._store.require(stored)

    def pixels(self, images: Sequence[ImageLike]) -> NDArray[np.float32]:
        raise InputError("this run reads region features, and has no pixels")

    def inputs(self, model: Any, images: Sequence[ImageLike]) -> _Arrays:
        shape = _region_shape(model)
        regions = [self._regions_of(image, shape) for image in images]
        return {"features": np.stack(regions, dtype=np.float32)}

    def stores(self, model: Any, table: Table, jitter: bool) -> dict[str, Store]:
        return dict.fromkeys((TRAIN, VAL), self._store)

    def export_options(self, model: Any) -> dict[str, Any]:
        return {"example": {"features": np.ones((1, *_region_shape(model)))}}

    def for_client(self, model: Any, images: Sequence[ImageLike]) -> dict[str, Any]:
        return {"images": None, "inputs": self.inputs(model, images)}

    def for_split(self, folder: Path, split: str) -> "Regions":
        return Regions(str(store_regions(folder, split).source))

    def _regions_of(self, image: ImageLike, shape: tuple[int, ...]) -> NDArray[Any]:
        name = image if isinstance(image, str) else "an image"
        if isinstance(image, str) and coco_id(image):
            self._store.require([image])
            image = self._store[image]
        elif isinstance(image, str) and image.endswith(".npy"):
            image = read_npy(image)
        if isinstance(image, np.ndarray) and image.shape == shape and image.dtype.kind == "f":
            return image
        raise InputError(
            f"{name}: this model takes region features, not pixels. Give the id or file name of a "
            f"COCO image in {self._file}, or floats of shape {shape} as an array or a "
            ".npy file"
        )

    @cached_property
    def _store(self) -> RegionStore:
        return store_regions(self._file)


def source_of(settings: "Settings", stays_frozen: bool = True) -> Source:
    """Unless the frozen layers are sure to stay so, it stores only what it always must."""
    if settings.regions:
        return Regions(settings.regions)
    if settings.trainable_blocks != 0:
        return StoredViews(settings) if stays_frozen else Pixels(settings)
    if settings.model in _TAKE_FEATURES:
        return StoredEmbeddings(settings) if settings.pooling else StoredFeatures(settings)
    if reads_text(settings.head) or (settings.head and has_text_tower(settings.backbone)):
        return StoredEmbeddings(settings)
    pixels = Pixels(settings)
    is_fixed = settings.head and not (settings.uses_views or pixels.is_augmented)
    return FrozenClassifier(settings) if is_fixed and stays_frozen else pixels


def image_batches(count: int, title: str) -> Iterator[slice]:
    starts = progress(range(0, count, IMAGES_IN_A_BATCH), title)
    return (slice(start, start + IMAGES_IN_A_BATCH) for start in starts)


def _region_shape(model: Any) -> Shape:
    from relvit_keras.models.wrapping import built_inputs

    return tuple(built_inputs(model)["features"][1:])
