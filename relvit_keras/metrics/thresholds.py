"""The score from which a label counts as present."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import precision_recall_curve


def choose_threshold(
    truth: NDArray[np.bool_],
    scores: NDArray[Any],
    recall: float | None = None,
    precision: float | None = None,
) -> dict[str, float]:
    """One class's `threshold`, with its `precision`, `recall` and `f1` in percent.

    It has the best F1; or the best precision at the wanted `recall`; or the best recall at the
    wanted `precision`, and failing that the best precision. Both are fractions. `truth` must hold a
    positive.
    """
    precisions, recalls, cuts = precision_recall_curve(truth, scores)
    precisions, recalls = precisions[:-1], recalls[:-1]  # The last point predicts nothing.
    f1 = 2 * precisions * recalls / np.maximum(precisions + recalls, 1e-12)
    if recall is not None:
        merits = [recalls >= recall, precisions, recalls]
    elif precision is not None:
        merits = [np.minimum(precisions, precision), recalls, precisions]
    else:
        merits = [f1, precisions]
    best = np.lexsort(merits[::-1])[-1]
    # Halfway to the next score down, so that another backend's rounding moves no row across it.
    below = cuts[best - 1] if best else 0.0
    return {
        "threshold": float((cuts[best] + below) / 2),
        "precision": float(100 * precisions[best]),
        "recall": float(100 * recalls[best]),
        "f1": float(100 * f1[best]),
    }
