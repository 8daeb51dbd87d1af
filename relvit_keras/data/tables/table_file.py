"""A single file that holds a table, as each format sees it."""

from functools import cached_property
from pathlib import Path
from typing import Any

from relvit_keras.data.tables.columns import is_usual, names_images
from relvit_keras.data.tables.delimited import delimited_sheet
from relvit_keras.data.tables.json_rows import JSON_SUFFIXES, json_sheet, json_values
from relvit_keras.data.tables.names import has_image_suffix, split_in
from relvit_keras.data.tables.sheets import Fault, Reading, Sheet


class TableFile:
    """Each way of parsing it is done once, however many formats ask."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self.reading, self.suffix = path, reading, path.suffix.lower()

    @cached_property
    def json(self) -> tuple[list[tuple[int, Any]], list[Fault]]:
        return json_values(self.path) if self.suffix in JSON_SUFFIXES else ([], [])

    @cached_property
    def whole(self) -> dict[str, Any]:
        """The object that is all of it, if one is."""
        values, faults = self.json
        is_one = len(values) == 1 and not faults and isinstance(values[0][1], dict)
        return values[0][1] if is_one else {}

    @cached_property
    def sheet(self) -> Sheet:
        if self.suffix in JSON_SUFFIXES:
            rows = list(enumerate(unwrapped(self.whole), start=1))
            return json_sheet(self.path, rows or self.json[0], self.json[1])
        hints = self.reading.hints
        by_number = (hints.image_column or "").isdigit()
        given = () if by_number else [*map(column_key, (hints.image_column, hints.label_column))]
        return delimited_sheet(self.path, lambda name: name in given or is_usual(name), hints)


def unwrapped(whole: dict[str, Any]) -> list[Any]:
    """The rows of `{"data": [...]}`, of `{"train": [...], ...}`, or of labels by file name."""
    if whole and all(map(has_image_suffix, whole)):
        return [
            {"image": name} | (cell if isinstance(cell, dict) else {"labels": cell})
            for name, cell in whole.items()
        ]
    if any(names_images(key.strip().lower()) and isinstance(whole[key], str) for key in whole):
        return []
    lists = {key: x for key, x in whole.items() if isinstance(x, list) and x}
    lists = {key: x for key, x in lists.items() if all(isinstance(row, dict) for row in x)}
    if splits := list(filter(split_in, lists)):
        return [{"split": split} | row for split in splits for row in lists[split]]
    return next(iter(lists.values())) if len(lists) == 1 else []


def column_key(name: str | None) -> str | None:
    return name and name.strip().lower()
