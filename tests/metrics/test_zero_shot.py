import numpy as np
import pytest

from relvit_keras.metrics.bootstrap import Bootstrap
from relvit_keras.metrics.zero_shot import bias_curve, zero_shot_scores

IS_SEEN = np.array([True, True, False, True, False])


def accuracies(targets, logits, bias):
    """By trying it."""
    right = targets[np.arange(len(targets)), (logits + bias * ~IS_SEEN).argmax(axis=1)]
    unseen = targets[:, ~IS_SEEN].any(axis=1)
    return 100 * right[targets.any(axis=1) & ~unseen].mean(), 100 * right[unseen].mean()


@pytest.mark.parametrize("seed", range(3))
def test_the_curve_is_what_each_bias_would_give(seed):
    rng = np.random.default_rng(seed)
    targets = rng.random((60, 5)) < 0.25
    logits = rng.normal(size=(60, 5)) + 2 * targets + 1.5 * IS_SEEN
    curve = bias_curve(targets, logits, IS_SEEN)
    tried = [accuracies(targets, logits, bias) for bias in curve.biases]
    np.testing.assert_allclose(
        np.transpose(tried), [kind.accuracies(curve.biases) for kind in curve.kinds]
    )

    scores = zero_shot_scores(curve)
    assert (scores["seen_top1"], scores["unseen_top1"]) == pytest.approx(
        accuracies(targets, logits, 0)
    )
    means = [
        2 * a * b / (a + b)
        for a, b in (accuracies(targets, logits, x) for x in np.linspace(-9, 9, 9001))
    ]
    assert scores["best_harmonic_mean"] == pytest.approx(max(means))
    seen, unseen = accuracies(targets, logits, curve.best_bias)
    assert 2 * seen * unseen / (seen + unseen) == pytest.approx(max(means))


def test_the_area_of_a_curve_drawn_by_hand():
    # Rows turn to the unseen label in this order: unseen, seen, unseen, seen.
    targets, logits = (
        np.eye(2, dtype=bool)[[1, 0, 1, 0]],
        np.array([[1.0, 0], [2, 0], [3, 0], [4, 0]]),
    )
    scores = zero_shot_scores(bias_curve(targets, logits, np.array([True, False])))
    assert (scores["auc"], scores["harmonic_mean"]) == (75, 0)
    assert bias_curve(targets, logits, np.array([True, True])) is None


def test_each_interval_mostly_holds_the_score_of_many_more_rows():
    rng = np.random.default_rng(0)

    def scores(rows, bootstrap=None):
        targets = np.eye(5, dtype=bool)[rng.integers(5, size=rows)]
        logits = rng.normal(size=(rows, 5)) + 2 * targets + IS_SEEN
        return zero_shot_scores(bias_curve(targets, logits, IS_SEEN), bootstrap)

    truth, draws = scores(30_000), [scores(300, Bootstrap(range(300))) for _ in range(20)]
    for key in ("seen_top1", "unseen_top1", "harmonic_mean", "best_harmonic_mean", "auc"):
        low, high = np.transpose([draw[f"{key}_interval"] for draw in draws])
        assert np.sum((low <= truth[key]) & (truth[key] <= high)) >= 16, key
        assert np.mean(high - low) < 6 * np.std([draw[key] for draw in draws]), key
