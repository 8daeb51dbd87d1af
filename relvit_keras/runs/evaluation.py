"""A run's scores, on its own rows or on another table."""

import os
import warnings
from dataclasses import replace
from typing import Any

from relvit_keras.data.tables.reading import read_table
from relvit_keras.data.tables.records import TEST, TRAIN, Table
from relvit_keras.language.words import split_words
from relvit_keras.runs.contents import Contents
from relvit_keras.tasks.lookup import task_of


def evaluate(contents: Contents, path: str | os.PathLike[str] | None) -> dict[str, dict[str, Any]]:
    table = read_table(path, default_split="") if path else contents.rows
    require_same_task(contents, table)
    contents.source.require(table, [row for row in table.records if path or row.split != TRAIN])
    if path:
        table = _with_own_splits(contents, table)
    splits = [split for split in table.splits if split != TRAIN] or [TRAIN]
    return {split: score_split(contents, table, split, is_own=not path) for split in splits}


def score_split(
    contents: Contents, table: Table, split: str, is_own: bool = True
) -> dict[str, Any]:
    rows = table.rows(split)
    unknown = {label for row in rows for label in row.labels} - set(contents.labels)
    predictor = contents.own_predictor if is_own else contents.predictor
    scores = contents.task.score(predictor, rows, f"Scoring {split}")
    return scores | {"unknown_labels": sorted(unknown)}


def require_same_task(contents: Contents, table: Table) -> None:
    if task_of(table) is not contents.task:
        raise contents.refusal(f", and {table.source} is of the other kind")


def _with_own_splits(contents: Contents, table: Table) -> Table:
    """Put each row that is `train` or has no split where this run had it."""
    known = contents.folder.known_splits()
    content = contents.source.identities(row.image for row in table.records)
    records, trained_on, left_out = [], 0, 0
    for row in table.records:
        own = known.get((content[row.image], *split_words(row.question or "")))
        split = (own or row.split or TEST) if row.split in ("", TRAIN) else row.split
        trained_on += own == TRAIN != split
        left_out += split == TRAIN != row.split
        records.append(replace(row, split=split))
    if trained_on:
        message = f"{table.source}: the run trained on {trained_on} of its held-out rows"
        warnings.warn(message, stacklevel=4)
    if 0 < left_out < len(records):
        message = f"{table.source}: {left_out} rows that the run trained on are left out"
        warnings.warn(message, stacklevel=4)
    return Table(table.source, tuple(records))
