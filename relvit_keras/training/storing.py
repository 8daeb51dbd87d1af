"""Whether a run stores its frozen blocks' output, and for which views. This loads no backend."""

import logging
import shutil
from typing import Any

from relvit_keras._typing import Filled
from relvit_keras.cache import cache_folder
from relvit_keras.data.stores.views import DTYPE, Augmentation, Draw, StoredViews, ViewStore
from relvit_keras.data.tables.records import TRAIN, VAL, Table
from relvit_keras.errors import InputError
from relvit_keras.tasks.lookup import task_of

_log = logging.getLogger(__name__)
_LEAST_VIEWS, _EPOCHS_A_VIEW = 4, 5
_SHARE_OF_DISK = 0.5  # Of what is free.


def views_that_pay(settings: Filled) -> int:
    """None pay in a run so short that storing would take half as long as the blocks do in it."""
    count = max(_LEAST_VIEWS, settings.epochs // _EPOCHS_A_VIEW)
    return count if settings.epochs >= 2 * count else 0


def fits_the_disk(size: int) -> bool:
    return size <= _SHARE_OF_DISK * shutil.disk_usage(cache_folder("views")).free


def stored_images(table: Table, settings: Filled, count: int) -> int:
    """How many images' tokens the store holds, with `count` views."""
    return sum(
        len(draws) * len({row.image for split in splits for row in table.rows(split)})
        for splits, draws in _parts(table, settings, count)
    )


def store_bytes(images: int, token_shape: tuple[int, int]) -> int:
    return images * token_shape[0] * token_shape[1] * DTYPE.itemsize


class RunStore:
    """The stores of a run's training and validation rows. `frozen` is a `FrozenBlocks`."""

    def __init__(
        self, frozen: Any, table: Table, settings: Filled, count: int, jitter: bool
    ) -> None:
        skip = tuple(sorted(settings.skip_augmentations))
        augmentation = Augmentation(settings.image_size, settings.framing, skip, jitter)
        self._parts = [
            (ViewStore(frozen, table, splits, augmentation), draws)
            for splits, draws in _parts(table, settings, count)
        ]
        images = sum(store.unwritten_images(draws) for store, draws in self._parts)
        self.unwritten_bytes = store_bytes(images, frozen.token_shape)

    def filled(self) -> tuple[StoredViews, StoredViews]:
        """For training, and for validation."""
        folder = self._parts[0][0].folder
        if self.unwritten_bytes > (free := shutil.disk_usage(folder.parent).free):
            raise InputError(
                f"the stored views need {self.unwritten_bytes / 1e9:,.1f} GB in {folder.parent}, "
                f"where {free / 1e9:,.1f} GB are free. Make room, set RELVIT_CACHE to a folder on "
                "another disk, or begin a run with --stored-views 0"
            )
        stored = [store.filled(draws) for store, draws in self._parts]
        _log.info(f"The frozen blocks' output is in {folder}")
        return stored[0], stored[-1]


def _parts(table: Table, settings: Filled, count: int) -> list[tuple[list[str], list[Draw]]]:
    """The splits and the draws of each store. Validation reads the last."""
    held_out = [VAL] if table.val_split else []
    views = [Draw("view", number) for number in range(count)] * (settings.aux != "none")
    # Training's store has the held-out images too, since another seed holds out others.
    if not task_of(table).augments_image:
        return [([TRAIN, *held_out], [Draw("whole"), *views])]
    training = [TRAIN, *held_out], [*(Draw("image", number) for number in range(count)), *views]
    return [training, *([(held_out, [Draw("whole")])] if held_out else [])]
