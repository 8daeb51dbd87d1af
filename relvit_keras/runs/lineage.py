"""`inherited.json`: what a run's ancestors have seen, so that none of it is scored."""

import hashlib
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec

from relvit_keras.data.tables.checks import labels_in
from relvit_keras.data.tables.records import TRAIN, Record
from relvit_keras.errors import InputError
from relvit_keras.files import read_json, write_json
from relvit_keras.language.words import split_words
from relvit_keras.runs.rows import StoredRows


@dataclass(frozen=True)
class Lineage:
    """What a line of runs has seen. It holds no path, so it outlives those runs and their images.

    Attributes:
        splits: Each row's latest split, by its image's identity and any question's words. A row
            that any of the runs trained on stays `train`.
        labels: Those that any of them trained on.
    """

    splits: dict[str, str] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)

    def split_of(self, row: Record, identity: str) -> str | None:
        return self.splits.get(_key(row, identity))

    def images_in(self, splits: Collection[str]) -> set[str]:
        """Their identities, whatever was asked about them."""
        return {key.partition(" ")[0] for key, split in self.splits.items() if split in splits}

    def followed_by(self, rows: StoredRows) -> "Lineage":
        splits, table = dict(self.splits), rows.table
        for row, identity in zip(table.records, rows.identities, strict=True):
            if splits.get(key := _key(row, identity)) != TRAIN:
                splits[key] = row.split
        return Lineage(splits, sorted(labels_in(table, TRAIN).union(self.labels)))

    def joined(self, other: "Lineage") -> "Lineage":
        trained = {key: split for key, split in self.splits.items() if split == TRAIN}
        return Lineage(self.splits | other.splits | trained, sorted({*self.labels, *other.labels}))


def _key(row: Record, identity: str) -> str:
    """A digest of the question too, as a packed run must hold none of its rows."""
    words = " ".join(split_words(row.question or "")).encode(errors="replace")
    return f"{identity} {hashlib.sha256(words).hexdigest()[:16]}" if words else identity


def read_lineage(path: Path) -> Lineage:
    """Empty for a run that started from none."""
    try:
        return msgspec.convert(read_json(path), Lineage) if path.exists() else Lineage()
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}") from error


def write_lineage(path: Path, lineage: Lineage) -> None:
    if lineage.splits:
        write_json(path, asdict(lineage))
    else:
        path.unlink(missing_ok=True)  # Of an earlier start that saved nothing.
