"""What can be found out before training, for `relvit check`. This loads no backend."""

import os
from typing import Any

import numpy as np

from relvit_keras.backbones.families import token_shape
from relvit_keras.data.tables.checks import count_labels, require_class_count
from relvit_keras.data.tables.reading import load_table
from relvit_keras.data.tables.records import Table
from relvit_keras.data.tables.screening import require_trainable
from relvit_keras.errors import InputError
from relvit_keras.limits import require_dictionary_fits
from relvit_keras.settings import Settings, with_defaults
from relvit_keras.tasks.sources import source_of
from relvit_keras.tasks.tables import table_warnings, task_of
from relvit_keras.training.default_backbone import with_backbone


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
            report |= _of_the_run(table, with_backbone(settings, table), report["warnings"])
    except InputError as error:
        report["problems"] += error.problems
    if report["rows"]:
        try:
            report["dictionary"] = _dictionary(table, settings, report["warnings"])
        except InputError as error:
            report["problems"] += [x for x in error.problems if x not in report["problems"]]
    return report


def _of_the_run(table: Table, settings: Settings, warnings: list[str]) -> dict[str, Any]:
    """The sizes of what it stores. Raises if it could not begin."""
    settings, task = with_defaults(settings, table), task_of(table)
    warnings += task.cut_warnings(table, settings)
    task.require_ready(table, settings)
    require_room(table, settings, shape := token_shape(settings.backbone, settings.image_side))
    return source_of(settings).footprint(table, shape) if shape else {}


def _dictionary(table: Table, settings: Settings, warnings: list[str]) -> dict[str, Any] | None:
    """As `--aux relvit` would have it, which with no backbone named means DINOv2."""
    if not (shape := token_shape(settings.backbone, settings.image_side)):
        warnings.append(
            f"{settings.backbone}: not checked, and the dictionary's size is unknown. Only "
            "training can tell whether this names a backbone"
        )
        return None
    concepts, at_most = task_of(table).count_concepts(table, settings)
    return {
        "concepts": concepts,
        "queue_size": settings.queue_size,
        "tokens": shape[0],
        "channels": shape[1],
        "bytes": _dictionary_bytes(concepts, shape, settings),
        "at_most": at_most,
    }
