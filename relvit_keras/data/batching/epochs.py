"""The epochs that a run has left."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Epochs(Sequence[int]):
    """`range(start, stop)`, with `batches_done` of the first already trained on."""

    start: int
    stop: int
    batches_done: int = 0

    def __len__(self) -> int:
        return len(range(self.start, self.stop))

    def __getitem__(self, index: Any) -> Any:
        return range(self.start, self.stop)[index]
