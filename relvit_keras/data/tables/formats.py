"""Telling which kind of file a table is, by its suffix and its shape."""

from pathlib import Path
from typing import Any

from relvit_keras.data.tables import label_studio
from relvit_keras.data.tables.coco import coco_sheet, is_coco
from relvit_keras.data.tables.files import has_image_suffix
from relvit_keras.data.tables.header import names_images
from relvit_keras.data.tables.hints import Hints
from relvit_keras.data.tables.sheets import (
    JSON_SUFFIXES,
    Sheet,
    delimited_sheet,
    json_sheet,
    json_values,
)
from relvit_keras.errors import InputError

_NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet", ".zip")


def read_sheet(source: Path, hints: Hints, need_labels: bool) -> tuple[Sheet, bool]:
    """The rows, and whether a labelling tool wrote them. Its labels then need no flag."""
    if source.suffix.lower() in _NOT_TEXT:
        advice = "unpack it" if source.suffix.lower() == ".zip" else "save it as CSV"
        raise InputError(f"{source}: a {source.suffix} file is not read; {advice} first")
    if source.suffix.lower() in JSON_SUFFIXES:
        values, faults = json_values(source)
        if len(values) == 1 and not faults:
            if is_coco(values[0][1]):
                return coco_sheet(source, values[0][1], need_labels), True
            values = _unwrapped(values)
        if any(label_studio.is_task(value) for _, value in values[:100]):
            return label_studio.tasks_sheet(source, values, faults, hints, need_labels), True
        sheet = json_sheet(source, values, faults)
    else:
        given = (hints.image_column or "").strip().lower()
        sheet = delimited_sheet(source, lambda name: name == given if given else names_images(name))
    if label_studio.is_flat_export(sheet):
        return label_studio.flat_sheet(sheet, hints, need_labels), True
    return sheet, False


def _unwrapped(values: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
    """The rows of `{"data": [...]}`, or of an object from file names to labels."""
    ((_, whole),) = values
    if not isinstance(whole, dict) or label_studio.is_task(whole):
        return values
    if whole and all(map(has_image_suffix, whole)):
        rows = [
            {"image": name} | (cell if isinstance(cell, dict) else {"labels": cell})
            for name, cell in whole.items()
        ]
        return list(enumerate(rows, start=1))
    if any(names_images(key.strip().lower()) and isinstance(whole[key], str) for key in whole):
        return values
    lists = [x for x in whole.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
    return list(enumerate(lists[0], start=1)) if len(lists) == 1 else values
