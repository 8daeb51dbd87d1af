"""The intervals, against textbook ones and against scores whose true value is known."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score

from relvit_keras.metrics.bootstrap import Bootstrap
from relvit_keras.metrics.exact import mean_average_precision, summarize

pytestmark = pytest.mark.quick_on("torch")  # No backend takes part.


@pytest.mark.parametrize(("right", "rows"), [(17, 17), (0, 17), (70, 100), (9000, 10_000)])
def test_an_accuracys_is_jeffreys(right, rows):
    low, high = Bootstrap(range(rows)).of_mean(100.0 * (np.arange(rows) < right))
    expected = 100 * stats.beta(right + 0.5, rows - right + 0.5).ppf([0.025, 0.975])
    assert [low, high] == pytest.approx(expected, abs=0.15 * np.ptp(expected))
    assert low <= 100 * right / rows <= high


def test_copies_in_one_group_make_it_no_narrower():
    hits = 100.0 * (np.arange(40) % 3 > 0)
    alone, copies = Bootstrap(range(40)).of_mean(hits), hits.repeat(9)
    assert Bootstrap(np.arange(40).repeat(9).tolist()).of_mean(copies) == pytest.approx(alone)
    assert np.ptp(Bootstrap(range(360)).of_mean(copies)) < np.ptp(alone) / 2


@pytest.mark.parametrize(("rows", "tolerance"), [(60, 1e-3), (3000, 0.3)])
def test_a_resample_is_the_average_precision_of_half_the_rows(rows, tolerance):
    rng = np.random.default_rng(0)
    truth = rng.random(rows) < 0.3
    scores = (truth + rng.normal(size=rows)).round(1 if rows < 100 else 6)  # Ties, or many ranks.
    bootstrap = Bootstrap(range(rows))
    whole, *halves = [
        100 * average_precision_score(truth[drawn], scores[drawn])
        for drawn in bootstrap._drawn[bootstrap._slots, :6].T.astype(bool)
    ]
    found = bootstrap.changes_in_precision(truth, scores)[:5]
    assert found == pytest.approx(np.subtract(halves, whole), abs=tolerance)


@pytest.mark.parametrize("count", [5, 30])
def test_an_maps_holds_the_score_on_many_more_rows(count):
    rng, labels = np.random.default_rng(0), list(map(str, range(count)))

    def draw(rows):
        targets = np.eye(count, dtype=bool)[np.arange(rows) % count]
        return targets, 2 * targets + rng.normal(size=targets.shape)

    truth, bootstrap = mean_average_precision(*draw(10_000)), Bootstrap(range(150))
    found = [summarize(*draw(150), labels, bootstrap)["interval"] for _ in range(20)]
    assert sum(low <= truth <= high for low, high in found) >= 16
    assert np.ptp(found, axis=1).max() < 20


def test_each_kind_of_label_has_its_own_and_a_rare_label_is_marked():
    targets = np.eye(3, dtype=bool)[[0] * 20 + [1] * 20 + [2] * 4]
    scores = targets + np.random.default_rng(0).normal(size=targets.shape) * [0, 0, 3]
    found = summarize(targets, scores, list("abc"), Bootstrap(range(44)), trained="ab")
    assert found["few_rows"] == ["c"]
    assert found["unseen"]["interval"] == pytest.approx(found["per_class_interval"]["c"])
    assert found["unseen"]["interval"][1] < 90 < found["seen"]["interval"][0] < 100
