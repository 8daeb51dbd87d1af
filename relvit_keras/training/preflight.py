"""`relvit check`: what training on a table would meet. This loads no backend."""

import os
from typing import Any

from relvit_keras.backbones.sources import token_shape
from relvit_keras.choices import QUEUE_SIZE
from relvit_keras.data.checks import count_labels, table_warnings, training_problems
from relvit_keras.data.table import load_table
from relvit_keras.errors import InputError
from relvit_keras.training.settings import Settings


def check_table(path: str | os.PathLike[str], settings: Settings) -> dict[str, Any]:
    """The table's counts, the dictionary's size, and `problems` that would stop training."""
    report: dict[str, Any] = {
        "rows": 0,
        "splits": {},
        "labels": [],
        "counts": {},
        "dictionary": None,
        "warnings": [],
        "problems": [],
    }
    try:
        table = load_table(path, seed=settings.seed)
        report |= {
            "rows": len(table),
            "splits": {split: len(table.rows(split)) for split in table.splits},
            "labels": table.labels,
            "counts": count_labels(table),
            "warnings": table_warnings(table),
            "problems": training_problems(table),
        }
        if not report["problems"]:
            settings.for_table(table)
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
        report["dictionary"] = {
            "concepts": len(table.concepts),
            "queue_size": QUEUE_SIZE,
            "tokens": tokens,
            "channels": channels,
            "bytes": (len(table.concepts) * QUEUE_SIZE + 1) * tokens * channels * 4,
        }
    return report
