"""A run's history, for TensorBoard."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from tensorboard.summary import Writer

_Logs = Mapping[str, float]


@contextmanager
def writing_curves(folder: Path, history: Sequence[_Logs]) -> Iterator[Callable[[_Logs], None]]:
    """Gives a function that adds an epoch. It starts anew from `history`, so none comes twice."""
    shutil.rmtree(folder, ignore_errors=True)
    with closing(Writer(str(folder))) as writer:

        def add(logs: _Logs) -> None:
            for name in logs.keys() - {"epoch"}:
                writer.add_scalar(name, logs[name], int(logs["epoch"]))
            writer.flush()

        for logs in history:
            add(logs)
        yield add
