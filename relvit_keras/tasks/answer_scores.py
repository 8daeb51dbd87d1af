"""Accuracy of answers, beside what ignoring the image would get."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from relvit_keras.data.tables.records import Record
from relvit_keras.language.words import split_words


class BlindGuesser:
    """Answers from the training rows alone."""

    def __init__(self, training: Iterable[Record]) -> None:
        counts: dict[object, Counter[str]] = defaultdict(Counter)
        for row in training:
            for key in _likenesses(row):
                counts[key].update(row.credit)
        self._best = {
            key: max(sorted(count), key=count.__getitem__) for key, count in counts.items()
        }
        self.most_frequent = self._best[None]

    def guess(self, row: Record) -> str:
        """The most frequent answer to the same words, else to the same type, else of all."""
        return next(self._best[key] for key in _likenesses(row) if key in self._best)


def _likenesses(row: Record) -> tuple[object, ...]:
    return tuple(split_words(row.question or "")), row.question_type, None


def summarize_answers(
    rows: Sequence[Record], answers: Sequence[str], blind: BlindGuesser
) -> dict[str, Any]:
    """One split's scores, in percent. An accepted answer earns its score, by default 1."""
    pairs = list(zip(rows, answers, strict=True))
    by_type, by_answer = defaultdict(list), defaultdict(list)
    for pair in pairs:
        by_type[pair[0].question_type].append(pair)
        for label in pair[0].labels:
            by_answer[label].append(pair)

    def scores(pairs: list[tuple[Record, str]]) -> dict[str, Any]:
        return {
            "accuracy": _accuracy(pairs),
            "most_frequent": _accuracy([(row, blind.most_frequent) for row, _ in pairs]),
            "question_only": _accuracy([(row, blind.guess(row)) for row, _ in pairs]),
            "rows": len(pairs),
        }

    return scores(pairs) | {
        "per_type": {kind: scores(by_type[kind]) for kind in sorted(by_type) if kind},
        "per_class": {label: _accuracy(by_answer[label]) for label in sorted(by_answer)},
    }


def _accuracy(pairs: Sequence[tuple[Record, str]]) -> float:
    return 100 * sum(row.credit.get(answer, 0) for row, answer in pairs) / len(pairs)
