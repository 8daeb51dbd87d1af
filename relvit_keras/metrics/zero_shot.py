"""Top-1 accuracy on seen and on unseen labels, as a bias is added to the unseen labels' logits.

A model that trained on the seen labels favours them, so papers on compositional zero-shot learning
report the whole curve (Chao et al., ECCV 2016; Purushwalkam et al., ICCV 2019).
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relvit_keras.metrics.bootstrap import Bootstrap

_BIASES_RESAMPLED = 50


class _Rows(NamedTuple):
    """The seen rows or the unseen ones.

    Attributes:
        turns: Past this bias, a row's best label changes from a seen one to an unseen one.
        before: Whether the first of those is right, as `after` is for the second.
    """

    places: NDArray[np.intp]
    turns: NDArray[np.float64]
    before: NDArray[np.bool_]
    after: NDArray[np.bool_]

    def accuracies(self, biases: NDArray[np.float64]) -> NDArray[np.float64]:
        order = np.argsort(self.turns)
        gains = np.r_[0, np.cumsum(self.after[order].astype(int) - self.before[order])]
        right = self.before.sum() + gains[np.searchsorted(self.turns[order], biases)]
        return 100 * right / len(order)

    def resampled(self, biases: NDArray[np.float64], bootstrap: Bootstrap) -> NDArray[np.float64]:
        """The same in each resample, after the whole's: (biases, 1 + resamples)."""
        percents = (100.0 * np.where(self.turns < x, self.after, self.before) for x in biases)
        return np.array(
            [x.mean() + np.r_[0, bootstrap.changes_in_mean(x, self.places)] for x in percents]
        )


class Curve(NamedTuple):
    """Each bias that gives other predictions than the last, and the seen and the unseen rows."""

    biases: NDArray[np.float64]
    kinds: tuple[_Rows, _Rows]

    @property
    def best_bias(self) -> float:
        """For the harmonic mean. Of several, the nearest to 0."""
        means = harmonic_mean(*(kind.accuracies(self.biases) for kind in self.kinds))
        return float(min(self.biases[means == means.max()], key=abs))


def bias_curve(
    targets: NDArray[np.bool_], logits: NDArray[Any], is_seen: NDArray[np.bool_]
) -> Curve | None:
    """A row is unseen if any of its labels is. None unless there are rows of both kinds."""
    of_unseen = targets.any(axis=1, where=~is_seen)
    kinds = targets.any(axis=1) & ~of_unseen, of_unseen
    if not all(kind.any() for kind in kinds):
        return None
    rows = np.arange(len(targets))
    ours, others = (
        np.array([columns[row[columns].argmax()] for row in logits])  # With no copy of them all.
        for columns in (np.flatnonzero(is_seen), np.flatnonzero(~is_seen))
    )
    turns = logits[rows, ours].astype(float) - logits[rows, others]
    steps = np.unique(turns)
    biases = np.r_[steps[0] - 1, (steps[:-1] + steps[1:]) / 2, steps[-1] + 1]
    columns: tuple[Any, ...] = rows, turns, targets[rows, ours], targets[rows, others]
    seen, unseen = (_Rows(*(column[kind] for column in columns)) for kind in kinds)
    return Curve(biases, (seen, unseen))


def harmonic_mean(seen: Any, unseen: Any) -> Any:
    return 2 * seen * unseen / np.maximum(seen + unseen, 1e-12)


def zero_shot_scores(curve: Curve, bootstrap: Bootstrap | None = None) -> dict[str, Any]:
    """With a `bootstrap`, each has its interval."""
    exact = _scores(*(kind.accuracies(np.r_[0, curve.biases]) for kind in curve.kinds))
    scores: dict[str, Any] = {key: float(score) for key, score in exact.items()}
    seen, unseen = (kind.places for kind in curve.kinds)
    if bootstrap:
        some = np.r_[0, np.quantile(curve.biases, np.linspace(0, 1, _BIASES_RESAMPLED))]
        for key, found in _scores(*(x.resampled(some, bootstrap) for x in curve.kinds)).items():
            rows = {"seen_top1": seen, "unseen_top1": unseen}.get(key, np.r_[seen, unseen])
            scores[f"{key}_interval"] = bootstrap.interval(scores[key], found[1:] - found[0], rows)
    return scores | {"seen_rows": len(seen), "unseen_rows": len(unseen)}


def _scores(seen: NDArray[Any], unseen: NDArray[Any]) -> dict[str, Any]:
    """From the accuracies at no bias, and then at rising ones."""
    means = harmonic_mean(seen, unseen)
    return {
        "seen_top1": seen[0],
        "unseen_top1": unseen[0],
        "harmonic_mean": means[0],
        "best_harmonic_mean": means.max(axis=0),
        "auc": np.trapezoid(unseen[1:], -seen[1:], axis=0) / 100,
    }
