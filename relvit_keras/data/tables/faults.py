"""Saying each cause once, however many rows have it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from relvit_keras.data.tables.records import locate
from relvit_keras.errors import counted

_PLACES_SHOWN = 10
_PARTICULARS = re.compile(r"; got .*|\[.*|\(.*?\)|\d+", re.DOTALL)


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
    return [
        first.message + f" (likewise {counted(len(rest), 'more row')}: {places(rest)})" * bool(rest)
        for first, *rest in by_cause(faults)
    ]


def places(faults: Sequence[Fault]) -> str:
    shown = ", ".join(fault.place for fault in faults[:_PLACES_SHOWN])
    return shown + ", ..." * (len(faults) > _PLACES_SHOWN)
