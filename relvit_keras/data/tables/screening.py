"""Opening every image of a table: which are broken, and which are in two splits."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from relvit_keras.data.images.decoding import digest, open_image
from relvit_keras.data.tables.records import TRAIN, VAL, Record, Table, locate, terms
from relvit_keras.errors import InputError
from relvit_keras.progress import progress

_Table = TypeVar("_Table", bound=Table)
_CHUNK = 32  # Files for each of the pool's tasks, of which a million would fill the memory.


def screen(table: _Table) -> _Table:
    """The rows that can be used, with the reason for each other one in `left_out`."""
    contents, faults = _open_all(row.image for row in table.records)
    whole = [row for row in table.records if row.image in contents]
    copies: dict[object, dict[str, Record]] = defaultdict(dict)  # The first in each split.
    for row in whole:
        copies[contents[row.image], row.question].setdefault(row.split, row)

    rank = {split: place for place, split in enumerate(table.splits)}
    kept, leaks = [], []
    for row in whole:
        same = copies[contents[row.image], row.question]
        owner = same[max(same, key=rank.__getitem__)]  # Test rows stay as they are.
        if table.made_val and same.keys() == {TRAIN, VAL}:  # `load_table` can't see copies.
            kept.append(replace(row, split=TRAIN))
        elif owner.split == row.split:
            kept.append(row)
        else:
            leaks.append(_leak(table, row, owner))
    reasons = (*leaks, *_at_first_rows(table, table.records, faults))
    if not kept:
        raise InputError(*reasons)
    return replace(table, records=tuple(kept), left_out=reasons)


def require_images(table: Table, records: Sequence[Record]) -> None:
    _, faults = _open_all(row.image for row in records)
    if faults:
        raise InputError(*_at_first_rows(table, records, faults))


def _leak(table: Table, row: Record, owner: Record) -> str:
    copy = f", as {owner.image}" * (owner.image != row.image)
    where = f" on row {owner.line}" if owner.line else ""
    return (
        f"{locate(table.source, row.line)}: {row.image} is in {row.split!r} here, and in "
        f"{owner.split!r}{where}{copy}{terms(table).same_row}"
    )


def _at_first_rows(table: Table, records: Sequence[Record], faults: dict[str, str]) -> list[str]:
    return [
        f"{locate(table.source, row.line)}: {faults.pop(row.image)}"
        for row in records
        if row.image in faults
    ]


def _open_all(images: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The digest of each file that decodes whole, and the fault of each other one."""
    paths = list(dict.fromkeys(images))
    chunks = (paths[start : start + _CHUNK] for start in range(0, len(paths), _CHUNK))
    contents: dict[str, str] = {}
    faults: dict[str, str] = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = chain.from_iterable(pool.map(lambda chunk: list(map(_open, chunk)), chunks))
        shown = progress(results, "Checking images", total=len(paths))
        for (is_whole, text), path in zip(shown, paths, strict=True):
            (contents if is_whole else faults)[path] = text
    return contents, faults


def _open(path: str) -> tuple[bool, str]:
    try:
        open_image(path)
    except InputError as error:
        return False, str(error)
    return True, digest(path)
