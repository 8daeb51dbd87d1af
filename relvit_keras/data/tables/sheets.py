"""A file's rows as named cells, their faults, and what one cell holds."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from relvit_keras.data.tables.records import locate
from relvit_keras.errors import InputError, counted, require_boolean, require_choice

UNLABELLED, UNCERTAIN = ("negative", "skip"), ("present", "absent")
SAMPLE = 20  # How many rows are looked at to tell what a file or a column is.
_PLACES_SHOWN = 10
_PARTICULARS = re.compile(r"; got .*|\[.*|\(.*?\)|\d+", re.DOTALL)
_TICKS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "false", "no", "n", ""), False),
}


@dataclass(frozen=True)
class Hints:
    """Each field is the flag of the same name. `load_table` documents them."""

    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    label_separator: str | None = None
    images: str | os.PathLike[str] | None = None
    question_column: str | None = None
    group_column: str | None = None
    split_names: str | None = None
    unlabelled: str | None = None
    uncertain: str | None = None
    exact_labels: bool | None = None
    allow_shared_groups: bool | None = None
    val: str | os.PathLike[str] | None = None
    test: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.label_separator == "":
            raise InputError("--label-separator is empty; for a space, put one between quotes")
        for name, choices in {"unlabelled": UNLABELLED, "uncertain": UNCERTAIN}.items():
            if name in self.given:
                require_choice(name, self.given[name], choices)
        switches = {"exact_labels", "allow_shared_groups"} & self.given.keys()
        require_boolean(**{name: self.given[name] for name in switches})

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


NO_HINTS = Hints()


@dataclass(frozen=True)
class Reading:
    """What is asked of the reader, and the notes that it makes.

    Attributes:
        need_labels: If not, only the images and any questions are read.
        recalled: The hints that a run remembers. They apply only where they fit the table.
        known: That run's labels, whose spelling wins.
    """

    hints: Hints
    need_labels: bool = True
    recalled: frozenset[str] = frozenset()
    known: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Row:
    """What a format yields: a `Record` as it was written, before cleaning.

    Attributes:
        labels: With any repeats. An empty list marks a negative, and None says nothing.
        annotator: Who gave them, where several people may have labelled one image.
        file: With `line`, where it was written.
        is_typed: Whether its labels were one cell of text, which may hold a separator.
        is_settled: Whether its file was given or named as its split, so that no flag renames that.
        is_stored: Whether a run wrote it. It then means just what it says.
    """

    image: str
    labels: list[str] | None
    file: Path
    line: int | None = None
    split: str = ""
    group: str = ""
    annotator: str = ""
    concepts: list[str] | None = None
    question: str | None = None
    question_type: str = ""
    heads: tuple[int, ...] | None = None
    scores: list[float] | None = None
    is_typed: bool = False
    is_settled: bool = False
    is_stored: bool = False

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{locate(self.file, self.line)}: {cause}")


class Fault(NamedTuple):
    """What is wrong with one row: `message` in full, and a `cause` that other rows may share."""

    message: str
    cause: str
    place: str


def row_fault(source: Path, line: int | None, cause: str) -> Fault:
    return Fault(f"{locate(source, line)}: {cause}", cause, str(line))


def by_cause(faults: Iterable[Fault]) -> list[list[Fault]]:
    alike = defaultdict(list)
    for fault in faults:
        alike[_PARTICULARS.sub("", fault.cause)].append(fault)
    return list(alike.values())


def said_once(faults: Iterable[Fault]) -> list[str]:
    """The first message of each cause, with a count of the others."""
    messages = []
    for first, *rest in by_cause(faults):
        others = f" (likewise {counted(len(rest), 'more row')}: {places(rest)})" if rest else ""
        messages.append(first.message + others)
    return messages


def places(faults: Sequence[Fault]) -> str:
    shown = ", ".join(fault.place for fault in faults[:_PLACES_SHOWN])
    return f"{shown}, ..." if len(faults) > _PLACES_SHOWN else shown


@dataclass
class Sheet:
    """A file's rows.

    Attributes:
        header: The columns' names as typed. Cells are keyed by the same in lower case.
        rows: Each row's number and cells.
        faults: Of the rows that could not be parsed.
        has_header: If the file has none, its columns are named by their numbers, from 1.
        label_columns: Those that its labels were read from.
        is_export: Whether a labelling tool wrote it. Its `labels` or `answer` are then settled.
    """

    source: Path
    header: list[str] = field(default_factory=list)
    header_line: int | None = None
    rows: list[tuple[int, dict[str, Any]]] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_header: bool = True
    label_columns: tuple[str, ...] = ()
    is_export: bool = False

    @property
    def names(self) -> list[str]:
        return [name.lower() for name in self.header]

    def column(self, name: str) -> Iterator[Any]:
        return (cells.get(name) for _, cells in self.rows)

    def texts(self, name: str) -> list[str]:
        """A column's cells that hold text."""
        cells = self.column(name)
        return [text for cell in cells if isinstance(cell, str) and (text := cell.strip())]

    def add_fault(self, line: int, cause: str) -> None:
        self.faults.append(row_fault(self.source, line, cause))

    def refusal(self, cause: str, kind: type[InputError] = InputError) -> InputError:
        """For what is wrong with the columns."""
        return kind(f"{locate(self.source, self.header_line)}: {cause}")


def read_text(source: Path) -> str:
    try:
        text = source.read_text(encoding="utf-8-sig")
        if "\0" not in text[:4]:  # UTF-16 with no byte-order mark can pass for UTF-8.
            return text
        line = 1
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
    raise InputError(f'{locate(source, line)}: not UTF-8 text; save it as UTF-8, or "CSV UTF-8"')


class Twice:
    """The cell of two keys that differ only in case. That is a fault if the column is read."""


def text_of(cell: object, column: str) -> str:
    if isinstance(cell, str):
        return cell.strip()
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return json.dumps(cell)
    if isinstance(cell, Twice):
        raise InputError(f"the {column!r} column appears twice")
    raise InputError(
        f"{column!r} must be text; got {json.dumps(cell, default=str, skipkeys=True):.100}"
    )


def tick_of(cell: object) -> bool | None:
    """Whether a cell such as `1`, `0.0` or `True` says yes. None if it says something else."""
    if cell is None or isinstance(cell, bool):
        return bool(cell)
    if not isinstance(cell, str):
        return None
    text = cell.strip().lower()
    if text not in _TICKS and is_number(text):
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    return _TICKS.get(text)


def is_number(cell: object) -> bool:
    return isinstance(cell, str) and bool(
        re.fullmatch(r"\s*-?\d+([.,]\d*)?([eE][-+]?\d+)?\s*", cell)
    )
