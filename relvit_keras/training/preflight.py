"""What can be found out before training, for `relvit check`. This loads no backend."""

import os
from typing import Any

import numpy as np

from relvit_keras._typing import Filled
from relvit_keras.backbones.families import separable_blocks, token_shape
from relvit_keras.data.tables.checks import count_labels, require_class_count, require_trainable
from relvit_keras.data.tables.reading import load_table
from relvit_keras.data.tables.records import TRAIN, Table
from relvit_keras.errors import InputError
from relvit_keras.limits import require_dictionary_fits
from relvit_keras.settings import Settings, with_defaults
from relvit_keras.tasks.lookup import task_of
from relvit_keras.tasks.sources import StoredEmbeddings, StoredFeatures, source_of
from relvit_keras.tasks.tables import table_warnings
from relvit_keras.training.storing import fits_the_disk, store_bytes, stored_images, views_that_pay


def require_room(table: Table, settings: Settings, shape: tuple[int, int] | None) -> None:
    """Raise if the dictionary, for tokens of this shape, would not fit in memory."""
    if shape and settings.uses_concepts:
        require_dictionary_fits(_dictionary_bytes(len(table.concepts), shape, settings), copies=2)


def _dictionary_bytes(concepts: int, shape: tuple[int, int], settings: Settings) -> int:
    item_bytes = np.dtype(settings.dictionary_dtype).itemsize
    return (concepts * settings.queue_size + 1) * shape[0] * shape[1] * item_bytes


def check_table(path: str | os.PathLike[str], settings: Settings, **reading: Any) -> dict[str, Any]:
    """The table's counts, the sizes of what training keeps, and `problems` that would stop it."""
    report: dict[str, Any] = {
        "rows": 0,
        "splits": {},
        "labels": [],
        "counts": {},
        "dictionary": None,
        "stored_features": None,
        "stored_views": None,
        "warnings": [],
        "problems": [],
    }
    try:
        table = load_table(path, seed=settings.seed, **reading)
        require_class_count(table)
        try:
            table = require_trainable(table)
        except InputError as error:
            report["problems"] += error.problems
        report |= {
            "rows": len(table),
            "splits": {split: len(table.rows(split)) for split in table.splits},
            "labels": table.labels,
            "counts": count_labels(table),
            "warnings": table_warnings(table),
        }
        if not report["problems"]:
            settings = with_defaults(settings, table)
            report["warnings"] += task_of(table).cut_warnings(table, settings)
            task_of(table).require_ready(table, settings)
        shape = token_shape(settings.backbone, settings.image_size)
    except InputError as error:
        report["problems"] += error.problems
        return report

    if shape is None:
        report["warnings"].append(
            f"{settings.backbone}: not checked, and the dictionary's size is unknown. Only "
            "training can tell whether this names a backbone"
        )
    else:
        tokens, channels = shape
        concepts, at_most = task_of(table).count_concepts(table, settings)
        report["dictionary"] = {
            "concepts": concepts,
            "queue_size": settings.queue_size,
            "tokens": tokens,
            "channels": channels,
            "bytes": _dictionary_bytes(concepts, shape, settings),
            "at_most": at_most,
        }
        try:
            require_room(table, settings, shape)
        except InputError as error:
            report["problems"] += error.problems
        if isinstance(source := source_of(settings), StoredFeatures):
            used = TRAIN, table.val_split
            images = len({row.image for row in table.records if row.split in used})
            report["stored_features"] = {"images": images, "bytes": images * tokens * channels * 4}
        elif isinstance(source, StoredEmbeddings):
            images = len({row.image for row in table.records})
            pooling = settings.pooling or ("class" if settings.head == "text" else "class+mean")
            vectors = len(pooling.split("+"))
            report["stored_features"] = {"images": images, "bytes": images * vectors * channels * 4}
        elif not report["problems"]:
            report["stored_views"] = _stored_views(table, settings, shape)
    return report


def _stored_views(table: Table, settings: Filled, shape: tuple[int, int]) -> dict[str, Any] | None:
    count = views_that_pay(settings) if settings.stored_views is None else settings.stored_views
    if not (count and 0 < (settings.trainable_blocks or 0) < separable_blocks(settings.backbone)):
        return None
    size = store_bytes(stored_images(table, settings, count), shape)
    return {"views": count, "bytes": size, "fits": fits_the_disk(size)}
