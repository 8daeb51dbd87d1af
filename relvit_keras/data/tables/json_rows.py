"""From a JSON or JSON Lines file to named cells."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from relvit_keras.data.tables.sheets import Fault, Sheet, Twice, read_text, row_fault
from relvit_keras.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SPLIT_KEY = re.compile(r"(^|[\W_])(split|(sub)?set|partition|fold|ml_use)$", re.IGNORECASE)


def _without_outlines(found: dict[str, Any]) -> dict[str, Any]:
    """They are most of a COCO file, and would fill the memory."""
    if "category_id" in found and "image_id" in found:
        found.pop("segmentation", None)
    return found


# Labels are text: 1.0 must not become 1. NaN is how data frames write an empty cell.
parse_json = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, object_hook=_without_outlines
).decode


def json_values(source: Path) -> tuple[list[tuple[int, Any]], list[Fault]]:
    """The numbered items of an array, the values of JSON Lines, or a file's one value."""
    text = read_text(source)
    start = len(text) - len(text.lstrip())
    try:
        whole = parse_json(text)
    except (json.JSONDecodeError, RecursionError) as error:
        values, faults = _json_lines(source, text)
        # One value over many lines has one fault, and not one on each line.
        is_array = text.startswith("[", start) and not text[start:].partition("\n")[0].endswith("]")
        if faults and (is_array or re.search(r"^[ \t]*[\[{][ \t]*$", text, re.MULTILINE)):
            where = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            cause = getattr(error, "msg", error)
            raise InputError(f"{source}: not JSON ({cause}{where})") from error
        return values, faults
    if isinstance(whole, list):
        return list(enumerate(whole, start=1)), []
    return [(text.count("\n", 0, start) + 1, whole)], []


def _json_lines(source: Path, text: str) -> tuple[list[tuple[int, Any]], list[Fault]]:
    values, faults = [], []
    for line, row_text in enumerate(text.split("\n"), start=1):
        try:
            if row_text.strip():
                values.append((line, parse_json(row_text)))
        except (json.JSONDecodeError, RecursionError) as error:
            cause = (
                f"not JSON ({getattr(error, 'msg', error)}); JSON Lines has one object on each line"
            )
            faults.append(row_fault(source, line, cause))
    return values, faults


def json_sheet(
    source: Path, values: Iterable[tuple[int, Any]], faults: Iterable[Fault] = ()
) -> Sheet:
    """Its columns are all the keys that any object has, and those such as `meta.split`."""
    sheet = Sheet(source, faults=list(faults))
    spellings: dict[str, str] = {}
    for line, row in values:
        if not isinstance(row, dict):
            sheet.add_fault(line, "not a JSON object; each row must be one")
            continue
        cells: dict[str, Any] = {}
        for key, cell in row.items():
            name = key.strip().lower()
            spellings.setdefault(name, key.strip())
            cells[name] = Twice() if name in cells else cell
        for name, inner in list(cells.items()):
            if isinstance(inner, dict) and not name.startswith("answer"):
                keys = inner if name in ("meta", "metadata") else filter(_SPLIT_KEY.search, inner)
                cells |= {f"{name}.{key.strip().lower()}": inner[key] for key in keys}
        spellings |= {name: name for name in cells if name not in spellings}
        sheet.rows.append((line, cells))
    sheet.header = list(spellings.values())
    sheet.header_line = sheet.rows[0][0] if sheet.rows else None
    return sheet
