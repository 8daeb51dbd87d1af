"""A split that tests what training never showed: new pairs, or longer questions."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from relvit_keras.choices import choose_head
from relvit_keras.data.images.decoding import digest
from relvit_keras.data.tables.holdout import hold_out
from relvit_keras.data.tables.records import TEST, TRAIN, VAL, Record, Table
from relvit_keras.errors import InputError, some_of
from relvit_keras.language.words import split_words

SEEN, UNSEEN = "seen", "unseen"
_HELD_OUT_SHARE = 0.2


def with_test_rows(table: Table, seed: int, by_class: bool) -> Sequence[Record]:
    """Its own, or else some of its training images."""
    return _with_rows_in(TEST, table.records, seed, by_class)


def _with_rows_in(
    split: str, records: Sequence[Record], seed: int, by_class: bool
) -> Sequence[Record]:
    """Copies of one file move together."""
    if any(row.split == split for row in records):
        return records
    content = {path: digest(path) for path in {r.image for r in records} if os.path.isfile(path)}
    joined = [replace(row, image=content.get(row.image, row.image)) for row in records]
    moved = hold_out(joined, _HELD_OUT_SHARE, seed, split, by_class)
    return [replace(row, split=new.split) for row, new in zip(records, moved, strict=True)]


def without_pairs(
    table: Table, rows: Sequence[Record], share: float, pairs: Collection[str] | None, seed: int
) -> tuple[Record, ...]:
    held = _leaving_pairs(table, rows, TEST, share, pairs, seed)
    return tuple(
        row for row in rows if row.split not in (TRAIN, VAL) or held.isdisjoint(row.labels)
    )


def _leaving_pairs(
    table: Table,
    rows: Sequence[Record],
    split: str,
    share: float,
    pairs: Collection[str] | None,
    seed: int,
) -> set[str]:
    """All that training will lack, once some pairs of `split` are held out."""
    if choose_head(table.labels, None) != "factored":
        raise InputError(f"{table.source}: pairs need every label to be verb:object")
    training = {row.labels for row in rows if row.split == TRAIN}
    tested = {label for row in rows if row.split == split for label in row.labels}

    def kept(held: set[str]) -> set[str]:
        """A row that leaves takes its other labels along."""
        return {label for labels in training if held.isdisjoint(labels) for label in labels}

    def lost(held: set[str]) -> list[str]:
        return sorted(_parts(held.union(*training)) - _parts(kept(held)))

    held = set(pairs or ())
    if pairs is None:
        for pair in np.random.default_rng(seed).permutation(sorted(tested)).tolist():
            if len(held) < max(1, round(share * len(table.labels))) and not lost(held | {pair}):
                held.add(pair)
    if untested := sorted(held - tested):
        raise InputError(f"{table.source}: no test row has {some_of(untested)}")
    if not held:
        raise InputError(f"{table.source}: no pair can leave and keep its verb and its object")
    if gone := lost(held):
        raise InputError(f"{table.source}: training would lose {some_of(gone)} altogether")
    return set(table.labels) - kept(held)


def with_validation_pairs(
    table: Table, rows: Sequence[Record], share: float, seed: int
) -> tuple[Record, ...]:
    """Further pairs leave training, and the test too, whose unseen pairs must be its own."""
    rows = _with_rows_in(VAL, rows, seed, by_class=True)
    before = {label for row in rows if row.split == TRAIN for label in row.labels}
    held = _leaving_pairs(table, rows, VAL, share, None, seed) & before
    return tuple(row for row in rows if row.split == VAL or held.isdisjoint(row.labels))


def _parts(labels: Collection[str]) -> set[str]:
    pairs = [label.split(":") for label in labels]
    return {f"{verb}:" for verb, _ in pairs} | {f":{thing}" for _, thing in pairs}


def without_long_questions(
    table: Table, rows: Sequence[Record], share: float
) -> tuple[Record, ...]:
    lengths = [len(split_words(row.question or "")) for row in rows]
    counts = Counter(lengths)
    most, longer = max(counts), 0
    for length in sorted(counts, reverse=True)[:-1]:
        if longer and longer + counts[length] > share * len(rows):
            break
        most, longer = length - 1, longer + counts[length]
    split = tuple(
        replace(row, split=UNSEEN if length > most else SEEN) if row.split == TEST else row
        for row, length in zip(rows, lengths, strict=True)
        if length <= most or row.split not in (TRAIN, VAL)
    )
    if not {TRAIN, SEEN, UNSEEN} <= {row.split for row in split}:
        raise InputError(
            f"{table.source}: too few rows, or too alike in length, to part at {most} words"
        )
    return split
