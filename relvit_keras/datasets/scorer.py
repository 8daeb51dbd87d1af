"""How a benchmark is scored. Each benchmark's module ends with its `SCORER`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from relvit_keras.data.tables.records import Record
from relvit_keras.datasets.benchmark import Benchmark
from relvit_keras.datasets.predictions import Format
from relvit_keras.writing import write_json

Scores = dict[str, Any]


class Predicting(Protocol):
    """A run's model, as a benchmark sees it."""

    def outputs(self, rows: Sequence[Record], labels: Sequence[str]) -> NDArray[Any]:
        """(rows, labels), ranked as their scores are. Raises unless those are its labels."""

    def best_labels(self, rows: Sequence[Record]) -> list[str]: ...


class Scorer(ABC):
    """Writes a run's predictions for a benchmark, and scores them.

    Args:
        score: The official rules, as `score(annotations, predictions, *, details, ids)`.
        flags: Any further arguments of `score`, each with what `relvit score` tells argparse.
    """

    def __init__(
        self, score: Callable[..., Scores], flags: Mapping[str, dict[str, Any]] | None = None
    ) -> None:
        self.score, self.flags = score, flags or {}

    @abstractmethod
    def write(
        self, model: Predicting, benchmark: Benchmark, rows: Sequence[Record], folder: Path
    ) -> Path:
        """The predictions for one split's rows, in the format of the benchmark's server."""

    def score_split(self, benchmark: Benchmark, split: str, predictions: Path) -> Scores:
        ids = [row.id for row in benchmark.rows(split)]
        return self.score(benchmark.annotations[split], predictions, details=True, ids=ids)

    def remark(self, annotations: str, **options: Any) -> str:
        """What `relvit score` prints after the benchmark's name."""
        return ""


class AnswerScorer(Scorer):
    """For a server that takes a JSON list, with the id and the best label of each row."""

    def __init__(
        self,
        score: Callable[..., Scores],
        form: Format,
        flags: Mapping[str, dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(score, flags)
        self._form = form

    def write(
        self, model: Predicting, benchmark: Benchmark, rows: Sequence[Record], folder: Path
    ) -> Path:
        rows = sorted(rows, key=lambda row: row.image)  # So that the backbone sees each once.
        entries = self._form.entries((row.id for row in rows), model.best_labels(rows))
        write_json(path := folder / f"{rows[0].split}.json", entries)
        return path
