"""Average precision under the `sklearn` protocol."""

from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.metrics import average_precision_score

from relvit_keras.metrics.bootstrap import FEW_ROWS, Bootstrap


def average_precision(targets: ArrayLike, scores: ArrayLike) -> NDArray[np.float64]:
    """Compute each class's average precision, in percent.

    `targets` and `scores` both have the shape (rows, classes). A class with no positive row gets
    NaN.
    """
    targets, scores = np.asarray(targets, bool), np.asarray(scores)
    if targets.ndim != 2 or targets.shape != scores.shape:
        raise ValueError(f"need two (rows, classes) arrays; got {targets.shape} and {scores.shape}")
    return np.array(
        [
            100 * average_precision_score(truth, score) if truth.any() else np.nan
            for truth, score in zip(targets.T, scores.T, strict=True)
        ]
    )


def mean_average_precision(targets: ArrayLike, scores: ArrayLike) -> float:
    """The mean of `average_precision` over the classes that have a positive."""
    return float(np.nanmean(average_precision(targets, scores)))


def summarize(
    targets: NDArray[np.bool_],
    scores: NDArray[Any],
    labels: Sequence[str],
    bootstrap: Bootstrap,
    trained: Collection[str] = (),
) -> dict[str, Any]:
    """One split's scores. `chance` is the mAP of scores that ignore the image.

    Where some of its classes were `trained` on and some not, each kind has its own mean too.
    """
    positives = targets.sum(axis=0)
    scored, is_seen = positives > 0, np.array([label in trained for label in labels])
    precisions, shares = average_precision(targets, scores), 100 * positives / len(targets)

    totals: dict[bool, Any] = {True: 0, False: 0}  # Of the labels' changes, by `is_seen`.
    intervals = {}
    for i in np.flatnonzero(scored).tolist():
        changes = bootstrap.changes_in_precision(targets[:, i], scores[:, i])
        totals[is_seen[i]] += changes
        intervals[labels[i]] = bootstrap.interval(precisions[i], changes, targets[:, i])

    def means(columns: NDArray[np.bool_], total: Any) -> dict[str, Any]:
        if not columns.any():
            return {"map": None, "interval": None, "chance": None}
        score, rows = float(precisions[columns].mean()), targets.any(axis=1, where=columns)
        interval = bootstrap.interval(score, total / columns.sum(), rows)
        return {"map": score, "interval": interval, "chance": float(shares[columns].mean())}

    summary = means(scored, totals[True] + totals[False])
    if (seen := scored & is_seen).any() and (unseen := scored & ~is_seen).any():
        summary |= {"seen": means(seen, totals[True]), "unseen": means(unseen, totals[False])}
    return summary | {
        "protocol": "sklearn",
        "rows": len(targets),
        "per_class": dict(zip(intervals, precisions[scored].tolist(), strict=True)),
        "per_class_interval": intervals,
        "few_rows": list(compress(labels, scored & (positives < FEW_ROWS))),
        "no_positives": list(compress(labels, ~scored)),
    }
