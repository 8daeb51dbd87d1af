"""What a command gives back, for `main` to print."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    """`text` may come in pieces, each printed as soon as it is made."""

    result: Any
    text: str | Iterable[str]
    failed: bool = False
