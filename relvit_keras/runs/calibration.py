"""Choosing a run's thresholds, and the bias of its unseen labels, on its validation rows."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.data.tables.records import TRAIN, VAL, multi_hot
from relvit_keras.errors import InputError
from relvit_keras.metrics.zero_shot import bias_curve, zero_shot_scores
from relvit_keras.runs.contents import Contents
from relvit_keras.runs.thresholds import offsets_from, require_target, store_thresholds


def calibrate(
    contents: Contents, recall: float | None, precision: float | None, unseen_bias: bool
) -> dict[str, Any]:
    require_target(recall, precision)
    contents.task.require_thresholds(contents.folder.path)
    rows, labels = contents.rows.rows(VAL), contents.labels
    contents.source.require(contents.rows, rows)
    predictor = replace(contents.own_predictor, offsets=None)  # Without an earlier bias.
    outputs = contents.task.all_outputs(predictor, rows, "Calibrating")
    targets = multi_hot(rows, labels)
    bias = _fit_bias(contents, targets, outputs) if unseen_bias else None
    scores = predictor.scores(outputs + offsets_from(bias, labels) if bias else outputs)
    return store_thresholds(contents.folder, labels, targets, scores, recall, precision, bias)


def _fit_bias(
    contents: Contents, targets: NDArray[np.bool_], logits: NDArray[Any]
) -> dict[str, Any]:
    path = contents.folder.path
    if contents.facts.activation == "none":
        raise InputError(
            f"a bias is added to logits, and the model of {path} returns probabilities"
        )
    seen = sorted({label for row in contents.rows.rows(TRAIN) for label in row.labels})
    if not (curve := bias_curve(targets, logits, np.isin(contents.labels, seen))):
        raise InputError(
            f"{path}: its val rows need some labels that training has, and some that it lacks. "
            "Train on a table from: relvit split --val-pairs 0.1"
        )
    scores = zero_shot_scores(curve)
    means = {"before": scores["harmonic_mean"], "after": scores["best_harmonic_mean"]}
    return {"bias": curve.best_bias, **means, "seen": seen}
