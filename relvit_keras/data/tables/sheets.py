"""From a CSV, TSV, JSON or JSON Lines file to named cells. What they mean is decided elsewhere."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relvit_keras.data.tables.faults import Fault, row_fault
from relvit_keras.data.tables.records import locate
from relvit_keras.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_EXCEL_DELIMITER = re.compile(r'"?sep=([^\w"\n])"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)


@dataclass
class Sheet:
    """A file's rows.

    Attributes:
        header: The columns' names as typed. Cells are keyed by the same in lower case.
        rows: Each row's number and cells.
        faults: Of the rows that could not be parsed.
    """

    source: Path
    header: list[str] = field(default_factory=list)
    header_line: int | None = None
    rows: list[tuple[int, dict[str, Any]]] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [name.lower() for name in self.header]

    def column(self, name: str) -> Iterator[Any]:
        return (cells.get(name) for _, cells in self.rows)

    def add_fault(self, line: int, cause: str) -> None:
        self.faults.append(row_fault(self.source, line, cause))

    def refusal(self, cause: str) -> InputError:
        """For what is wrong with the columns."""
        return InputError(f"{locate(self.source, self.header_line)}: {cause}")


def read_text(source: Path) -> str:
    try:
        return source.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f'{locate(source, line)}: not UTF-8 text; save it as UTF-8, or "CSV UTF-8"'
        ) from error


def delimited_sheet(source: Path, is_key: Callable[[str], bool]) -> Sheet:
    """`is_key` knows the name of some column, and so shows which mark is the delimiter."""
    text = read_text(source)
    if stated := _EXCEL_DELIMITER.match(text):
        delimiter, text = stated[1], text[stated.end() :]
    else:
        delimiter = _delimiter(text, is_key)
    lines = _without_spaces_around_quotes(text, delimiter)
    reader = csv.reader(
        io.StringIO(lines), delimiter=delimiter, skipinitialspace=delimiter != " ", strict=True
    )
    sheet, next_line = Sheet(source), 1
    names: list[str] = []
    try:
        for cells in reader:
            line, next_line = next_line, reader.line_num + 1
            if not "".join(cells).strip():
                continue
            if not names:
                sheet.header, sheet.header_line = [cell.strip() for cell in cells], line
                names = sheet.names
            elif len(cells) < len(names) or "".join(cells[len(names) :]).strip():
                sheet.add_fault(
                    line,
                    f"{len(cells)} cells, but the header has {len(names)}; "
                    f"separate labels with '|', and quote a cell that holds {delimiter!r}",
                )
            else:
                sheet.rows.append((line, dict(zip(names, cells, strict=False))))
    except csv.Error as error:
        sheet.add_fault(next_line, f"{error}; look for an unmatched quotation mark")
    return sheet


def _delimiter(text: str, is_key: Callable[[str], bool]) -> str:
    """The one that sets a known column apart. Others may stand in a column's name."""
    first_line = text.lstrip(" \t\n,;").partition("\n")[0].lower().replace('"', "")

    def merit(mark: str) -> tuple[bool, bool, int]:
        names = [name.strip() for name in first_line.split(mark)]
        is_known = any(map(is_key, names))
        return "image" in names, is_known, 0 if is_known else len(names)

    return max(",;\t", key=merit)


def _without_spaces_around_quotes(text: str, delimiter: str) -> str:
    """`csv` refuses a space after a quoted cell, and after a tab takes the quotes for text."""
    blank = "[{}]".format(" \t".replace(delimiter, ""))
    quoted_cell = rf'(^|{re.escape(delimiter)}){blank}*("(?:[^"]|"")*+"){blank}*'
    return re.sub(quoted_cell, r"\1\2", text, flags=re.MULTILINE)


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
    """Its columns are all the keys that any object has."""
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
        sheet.rows.append((line, cells))
    sheet.header = list(spellings.values())
    sheet.header_line = sheet.rows[0][0] if sheet.rows else None
    return sheet


class Twice:
    """The cell of two keys that differ only in case. That is a fault if the column is read."""
