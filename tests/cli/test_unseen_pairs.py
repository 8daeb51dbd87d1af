"""Choosing on pairs that are held out for validation."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

import relvit_keras as rk
from relvit_keras.report.plots import final_scores
from tests.cli.test_text_head import scores_of
from tests.helpers import SHORT_FLAGS, train
from tests.training.test_own_runs import served_scores


def labels_of(table, split):
    return {label for row in table.rows(split) for label in row.labels}


@pytest.mark.quick_on("tensorflow")
def test_validation_pairs_are_apart_from_the_tests_and_calibrate_a_bias(relvit, scenes, tmp_path):
    path = tmp_path / "split.jsonl"
    result = relvit(
        "split", scenes, "--out", path, "--pairs", "on:box", "--val-pairs", 0.17, "--json"
    )
    table = rk.data.load_table(path)
    trained, validated, tested = (labels_of(table, split) for split in ("train", "val", "test"))
    assert tested - trained == {"on:box"} and not table.made_val
    assert sorted(validated - trained) == result["validation"] and len(result["validation"]) == 2
    assert {part for label in trained for part in label.split(":")} == {
        part for label in table.labels for part in label.split(":")
    }

    run = rk.load_run(train(path, tmp_path / "run", *SHORT_FLAGS, "--aux", "none"))
    images = [row.image for row in table.rows("val")]
    before, plain = (
        run.evaluate()["val"]["zero_shot"],
        scores_of(run.predict(images, top=12), run.labels),
    )
    bias = run.calibrate(unseen_bias=True)["unseen_bias"]["bias"]
    after = run.evaluate()["val"]["zero_shot"]
    assert after["harmonic_mean"] == pytest.approx(before["best_harmonic_mean"])
    assert final_scores(run)["val"]["zero_shot"] == after
    assert bias and after["auc"] == pytest.approx(before["auc"])

    expected = softmax(
        np.log(plain) + [bias * (label not in trained) for label in run.labels], axis=1
    )
    np.testing.assert_allclose(
        scores_of(run.predict(images, top=12), run.labels), expected, atol=1e-5
    )
    files = [Path(image).read_bytes() for image in images]
    np.testing.assert_allclose(
        served_scores(run.export(tmp_path / "served"), image_bytes=files), expected, atol=1e-4
    )

    assert f"gain {bias:+.2f}" in relvit("calibrate", tmp_path / "run", "--unseen-bias")
    assert "harmonic mean" in relvit("evaluate", tmp_path / "run")
    relvit("calibrate", tmp_path / "run")
    np.testing.assert_allclose(scores_of(run.predict(images, top=12), run.labels), plain)


def test_a_bias_needs_unseen_labels_among_the_validation_rows(relvit, photo_run):
    assert "split --val-pairs" in relvit("calibrate", photo_run, "--unseen-bias", status=1)
