"""`rows.jsonl`: the rows that a run trains on.

It has a reader of its own, so that no change to the reading of users' tables can change a run.
"""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import msgspec

from relvit_keras.data.tables.records import Record, Table, locate, task_cells
from relvit_keras.data.tables.sheets import read_text
from relvit_keras.errors import InputError
from relvit_keras.files import replacing
from relvit_keras.tasks.sources import Source

_log = logging.getLogger(__name__)


class _Line(msgspec.Struct):
    image: str
    split: str
    sha256: str
    group: str = ""
    labels: tuple[str, ...] = ()
    concepts: tuple[str, ...] = ()
    question: str | None = None
    answer: tuple[str, ...] | dict[str, float] = ()
    question_type: str = ""
    heads: tuple[int, ...] | None = None


class StoredRows(NamedTuple):
    """The rows, and for each what identifies its image: a file's digest, or a COCO id."""

    table: Table
    identities: list[str]

    def require_unchanged(self, rows: Sequence[Record], source: Source) -> None:
        """Raise unless each of these, which are the run's own, can be read and has its identity."""
        found = source.found(replace(self.table, records=tuple(rows)))
        changed = {
            row.image: f"{locate(self.table.source, row.line)}: {row.image} is not the image "
            "that the run began with"
            for row in rows
            if row.image in found and found[row.image] != self.identities[(row.line or 0) - 1]
        }
        if changed:
            hint = "Put it back, or give a table of the images as they are now"
            raise InputError(*changed.values(), hint=hint)
        source.require(self.table, rows)

    def found_in(self, given: Table, source: Source) -> Table:
        """The rows, to resume on, with any images that have moved where `given` has them."""
        found, records = source.found(given), []
        if not set(found.values()).issuperset(self.identities):
            found = source.found(self.table) | found
        paths = {identity: path for path, identity in found.items()}
        for row, identity in zip(self.table.records, self.identities, strict=True):
            if identity not in paths:
                raise InputError(f"{given.source} lacks {row.image}, which the run began with")
            image = row.image if found.get(row.image) == identity else paths[identity]
            records.append(replace(row, image=image))
        if [(x.credit, x.split) for x in records] != [(x.credit, x.split) for x in given.records]:
            _log.warning(
                f"{given.source} does not give the rows that {self.table.source.parent} began "
                "with. The run goes on with its own. To train on this table, start a new run"
            )
        return replace(given, records=tuple(records))

    def matched_with(self, given: Table, source: Source, derives_concepts: bool) -> Table:
        """The rows, to resume on, where `given` has their images. It must have the same rows."""
        identities = source.identities(row.image for row in given.records)
        records, other_split = [], ""
        for new, old, identity in zip(
            given.records, self.table.records, self.identities, strict=False
        ):
            subject = f"{locate(given.source, new.line)}: {new.image}"
            if identities[new.image] != identity:
                raise InputError(
                    f"{subject} is not the image that the run began with there, {old.image}"
                )
            new = replace(new, concepts=old.concepts) if derives_concepts else new
            before, now = _cells(old), _cells(new)
            for key in (key for key in before | now if before.get(key) != now.get(key)):
                change = (
                    f"{subject} has {key} {now.get(key)!r}, and the run began with "
                    f"{before.get(key)!r}"
                )
                if key != "split":
                    raise InputError(change)
                other_split = other_split or change  # Last, as any change can move held-out rows.
            records.append(replace(old, image=new.image, line=new.line))
        if len(given) != len(self.table):
            raise InputError(
                f"{given.source} has {len(given):,} rows, and the run began with "
                f"{len(self.table):,}"
            )
        if other_split:
            raise InputError(other_split)
        return replace(given, records=tuple(records))

    def has_other_paths(self, records: Sequence[Record]) -> bool:
        pairs = zip(self.table.records, records, strict=True)
        return any(old.image != os.path.abspath(new.image) for old, new in pairs)


def write_rows(path: Path, table: Table, source: Source) -> None:
    inside = os.path.abspath(path.parent) + os.sep  # Images in the run move with it.
    identities = source.identities(row.image for row in table.records)
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        for row in table.records:
            image = os.path.abspath(row.image)  # A program's own table may hold relative paths.
            if image.startswith(inside) and is_inside(image, path.parent):
                image = image.removeprefix(inside)
            cells = {"image": image, **_cells(row), "sha256": identities[row.image]}
            file.write(json.dumps(cells | ({"group": row.group} if row.group else {})) + "\n")


def read_rows(path: Path) -> StoredRows:
    folder, records, identities = Path(os.path.abspath(path.parent)), [], []
    for number, text in enumerate(read_text(path).splitlines(), start=1):
        try:
            line = msgspec.convert(json.loads(text), _Line)
            relative = None if _is_absolute(line.image) else line.image.replace("\\", "/")
            is_allowed = relative is None or is_inside(folder / relative, folder)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{locate(path, number)}: not a row that a run wrote") from error
        if not is_allowed:
            raise InputError(f"{locate(path, number)}: {line.image} leads out of the run's folder")
        image = line.image if relative is None else os.path.normpath(folder / relative)
        records.append(_record(line, image, number))
        identities.append(line.sha256)
    if not records:
        raise InputError(f"{path}: it has no rows")
    return StoredRows(Table(folder / path.name, tuple(records)), identities)


def is_inside(path: str | Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _is_absolute(path: str) -> bool:
    """On any system, as the run may have been trained on another."""
    return PurePosixPath(path).is_absolute() or PureWindowsPath(path).is_absolute()


def _cells(row: Record) -> dict[str, Any]:
    cells = task_cells(row) | {"concepts": row.concepts, "split": row.split}
    return {key: list(cell) if isinstance(cell, tuple) else cell for key, cell in cells.items()}


def _record(line: _Line, image: str, number: int) -> Record:
    return Record(
        image,
        line.labels if line.question is None else tuple(line.answer),
        line.concepts,
        line.split,
        line.group,
        line=number,
        question=line.question,
        question_type=line.question_type,
        heads=line.heads,
        scores=tuple(line.answer.values()) if isinstance(line.answer, dict) else None,
    )
