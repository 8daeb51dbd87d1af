"""Choosing a run's thresholds, and the bias of its unseen labels, on its validation rows."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.data.tables.records import TRAIN, VAL, Record, Table, multi_hot
from relvit_keras.errors import InputError, some_of
from relvit_keras.metrics.zero_shot import bias_curve, zero_shot_scores
from relvit_keras.runs.contents import Contents
from relvit_keras.runs.evaluation import require_same_task, with_own_splits
from relvit_keras.runs.thresholds import offsets_from, require_target, store_thresholds


def calibrate(
    contents: Contents,
    table: Table | None,
    recall: float | None,
    precision: float | None,
    unseen_bias: bool,
) -> dict[str, Any]:
    require_target(recall, precision)
    contents.task.require_thresholds(contents.folder.path)
    rows, labels = _validation_rows(contents, table), contents.labels
    contents.source.require(table or contents.rows, rows)
    predictor = contents.predictor if table else contents.own_predictor
    predictor = replace(predictor, offsets=None)  # Without an earlier bias.
    outputs = contents.task.all_outputs(predictor, rows, "Calibrating")
    targets = multi_hot(rows, labels)
    bias = _fit_bias(contents, targets, outputs) if unseen_bias else None
    scores = predictor.scores(outputs + offsets_from(bias, labels) if bias else outputs)
    wanted = recall, precision, bias
    return store_thresholds(
        contents.folder, contents.model_sha256, labels, targets, scores, *wanted
    )


def _validation_rows(contents: Contents, table: Table | None) -> list[Record]:
    """Of another table that has none, the rows that name no split and are new to the run."""
    if table is None:
        return contents.rows.rows(VAL)
    require_same_task(contents, table)
    if not (placed := with_own_splits(contents, table, new_split="")).val_split:
        placed = with_own_splits(contents, table, new_split=VAL)
    rows = placed.rows(VAL)
    labels = {label for row in rows for label in row.labels}
    if labels.isdisjoint(contents.labels):
        raise InputError(f"{table.source}: no validation row has a label that the run knows")
    if unknown := sorted(labels.difference(contents.labels)):
        warnings.warn(
            f"{table.source}: the run has no label {some_of(unknown)}, so such rows count as "
            "negatives. If training read this table with flags, repeat them",
            stacklevel=4,
        )
    return rows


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
