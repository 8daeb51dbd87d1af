import json

import keras
import numpy as np
import pytest
from scipy.special import softmax

from relvit_keras.metrics import MeanAveragePrecision, average_precision, mean_average_precision
from relvit_keras.metrics.bootstrap import Bootstrap
from relvit_keras.metrics.exact import summarize
from relvit_keras.models import InteractionClassifier
from tests.helpers import to_numpy

# Class 0 has its positives first and third, class 1 has none, and class 2 has one, second.
TARGETS = np.array([[1, 0, 0], [0, 0, 1], [1, 0, 0], [0, 0, 0]], bool)
SCORES = np.tile(np.float32([[3], [2], [1], [0]]), 3)


def test_worked_example():
    np.testing.assert_allclose(average_precision(TARGETS, SCORES), [250 / 3, np.nan, 50])
    assert mean_average_precision(TARGETS, SCORES) == pytest.approx(200 / 3)
    assert float(MeanAveragePrecision(3)(TARGETS, SCORES)) == pytest.approx(200 / 3)


def test_summary_names_what_it_leaves_out():
    summary = summarize(TARGETS, SCORES, ["a", "b", "c"], Bootstrap(range(len(TARGETS))))
    assert summary["no_positives"] == ["b"]
    assert summary["per_class"] == pytest.approx({"a": 250 / 3, "c": 50})
    assert summary["chance"] == pytest.approx(mean_average_precision(TARGETS, 0 * SCORES))
    rest = Bootstrap(range(3, len(TARGETS)))
    assert summarize(TARGETS[3:], SCORES[3:], ["a", "b", "c"], rest)["map"] is None


@pytest.mark.slow_on("jax")
def test_streaming_follows_the_exact_value():
    rng = np.random.default_rng(0)
    targets = rng.random((600, 20)) < 0.05
    logits = (rng.normal(-6, 3, targets.shape) + 7 * targets).astype("float32")
    metric = MeanAveragePrecision.from_config(MeanAveragePrecision(20).get_config())
    metric.update_state(~targets, logits)
    metric.reset_state()
    for rows in np.split(np.arange(600), 6):
        metric.update_state(targets[rows], logits[rows])
    assert float(metric.result()) == pytest.approx(mean_average_precision(targets, logits), abs=0.1)


def test_streaming_weighs_rows():
    result = MeanAveragePrecision(3)(TARGETS, SCORES, sample_weight=np.float32([0, 1, 1, 1]))
    assert float(result) == pytest.approx(mean_average_precision(TARGETS[1:], SCORES[1:]))


def test_equals_the_reference_on_hico(test_data):
    hico = json.loads((test_data / "data/hico/instances_test2015.json").read_text())
    positive = np.zeros((len(hico["annotation"]), 600), bool)
    for row, annotation in zip(positive, hico["annotation"], strict=True):
        row[annotation["hoi"]] = True
    scores = np.random.RandomState(1).standard_normal(positive.shape) + 2.5 * positive
    kept = positive.any(axis=1)
    expected = json.loads((test_data / "reference/scores.json").read_text())["hico"]["sklearn"]
    actual = mean_average_precision(positive[kept], scores[kept])
    assert actual == pytest.approx(expected["map"], abs=1e-3)


@pytest.mark.parametrize("activation", ["softmax", "none"])
def test_the_metric_ranks_by_the_scores(activation):
    rng = np.random.default_rng(0)
    targets = np.eye(4)[rng.integers(4, size=200)]
    # Each row's own offset changes the logits' order across rows, and not the softmax's.
    logits = (2 * targets + rng.normal(size=(200, 4)) + 9 * rng.normal(size=(200, 1))).astype(
        "float32"
    )
    scores = softmax(logits, axis=1)
    metric = MeanAveragePrecision(4, activation=activation)
    metric.update_state(targets, logits if activation == "softmax" else scores)
    assert float(metric.result()) == pytest.approx(mean_average_precision(targets, scores), abs=0.2)


@pytest.mark.slow_on("jax")
def test_with_many_classes_it_is_read_once_an_epoch():
    rng, classes = np.random.default_rng(0), 1200
    targets = np.float32(rng.random((24, classes)) < 0.1)
    features = np.float32(rng.normal(size=(24, 4)))
    backbone = keras.Sequential([keras.Input((2, 2, 3)), keras.layers.Dense(4)])
    model = InteractionClassifier(backbone, list(map(str, range(classes))))
    model.build({"features": (None, 4)})
    model.scorer.dense.kernel.assign(rng.normal(size=(4, classes)))
    backbone.trainable = False
    plain, weighted = ([MeanAveragePrecision(classes, name)] for name in ("map", "weighted"))
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=plain, weighted_metrics=weighted)
    inputs, batches = {"features": features}, []
    logits = to_numpy(model(inputs))
    whole, sampled = (
        float(MeanAveragePrecision(classes // n)(targets[:, ::n], logits[:, ::n])) for n in (1, 5)
    )
    assert abs(whole - sampled) > 0.1

    watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: batches.append(logs))
    options = {"validation_data": (inputs, targets), "callbacks": [watch], "verbose": 0}
    history = model.fit(inputs, targets, 8, epochs=2, **options).history
    assert history["map"] == pytest.approx([sampled] * 2, abs=0.01)
    assert history["val_weighted"] == history["val_map"] == pytest.approx([whole] * 2, abs=0.01)
    assert {key for logs in batches for key in logs} == {"loss"}
    model.reset_metrics()
    assert model.test_on_batch(inputs, targets)[1] == pytest.approx(whole, abs=0.01)


def test_its_state_stays_small_at_the_most_classes():
    metric = MeanAveragePrecision(50_000)
    assert np.prod(metric.counts.shape) * 4 < 140e6
    metric.update_state(*(np.pad(x, [(0, 0), (0, 49_997)]) for x in (TARGETS * 1.0, SCORES)))
    assert metric._final_result() == pytest.approx(200 / 3)
