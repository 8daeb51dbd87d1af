"""A run's scores: on its own rows, on another table, and by a benchmark's rules."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from relvit_keras.data.tables.records import TEST, TRAIN, OutOfFold, Record, Table
from relvit_keras.datasets.benchmark import Benchmark, unanswered
from relvit_keras.datasets.scorer import scorer_of
from relvit_keras.errors import InputError, counted
from relvit_keras.tasks.questions import require_scorable
from relvit_keras.tasks.sources import Source
from relvit_keras.tasks.tables import task_of

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run


class Placed(NamedTuple):
    """A table in which each row that a run has trained on is `train`.

    Attributes:
        left_out: For each split, how many rows it lost by that.
    """

    table: Table
    left_out: Counter[str]


def evaluate(run: "Run", other: Table | None) -> dict[str, dict[str, Any]]:
    if other:
        require_same_task(run, other)
        run.source.require(other, other.records)
        table, left_out = with_own_splits(run, other, new_split=TEST)
    else:
        table, left_out = run.scored_rows, _lost(run.rows, run.unseen_rows.records, TEST)
    splits = [split for split in table.splits if split != TRAIN]
    if total := left_out.total():
        subject = f"{table.source}: {counted(total, 'row')} that the model was trained on"
        if not splits:
            raise InputError(f"{subject}, and no others: a score of those would mean nothing")
        warnings.warn(f"{subject} {'is' if total == 1 else 'are'} left out", stacklevel=3)
    return {
        split: score_split(run, table, split, is_own=not other) | {"left_out": left_out[split]}
        for split in splits or [TRAIN]
    }


def score_split(run: "Run", table: Table, split: str, is_own: bool = True) -> dict[str, Any]:
    rows = table.rows(split)
    if is_own:
        run.require_unchanged(rows)
    else:
        require_scorable(run, table.source, rows)
    unknown = {label for row in rows for label in row.labels} - set(run.labels)
    scores = run.task.score(run, rows, run.own_source if is_own else run.source, f"Scoring {split}")
    if isinstance(rows[0], OutOfFold):
        scores["folds"] = run.folds.count
    return scores | {"unknown_labels": sorted(unknown)}


def require_same_task(run: "Run", table: Table) -> None:
    if task_of(table) is not run.task:
        raise run.refusal(f", and {table.source} is of the other kind")


def with_own_splits(run: "Run", table: Table, new_split: str) -> Placed:
    """Put each row that is `train` or has no split where this run had it, or in `new_split`."""
    identities, records = run.source.found(table), []
    for row in table.records:
        known = run.lineage.split_of(row, identities.get(row.image, ""))
        is_free = known == TRAIN or row.split in ("", TRAIN)
        records.append(replace(row, split=(is_free and known) or row.split or new_split))
    placed = run.folds.added_to(Table(table.source, tuple(records)), identities)
    lost = _lost(table, records, new_split)
    if len(placed) > len(table):  # Those that name no split are back, as validation rows.
        back = {row.image for row in placed.records[len(table) :]}
        lost[new_split] -= sum(not row.split and row.image in back for row in table.records)
    return Placed(placed, lost)


def _lost(table: Table, records: Sequence[Record], new_split: str) -> Counter[str]:
    moves = zip(table.records, records, strict=True)
    return Counter(old.split or new_split for old, new in moves if old.split != TRAIN == new.split)


def score_benchmark(run: "Run", benchmark: Benchmark) -> dict[str, dict[str, Any]]:
    results = {}
    for split in benchmark.annotations:
        rows = benchmark.rows(split)
        path = _write_predictions(run, run.source, benchmark, rows)
        scores = scorer_of(benchmark.scorer).score_split(benchmark, split, path)
        results[split] = {"rows": len(rows)} | scores
    return results


def write_submissions(run: "Run", benchmark: Benchmark) -> list[Path]:
    table = unanswered(benchmark)
    sources = {split: run.source.for_split(table.source, split) for split in table.splits}
    for split, source in sources.items():
        source.require(table, table.rows(split))
    return [
        _write_predictions(run, source, benchmark, table.rows(split))
        for split, source in sources.items()
    ]


def _write_predictions(
    run: "Run", source: Source, benchmark: Benchmark, rows: Sequence[Record]
) -> Path:
    require_same_task(run, benchmark)
    run.folder.predictions.mkdir(exist_ok=True)
    model = _Model(run, source, f"Predicting {rows[0].split}")
    return scorer_of(benchmark.scorer).write(model, benchmark, rows, run.folder.predictions)


@dataclass(frozen=True)
class _Model:
    """What a `Scorer` asks for predictions."""

    run: "Run"
    source: Source
    title: str

    def outputs(self, rows: Sequence[Record], labels: Sequence[str]) -> NDArray[Any]:
        if self.run.labels != list(labels):
            path = self.run.folder.path
            raise InputError(
                f"{path}: its labels are not the benchmark's, in the benchmark's order"
            )
        return self.run.ranks(self.run.task.all_outputs(self.run, rows, self.source, self.title))

    def best_labels(self, rows: Sequence[Record]) -> list[str]:
        return self.run.task.best_labels(self.run, rows, self.source, self.title)
