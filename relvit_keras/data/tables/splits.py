"""Holding rows out: for validation, and to test new pairs or longer questions."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.choices import is_pair, parts_of
from relvit_keras.data.images import digest
from relvit_keras.data.tables.records import TEST, TRAIN, VAL, Record, Table, val_split_of
from relvit_keras.errors import InputError, some_of
from relvit_keras.language.words import split_words

_UNLABELLED = ""
SEEN, UNSEEN = "seen", "unseen"
_HELD_OUT_SHARE = 0.2


def require_share(share: float) -> None:
    if not 0 <= share < 1:
        raise InputError(f"val_share must be at least 0 and under 1; got {share}")


def hold_out(
    records: Sequence[Record], share: float, seed: int, to: str = VAL, by_class: bool = True
) -> tuple[Record, ...]:
    """Move about `share` of the training images `to` another split.

    Rows that share an image or a group move together. `by_class`, classes are served rarest
    first: each gets at least one held-out image if it can, and none loses its last training image.
    Most answers are so rare that the first promise would hold out half the table. Without
    `by_class` they get only the second, and only as far as the share allows.
    """
    units = _units([record for record in records if record.split == TRAIN])
    shuffled = np.random.default_rng(seed).permutation(len(units)).tolist()
    # Plain dictionaries of numbers, which the garbage collector need not visit over and over.
    sizes = [
        dict(Counter(label for row in unit for label in row.labels or [_UNLABELLED]))
        for unit in units
    ]
    totals: Counter[str] = Counter()
    holders = defaultdict(list)
    for index in shuffled:
        for label, size in sizes[index].items():
            totals[label] += size
            holders[label].append(index)

    held: set[int] = set()
    taken: Counter[str] = Counter()

    def take(index: int) -> None:
        leaves_one = all(taken[name] + size < totals[name] for name, size in sizes[index].items())
        if leaves_one and index not in held:
            held.add(index)
            taken.update(sizes[index])

    if not by_class:
        missing = share * sum(map(len, units))
        for choose in (take, held.add):
            for index in shuffled:
                if missing > 0 and index not in held and len(held) < len(units) - 1:
                    choose(index)
                    if index in held:
                        missing -= len(units[index])
    else:
        for label in sorted(totals, key=lambda name: (totals[name], name)):
            wanted = max(1, round(share * totals[label]))
            for index in holders[label]:
                if taken[label] + sizes[index][label] <= wanted:
                    take(index)
            # Where every group is larger than the share, the smallest will have to do.
            for index in sorted(holders[label], key=lambda index: len(units[index])):
                if not taken[label]:
                    take(index)

    images = {row.image for index in held for row in units[index]}
    return tuple(
        replace(record, split=to) if record.split == TRAIN and record.image in images else record
        for record in records
    )


def _units(records: Sequence[Record]) -> list[list[Record]]:
    """The sets of rows that can't be parted, in an order that ignores the table's."""
    from scipy.cluster.hierarchy import DisjointSet  # Late, to keep `relvit --help` quick.

    linked = DisjointSet(record.image for record in records if record.group)
    first_of_group: dict[str, str] = {}
    for record in records:
        if record.group:
            linked.merge(record.image, first_of_group.setdefault(record.group, record.image))
    units = defaultdict(list)
    for record in sorted(records, key=lambda row: row.image):
        is_grouped = record.image in linked
        units[linked[record.image] if is_grouped else record.image].append(record)
    return list(units.values())


def folds_of(
    records: Sequence[Record], count: int, seed: int
) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """For each of up to `count` folds, the places of the rows outside it and of those in it.

    Rows that share an image or a group stay together. Each row counts as its rarest label.
    If a fold takes all the rows of a label, its fit can't score them. They are then left out of the
    fold, and unless their group has other rows there, they join the fit.
    """
    from sklearn.model_selection import StratifiedGroupKFold

    units = {row.image: number for number, unit in enumerate(_units(records)) for row in unit}
    totals = Counter(label for row in records for label in row.labels)
    rarest = [min(row.labels, key=totals.__getitem__, default=_UNLABELLED) for row in records]
    sizes = Counter(rarest)
    strata = [label if sizes[label] > 1 else _UNLABELLED for label in rarest]
    groups = np.array([units[row.image] for row in records])
    if (count := min(count, groups.max() + 1, max(Counter(strata).values()))) < 2:
        return []
    folds = StratifiedGroupKFold(int(count), shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        dealt = [held for _, held in folds.split(strata, strata, groups)]
    splits = []
    for held in dealt:
        taken = Counter(label for n in held for label in records[n].labels)
        needed = [n for n in held if any(taken[x] == totals[x] for x in records[n].labels)]
        if len(held := np.setdiff1d(held, needed)):
            splits.append((np.flatnonzero(~np.isin(groups, groups[held])), held))
    return splits


def without_made_val(table: Table) -> Table:
    """With the rows that `load_table` held out back in `train`."""
    if not table.made_val:
        return table
    rows = (replace(row, split=TRAIN) if row.split == VAL else row for row in table.records)
    return replace(table, records=tuple(rows), made_val=False)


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
    seen = TRAIN, table.val_split
    return tuple(row for row in rows if row.split not in seen or held.isdisjoint(row.labels))


def _leaving_pairs(
    table: Table,
    rows: Sequence[Record],
    split: str,
    share: float,
    pairs: Collection[str] | None,
    seed: int,
) -> set[str]:
    """All that training will lack, once some pairs of `split` are held out."""
    if not all(map(is_pair, table.labels)):
        raise InputError(f"{table.source}: pairs need every label to be verb:object")
    training = {row.labels for row in rows if row.split == TRAIN}
    tested = {label for row in rows if row.split == split for label in row.labels}

    if pairs is None:
        order = np.random.default_rng(seed).permutation(sorted(tested)).tolist()
        held = _first_that_can_leave(order, training, max(1, round(share * len(table.labels))))
    else:
        held = set(pairs)
    # A row that leaves takes its other labels along.
    kept = {label for labels in training if held.isdisjoint(labels) for label in labels}
    if untested := sorted(held - tested):
        raise InputError(f"{table.source}: no test row has {some_of(untested)}")
    if not held:
        raise InputError(f"{table.source}: no pair can leave and keep its verb and its object")
    if gone := sorted(_parts(held.union(*training)) - _parts(kept)):
        raise InputError(f"{table.source}: training would lose {some_of(gone)} altogether")
    return set(table.labels) - kept


def _first_that_can_leave(
    pairs: Sequence[str], training: Collection[tuple[str, ...]], most: int
) -> set[str]:
    """In order, those whose rows can go while every verb and object keeps a training row."""
    holders = defaultdict(list)
    for labels in training:
        for label in set(labels):
            holders[label].append(labels)
    parts = {label: parts_of(label) for label in (*holders, *pairs)}

    def count_parts(rows: Iterable[tuple[str, ...]]) -> Counter[str]:
        return Counter(part for labels in rows for label in labels for part in parts[label])

    left = count_parts(training)
    held: set[str] = set()
    for pair in pairs:
        leaving = count_parts(labels for labels in holders[pair] if held.isdisjoint(labels))
        if all(left[part] > leaving[part] for part in (*leaving, *parts[pair])):
            left.subtract(leaving)
            held.add(pair)
            if len(held) == most:
                break
    return held


def with_validation_pairs(
    table: Table, rows: Sequence[Record], share: float, seed: int
) -> tuple[Record, ...]:
    """Further pairs leave training, and the test too, whose unseen pairs must be its own."""
    val = val_split_of(rows) or VAL
    rows = _with_rows_in(val, rows, seed, by_class=True)
    before = {label for row in rows if row.split == TRAIN for label in row.labels}
    held = _leaving_pairs(table, rows, val, share, None, seed) & before
    return tuple(row for row in rows if row.split == val or held.isdisjoint(row.labels))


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
        if length <= most or row.split not in (TRAIN, table.val_split)
    )
    if not {TRAIN, SEEN, UNSEEN} <= {row.split for row in split}:
        raise InputError(
            f"{table.source}: too few rows, or too alike in length, to part at {most} words"
        )
    return split
