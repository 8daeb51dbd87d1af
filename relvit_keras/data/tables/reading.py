"""The user's table: CSV, TSV, JSON Lines, or a folder of class folders."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from relvit_keras.data.tables.columns import header_fault, task_cells, to_record
from relvit_keras.data.tables.folders import read_class_folders
from relvit_keras.data.tables.hints import NO_HINTS, Hints
from relvit_keras.data.tables.holdout import hold_out, require_share
from relvit_keras.data.tables.records import TRAIN, Record, Table, locate
from relvit_keras.errors import InputError

_JSON_LINES = (".jsonl", ".ndjson", ".json")

# A row's line number, and its cells by column or else what is wrong with it.
_Rows = Iterator[tuple[int, Mapping[str, Any] | str]]
# From the columns' names to what is wrong with them.
_HeaderCheck = Callable[[list[str]], str | None]


def load_table(
    path: str | os.PathLike[str],
    *,
    val_share: float = 0.1,
    seed: int = 0,
    image_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    label_separator: str | None = None,
    images: str | os.PathLike[str] | None = None,
) -> Table:
    """Read a table of labelled images or of questions. Only `require_trainable` opens the images.

    Args:
        path: A CSV, TSV or JSON Lines file with `image` and either `labels`, or `question` and
            `answer`; or a folder of class folders. `docs/data.md` has the optional columns.
        val_share: Where the table has no `val` rows, the share of training images to hold out.
        seed: Picks those images.

    Raises:
        InputError: Naming the file, and the row and cause of every fault.
    """
    require_share(val_share)
    table = read_table(
        path, Hints(image_column, label_column, split_column, label_separator, images)
    )
    if table.val_split or not val_share:
        return table
    records = hold_out(table.records, val_share, seed, by_class=not table.has_questions)
    return replace(table, records=records, made_val=True)


def read_table(
    path: str | os.PathLike[str],
    hints: Hints = NO_HINTS,
    *,
    default_split: str = TRAIN,
    need_labels: bool = True,
) -> Table:
    """Read a table as it is written, with `default_split` for the rows that name none."""
    source = Path(os.path.abspath(os.path.expanduser(path)))
    if source.is_dir():
        return Table(source, read_class_folders(source, default_split))

    records: list[Record] = []
    problems = []
    for line, cells in read_rows(source, "image", partial(header_fault, need_labels=need_labels)):
        try:
            if isinstance(cells, str):
                raise InputError(cells)
            record = to_record(cells, source.parent, default_split, line, need_labels)
            if records and (record.question is None) != (records[0].question is None):
                raise InputError(
                    f"of this row and row {records[0].line}, only one has a 'question'"
                )
            records.append(record)
        except InputError as error:
            problems.append(f"{locate(source, line)}: {error}")
    if problems:
        raise InputError(*problems)
    if not records:
        raise InputError(f"{source}: the table has no rows")
    return Table(source, _one_spelling_of_splits(records))


def read_rows(source: Path, key: str, fault_of: _HeaderCheck) -> _Rows:
    """Of any CSV, TSV or JSON Lines file that has a column named `key`."""
    text = read_text(source)
    if source.suffix.lower() in _JSON_LINES:
        return _json_rows(text, fault_of)
    return _delimited_rows(source, text, key, fault_of)


def write_table(table: Table, path: Path) -> None:
    """To a new JSON Lines file, in which no spreadsheet takes a label for a formula or a date."""
    if path.suffix.lower() not in _JSON_LINES:
        raise InputError(f"{path}: the new table is JSON Lines; end its name with .jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    # From a linked folder, ".." means one place to the system and another to `load_table`.
    is_linked = os.path.realpath(path.parent) != os.path.abspath(path.parent)
    has_concepts = table.has_questions or any(row.concepts != row.labels for row in table.records)
    with path.open("x", encoding="utf-8", errors="backslashreplace") as file:
        for row in table.records:
            image = row.image if is_linked else os.path.relpath(row.image, path.parent)
            cells = {"image": image, **task_cells(row), "split": row.split, "group": row.group}
            if has_concepts:
                cells["concepts"] = row.concepts
            file.write(json.dumps(cells, ensure_ascii=False) + "\n")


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


def _one_spelling_of_splits(records: list[Record]) -> tuple[Record, ...]:
    spellings: dict[str, str] = {}
    names = [spellings.setdefault(row.split.casefold(), row.split) for row in records]
    return tuple(
        row if row.split == name else replace(row, split=name)
        for row, name in zip(records, names, strict=True)
    )


def _delimited_rows(source: Path, text: str, key: str, fault_of: _HeaderCheck) -> _Rows:
    first_line = text.lstrip(" \t\n,;").partition("\n")[0].lower().replace('"', "")
    # The one that sets that column apart. Others may stand in a column's name.
    delimiter = max(",;\t", key=lambda mark: key in map(str.strip, first_line.split(mark)))
    lines = _without_spaces_around_quotes(text, delimiter)
    reader = csv.reader(io.StringIO(lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    next_line = 1
    try:
        for cells in reader:
            line, next_line = next_line, reader.line_num + 1
            if not "".join(cells).strip():
                continue
            if not header:
                header = [cell.strip().lower() for cell in cells]
                if fault := fault_of(header):
                    raise InputError(f"{locate(source, line)}: {fault}")
            elif len(cells) < len(header) or "".join(cells[len(header) :]).strip():
                yield line, (
                    f"{len(cells)} cells, but the header has {len(header)}; "
                    f"separate labels with '|', and quote a cell that holds {delimiter!r}"
                )  # fmt: skip
            else:
                yield line, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        yield next_line, f"{error}; look for an unmatched quotation mark"


def _without_spaces_around_quotes(text: str, delimiter: str) -> str:
    """`csv` refuses a space after a quoted cell, and after a tab takes the quotes for text."""
    blank = " " if delimiter == "\t" else "[ \t]"
    quoted_cell = rf'(^|{delimiter}){blank}*("(?:[^"]|"")*+"){blank}*'
    return re.sub(quoted_cell, r"\1\2", text, flags=re.MULTILINE)


def _json_rows(text: str, fault_of: _HeaderCheck) -> _Rows:
    for line, row_text in enumerate(text.split("\n"), start=1):
        if not row_text.strip():
            continue
        try:
            # Labels are text: 1.0 must not become 1. NaN is how data frames write an empty cell.
            row = json.loads(
                row_text, parse_int=str, parse_float=str, parse_constant=lambda _: None
            )
        except (json.JSONDecodeError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            yield line, f"not JSON ({cause}); JSON Lines has one object on each line"
            continue
        if not isinstance(row, dict):
            yield line, "not a JSON object; JSON Lines has one on each line"
            continue
        names = [name.strip().lower() for name in row]
        yield line, fault_of(names) or dict(zip(names, row.values(), strict=True))
