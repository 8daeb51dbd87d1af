"""Labels given as noughts and ones: a column for each class, or a vector in one cell."""

import re
from collections.abc import Sequence

from relvit_keras.data.tables.cells import is_number, tick_of
from relvit_keras.data.tables.sheets import Sheet
from relvit_keras.errors import InputError, counted, some_of

KEEP_WHOLE = "To keep each cell's text as a label, give --label-separator '|'"
_MINUS_ONE = re.compile(r"\s*-1(\.0*)?\s*")


def tick_columns(sheet: Sheet, names: Sequence[str]) -> list[str]:
    """Those that mostly hold 0 and 1. A stray value is then a fault, and drops no class."""
    return [
        name
        for name in names
        if _mostly_ticks([c for c in sheet.column(name) if c not in (None, "")])
    ]


def _mostly_ticks(cells: Sequence[object]) -> bool:
    others = [cell for cell in cells if tick_of(cell) is None and not _is_minus_one(cell)]
    is_soft = all(is_number(cell) and str(cell).strip().startswith(("0.", "0,")) for cell in others)
    return len(others) * 2 < len(cells) or (is_soft and len(others) < len(cells))


def _is_minus_one(cell: object) -> bool:
    return isinstance(cell, str) and bool(_MINUS_ONE.fullmatch(cell))


def ticked_labels(sheet: Sheet, columns: Sequence[str]) -> list[list[str] | InputError]:
    """For each row, the names of its ticked columns as the header spells them, or its fault."""
    spelling = dict(zip(sheet.names, sheet.header, strict=True))
    # Beside 1 alone, -1 means absent. Beside 0 too, it means unsure, which training can't use.
    has_noughts = any(
        is_number(cell) and tick_of(cell) is False
        for name in columns
        for cell in sheet.column(name)
    )

    def labels(cells: dict[str, object]) -> list[str] | InputError:
        found = []
        for name in columns:
            tick = tick_of(cell := cells.get(name))
            if tick is None and (has_noughts or not _is_minus_one(cell)):
                return InputError(
                    "a class's column must hold 0 or 1, and --label-column can list the columns "
                    f"to read; got {cell!r:.50} under {spelling[name]!r}"
                )
            found += [spelling[name]] * bool(tick)
        return found

    return [labels(cells) for _, cells in sheet.rows]


def from_vectors(rows: Sequence[list[str]], sheet: Sheet) -> Sequence[list[str]]:
    """Where every row holds a vector such as `[0, 1, 1]`, its labels are the places of the ones."""
    vectors = {_entries(row) for row in set(map(tuple, rows)) if row}
    sizes, entries = set(map(len, vectors)), set().union(*vectors)
    has_repeats = any(len(set(vector)) < len(vector) for vector in vectors)
    if len(sizes) != 1 or (size := sizes.pop()) < 2 or not (has_repeats or len(vectors) > 1):
        return rows
    if all(
        re.fullmatch(r"[01](\.0*(e\+0+)?)?|true|false", entry, re.IGNORECASE) for entry in entries
    ):
        sheet.notes.append(
            f"the labels are 0/1 vectors over {size} classes, so each class is named by its place, "
            f"'0' to '{size - 1}'. To name them, give each class a column. {KEEP_WHOLE}"
        )
        return [
            [str(place) for place, entry in enumerate(_entries(row)) if tick_of(entry)]
            for row in rows
        ]
    if all(map(is_number, entries)) and all(abs(float(e.replace(",", "."))) <= 1 for e in entries):
        sheet.notes.append(
            f"every row's labels look like a vector of {counted(size, 'score')}, but are read as "
            f"the names {some_of(sorted(entries), 3)}. Give the names of the classes"
        )
    return rows


def _entries(row: Sequence[str]) -> tuple[str, ...]:
    """`1 0 0` and `1,0,0` arrive as one label."""
    return tuple(re.split(r"[\s,;]+", row[0]) if len(row) == 1 else row)
