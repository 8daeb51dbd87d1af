"""The records that every dataset becomes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from relvit_keras.errors import InputError

TRAIN, VAL, TEST = "train", "val", "test"
OTHER_NAMES_OF_VAL = ("valid", "validation")


@dataclass(frozen=True, slots=True)
class Record:
    """One row of a `Table`: a labelled image, or a question about an image.

    Attributes:
        image: The image's path.
        labels: Its labels, or the question's accepted answers.
        concepts: The keys that RelViT files this image under. For a labelled image, they are
            usually its labels.
        split: `"train"`, `"val"`, `"test"` or any other name.
        group: Rows that share it stay together when the package holds rows out.
        line: The row's number in the table's file, for error messages.
        question: The question's text, or None for a labelled image.
        question_type: Rows that share it are also scored apart.
        heads: The question's parse tree, if the table has one.
        scores: The credit that each answer earns, if that is not 1.
        id: The row's id in its benchmark.
    """

    image: str
    labels: tuple[str, ...]
    concepts: tuple[str, ...]
    split: str
    group: str = ""
    line: int | None = None
    question: str | None = None
    question_type: str = ""
    heads: tuple[int, ...] | None = None
    scores: tuple[float, ...] | None = None
    id: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.labels, str) or isinstance(self.concepts, str):
            raise InputError(f"{self.image}: labels and concepts are tuples, such as ('cat',)")
        if not isinstance(self.image, str):
            object.__setattr__(self, "image", os.fspath(self.image))

    @property
    def credit(self) -> dict[str, float]:
        """The credit that each of the row's labels earns."""
        return dict(zip(self.labels, self.scores or [1.0] * len(self.labels), strict=True))

    @property
    def unit(self) -> str:
        """Its group, or else its image. Rows that share it are held out and resampled together."""
        return self.group or self.image


@dataclass(frozen=True, slots=True)
class OutOfFold(Record):
    """A training row as a validation row: it has the `outputs` of a fit that left it out."""

    outputs: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, row: Record, outputs: Any) -> Self:
        return cls(row.image, row.labels, row.concepts, VAL, row.group, row.line, outputs=outputs)


@dataclass(frozen=True)
class Table:
    """A dataset: a sequence of `Record`s, and the file or folder that they came from.

    Attributes:
        outputs: If given, these are the table's `labels`, in this order.
        made_val: Whether `load_table` chose the `val` rows.
        left_out: The reasons why `require_trainable` dropped any rows.
        notes: Warnings from reading the table, such as that some files were passed over.
        reading: The arguments that told `load_table` how to read it, which a run remembers.
    """

    source: Path
    records: tuple[Record, ...]
    outputs: tuple[str, ...] | None = None
    made_val: bool = False
    left_out: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    reading: Mapping[str, Any] = field(default_factory=dict, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", Path(self.source))
        object.__setattr__(self, "records", tuple(self.records))

    @property
    def has_questions(self) -> bool:
        """Whether the rows are questions about images, rather than labelled images."""
        return self.records[0].question is not None

    @cached_property
    def labels(self) -> list[str]:
        """Every label or answer, sorted: the order of a model's outputs."""
        if self.outputs is not None:
            return list(self.outputs)
        return sorted({label for record in self.records for label in record.labels})

    @cached_property
    def concepts(self) -> list[str]:
        """Every concept, sorted: a concept's id is its place here."""
        return sorted({concept for record in self.records for concept in record.concepts})

    @cached_property
    def val_split(self) -> str | None:
        """The split that chooses the checkpoint: `val`, or else `valid` or `validation`."""
        return val_split_of(self.records)

    @cached_property
    def splits(self) -> list[str]:
        """The splits that have rows: train, val and test first, then the others by name."""
        found = {record.split for record in self.records}
        usual = [split for split in (TRAIN, self.val_split or VAL, TEST) if split in found]
        return usual + sorted(found.difference(usual))

    def rows(self, split: str) -> list[Record]:
        """The records of one split, in the table's order. `"val"` gives those of `val_split`."""
        if split == VAL:
            split = self.val_split or VAL
        if split not in self.splits:
            raise InputError(
                f"{self.source}: no {split!r} rows; its splits are {', '.join(self.splits)}"
            )
        return [record for record in self.records if record.split == split]

    def questions(self, split: str) -> list[str]:
        """The questions of one split, in the table's order."""
        return [row.question for row in self.rows(split) if row.question is not None]

    def __len__(self) -> int:
        return len(self.records)

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"{name}({str(self.source)!r}, {len(self)} rows, splits={self.splits})"


class Terms(NamedTuple):
    """The words that messages about a table use."""

    contents: str
    labels: str
    labels_of_a_row: str
    same_row: str
    held_out_from: str


_OF_LABELS = Terms("labels", "labels", "labels of one image", "", "a class")
_OF_QUESTIONS = Terms(
    "questions", "answers", "answers to one question", ", with the same question", "the table"
)


def terms(table: Table) -> Terms:
    return _OF_QUESTIONS if table.has_questions else _OF_LABELS


def val_split_of(records: Sequence[Record]) -> str | None:
    found = {record.split for record in records}
    if VAL in found:
        return VAL
    return min((split for split in found if split.lower() in OTHER_NAMES_OF_VAL), default=None)


def task_cells(row: Record) -> dict[str, Any]:
    """Its labels, or its question and answers, as JSON Lines holds them."""
    if row.question is None:
        return {"labels": row.labels}
    answer = row.labels if row.scores is None else row.credit
    cells = {"question": row.question, "answer": answer, "question_type": row.question_type}
    return cells if row.heads is None else cells | {"heads": row.heads}


def locate(source: Path, line: int | None) -> str:
    """The start of a message about one row."""
    return str(source) if line is None else f"{source}, row {line}"


def multi_hot(records: Sequence[Record], labels: Sequence[str]) -> NDArray[np.bool_]:
    """Which of `labels` each record has: (records, labels)."""
    column = {label: index for index, label in enumerate(labels)}
    targets = np.zeros((len(records), len(labels)), bool)
    for row, record in zip(targets, records, strict=True):
        row[[column[label] for label in record.labels if label in column]] = True
    return targets
