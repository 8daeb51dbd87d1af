"""Validation rows for a table that has none."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from relvit_keras.data.tables.records import TRAIN, VAL, Record
from relvit_keras.errors import InputError

_UNLABELLED = ""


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
                    missing -= len(units[index]) * (index in held)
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
