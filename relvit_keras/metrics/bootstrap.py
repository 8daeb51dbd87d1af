"""How far a score would move on other rows of the same kind: a 95% interval.

Each resample is a random half of the rows. A half's score differs from the whole's as much as the
whole's differs from the truth, in spread and in bias. The bias matters: with a few rows a label,
average precision comes out several points too high, and drawing with replacement hides that.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

FEW_ROWS = 10  # A label's own score says little if it has fewer.
_RESAMPLES = 1000
# These two bound the work. Units that are drawn together, or near scores that share a rank, leave
# the spread as it is.
_MOST_SLOTS = 2000
_MOST_RANKS = 200


class Bootstrap:
    """Resamples of some rows. `units` names each row's, and the rows of a unit stay together."""

    def __init__(self, units: Sequence[Hashable]) -> None:
        numbers = {unit: number for number, unit in enumerate(dict.fromkeys(units))}
        rng = np.random.default_rng(0)
        self._units = np.array([numbers[unit] for unit in units])
        self._slots = rng.permutation(len(numbers))[self._units] % _MOST_SLOTS
        halves = rng.random((min(len(numbers), _MOST_SLOTS), _RESAMPLES), np.float32) < 0.5
        self._drawn = np.insert(halves, 0, True, axis=1).astype(np.float32)  # First, the whole.
        self._prior = rng.gamma(0.5, size=(2, _RESAMPLES))

    def of_mean(self, percents: ArrayLike, rows: Any = slice(None)) -> list[float]:
        """The interval of the mean of `percents`, which has a value for each of `rows`."""
        values = np.asarray(percents, float)
        return self.interval(values.mean(), self.changes_in_mean(values, rows), rows)

    def changes_in_mean(self, values: NDArray[Any], rows: Any) -> NDArray[Any]:
        slots = self._slots[rows]
        totals, counts = (np.bincount(slots, x, len(self._drawn)) for x in (values, None))
        used = np.flatnonzero(counts)
        return _changes(totals[used] @ self._drawn[used], counts[used] @ self._drawn[used])

    def changes_in_precision(self, truth: NDArray[np.bool_], scores: NDArray[Any]) -> NDArray[Any]:
        """How far each resample moves one label's average precision, in points."""
        cuts = np.unique(-scores[truth])
        cuts = cuts[:: -(len(cuts) // _MOST_RANKS + 1)][::-1]
        ranks = np.searchsorted(cuts, -scores)

        def drawn_by_rank(rows: NDArray[np.bool_]) -> NDArray[Any]:
            cells = np.ones(rows.sum(), np.float32), (ranks[rows], self._slots[rows])
            return scipy.sparse.csr_array(cells, (len(cuts), len(self._drawn))) @ self._drawn

        right, claimed = drawn_by_rank(truth), drawn_by_rank(ranks < len(cuts))
        precisions = right.cumsum(axis=0) / claimed.cumsum(axis=0).clip(1)
        return _changes(100 * (right * precisions).sum(axis=0), right.sum(axis=0))

    def interval(self, score: float, changes: NDArray[Any], rows: Any = slice(None)) -> list[float]:
        """Of a score in percent that rests on `rows`, from how far each resample moves it."""
        unbiased = score - changes.mean()
        likely = unbiased + changes - changes.mean()
        # Half a wrong row and half a right one, as Jeffreys has it, so that few rows are not sure.
        count, (wrong, right) = len(np.unique(self._units[rows])), self._prior
        likely = (count * likely + 100 * right) / (count + wrong + right)
        low, high = np.quantile(likely, [0.025, 0.975])
        return [float(np.clip(low, 0, score)), float(np.clip(high, score, 100))]


def _changes(totals: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
    """Of each half's mean from the whole's. A half that has none of the rows changes nothing."""
    means = totals / counts.clip(1)
    return np.where(counts[1:] > 0, means[1:] - means[0], 0)
