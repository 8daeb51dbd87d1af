"""`thresholds.json`: a run's thresholds and the bias of its unseen labels, chosen on validation."""

import warnings
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.choices import DEFAULT_THRESHOLD
from relvit_keras.data.images import digest
from relvit_keras.data.tables.records import TRAIN, VAL, Record, Table, multi_hot
from relvit_keras.errors import InputError, some_of
from relvit_keras.files import read_json, write_json
from relvit_keras.metrics.bootstrap import FEW_ROWS, Bootstrap
from relvit_keras.metrics.thresholds import (
    OWN_THRESHOLD_FROM,
    Thresholds,
    choose_threshold,
    even_odds,
    shared_threshold,
)
from relvit_keras.metrics.zero_shot import bias_curve, zero_shot_scores
from relvit_keras.runs.evaluation import require_same_task, with_own_splits
from relvit_keras.runs.prediction import as_scores

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run


def calibrate(
    run: "Run",
    table: Table | None = None,
    recall: float | None = None,
    precision: float | None = None,
    unseen_bias: bool = False,
) -> dict[str, Any]:
    require_target(recall, precision)
    if not run.task.has_thresholds:
        raise InputError(f"{run.folder.path} answers questions, which needs no thresholds")
    if name := run.folder.hub_name:
        raise InputError(
            f"{name} can't be changed. Make a copy with `relvit pack`, and calibrate it"
        )
    rows = _validation_rows(run, table)
    if table:
        run.source.require(table, rows)
    else:
        run.require_unchanged(rows)
    source = run.source if table else run.own_source
    outputs = run.task.all_outputs(run, rows, source, "Calibrating")
    targets = multi_hot(rows, run.labels)
    bias = _fit_bias(run, targets, outputs) if unseen_bias else None
    offsets = _offsets_from(bias, run.labels) if bias else 0
    for row in outputs:  # In place, as there may be billions.
        row[:] = as_scores(row.astype(float) + offsets, run.activation)
    report = _choose(run, targets, outputs, recall, precision, Bootstrap([x.unit for x in rows]))
    report |= {"unseen_bias": bias} if bias else {}
    if run.model_sha256 != digest(str(run.folder.model)):
        raise InputError(
            f"{run.folder.path}: training has saved a better model since this one was opened, so "
            "nothing is stored. Calibrate again once it has finished"
        )
    write_json(run.folder.thresholds, {"model_sha256": run.model_sha256, **report})
    return report


def calibrate_unless_done(run: "Run") -> None:
    """As training ends. Thresholds that were chosen for this very model stay."""
    if run.task.has_thresholds and run.scored_rows.val_split and not _stored(run):
        calibrate(run)


def _validation_rows(run: "Run", table: Table | None) -> list[Record]:
    """Of another table that has none, the rows that name no split and are new to the run."""
    if table is None:
        return run.scored_rows.rows(VAL)
    require_same_task(run, table)
    if not (placed := with_own_splits(run, table, new_split="").table).val_split:
        placed = with_own_splits(run, table, new_split=VAL).table
    rows = placed.rows(VAL)
    labels = {label for row in rows for label in row.labels}
    if labels.isdisjoint(run.labels):
        raise InputError(f"{table.source}: no validation row has a label that the run knows")
    if unknown := sorted(labels.difference(run.labels)):
        warnings.warn(
            f"{table.source}: the run has no label {some_of(unknown)}, so such rows count as "
            "negatives. If training read this table with flags, repeat them",
            stacklevel=4,
        )
    return rows


def _fit_bias(run: "Run", targets: NDArray[np.bool_], logits: NDArray[Any]) -> dict[str, Any]:
    path = run.folder.path
    if run.activation == "none":
        raise InputError(
            f"a bias is added to logits, and the model of {path} returns probabilities"
        )
    seen = sorted(run.trained_labels)
    if not (curve := bias_curve(targets, logits, np.isin(run.labels, seen))):
        raise InputError(
            f"{path}: its val rows need some labels that training has, and some that it lacks. "
            "Train on a table from: relvit split --val-pairs 0.1"
        )
    scores = zero_shot_scores(curve)
    means = {"before": scores["harmonic_mean"], "after": scores["best_harmonic_mean"]}
    return {"bias": curve.best_bias, **means, "seen": seen}


def require_target(recall: float | None, precision: float | None) -> None:
    if recall is not None and precision is not None:
        raise InputError("give a recall or a precision, not both")
    for name, value in {"recall": recall, "precision": precision}.items():
        if value is not None and not 0 < value <= 1:
            raise InputError(
                f"{name} is a fraction above 0 and up to 1, such as 0.9; got {value:g}"
            )


def _choose(
    run: "Run",
    targets: NDArray[np.bool_],
    scores: NDArray[Any],
    recall: float | None,
    precision: float | None,
    bootstrap: Bootstrap,
) -> dict[str, Any]:
    counts = [*_labels_of_training_rows(run), *targets.sum(axis=1).tolist()]
    is_for_f1, prior = not (recall or precision), _prior(run, counts)
    # Where each image has one label, a softmax's best guess is its answer.
    is_settled = is_for_f1 and run.activation == "softmax" and set(counts) == {1}
    positives = targets.sum(axis=0)
    shares = (positives < OWN_THRESHOLD_FROM) | is_settled
    pool = (
        shares
        if positives[shares].sum() >= OWN_THRESHOLD_FROM and not shares.all()
        else slice(None)
    )
    shared = prior
    if not is_settled:
        shared = shared_threshold(targets[:, pool], scores[:, pool], prior, recall, precision)
    values = [
        shared if is_shared else choose_threshold(truth, column, recall, precision)["threshold"]
        for is_shared, truth, column in zip(shares, targets.T, scores.T, strict=True)
    ]
    thresholds = Thresholds(values, top_is_present=is_for_f1 and min(counts) > 0)
    present = thresholds.present(scores)
    tallies = zip(values, positives, present.sum(axis=0), (present & targets).sum(0), strict=True)
    classes = {label: _figures(*tally) for label, tally in zip(run.labels, tallies, strict=True)}
    for column in np.flatnonzero(positives >= FEW_ROWS):
        claims, truth = present[:, column], targets[:, column]
        found = classes[run.labels[column]]
        found["recall_interval"] = bootstrap.of_mean(100 * claims[truth], truth)
        if claims.any():
            found["precision_interval"] = bootstrap.of_mean(100 * truth[claims], claims)
    return {
        "wanted": {"recall": recall, "precision": precision},
        "rows": len(targets),
        "classes": classes,
        "top_is_present": thresholds.top_is_present,
        "shared": {"threshold": shared, "labels": np.compress(shares, run.labels).tolist()},
        "no_positives": [label for label, found in classes.items() if not found["positives"]],
        "out_of_reach": [
            label
            for label, found in classes.items()
            if precision and found["positives"] and found["precision"] < 100 * precision
        ],
    }


def _figures(threshold: float, positives: int, claimed: int, right: int) -> dict[str, Any]:
    wholes = {"precision": max(claimed, 1), "recall": positives, "f1": (claimed + positives) / 2}
    shares = {name: float(100 * right / n) if positives else None for name, n in wholes.items()}
    return {"threshold": threshold, **shares, "positives": int(positives)}


def _labels_of_training_rows(run: "Run") -> list[int]:
    if not run.folder.rows.exists():
        return []
    return [len(row.labels) for row in run.rows.records if row.split == TRAIN]


def _prior(run: "Run", counts: Sequence[int]) -> float:
    """The score that the loss makes of even odds. `counts` are of the labels of each row."""
    activation = run.manifest.model.activation
    if activation == "softmax":  # A row's labels share its scores.
        return DEFAULT_THRESHOLD / fmean([count for count in counts if count] or [1])
    # The first release did not name its loss, and had no other.
    is_weighted = run.manifest.trusted or run.manifest.model.loss == "InteractionLoss"
    return even_odds(run.settings.pos_weight if is_weighted else 1)


def _offsets_from(unseen_bias: Mapping[str, Any], labels: Sequence[str]) -> NDArray[np.float64]:
    """What is added to each label's logit."""
    return np.where(np.isin(labels, unseen_bias["seen"]), 0, float(unseen_bias["bias"]))


def read_offsets(run: "Run") -> NDArray[np.float64] | None:
    """For the labels and their rivals. None unless the model has been calibrated with a bias."""
    if not (bias := _stored(run).get("unseen_bias")):
        return None
    try:
        return _offsets_from(bias, [*run.labels, *run.rivals])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{run.folder.thresholds}: its unseen_bias is not whole") from error


def read_thresholds(run: "Run") -> Thresholds:
    """Those that are stored for the run's model, or else what follows from its loss."""
    has_own_labels = set(run.labels) == set(run.manifest.labels)  # Else the best may be another.
    if not (stored := _stored(run)):
        counts = _labels_of_training_rows(run)
        top_is_present = has_own_labels and min(counts, default=0) > 0
        return Thresholds([_prior(run, counts)] * len(run.labels), top_is_present)
    try:
        own = {label: float(stored["classes"][label]["threshold"]) for label in run.manifest.labels}
        shared = stored["shared"]["threshold"] if "shared" in stored else _prior(run, ())
        values = [own.get(label, float(shared)) for label in run.labels]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{run.folder.thresholds}: a threshold is missing ({error})") from error
    return Thresholds(values, has_own_labels and stored.get("top_is_present") is True)


def figures_of(run: "Run") -> dict[str, Any]:
    """What `calibrate` returned for the run's model, or nothing."""
    stored = _stored(run)
    return stored if "rows" in stored else {}


def is_calibrated(run: "Run") -> bool:
    return bool(figures_of(run))


def thresholds_file(run: "Run") -> dict[str, Any]:
    """The content of a `thresholds.json` that gives the run's thresholds without its rows."""
    if stored := _stored(run):
        return stored
    values, top_is_present = read_thresholds(run)
    shared = {"threshold": values[0]}
    classes = dict.fromkeys(run.labels, shared)
    return {"classes": classes, "shared": shared, "top_is_present": top_is_present}


def _stored(run: "Run") -> dict[str, Any]:
    """Empty if there are no thresholds for the run's model."""
    if not run.folder.thresholds.exists():
        return {}
    stored = read_json(run.folder.thresholds)
    if stored.get("model_sha256") == run.model_sha256:
        return stored
    warnings.warn(
        f"{run.folder.thresholds} is for an earlier epoch's model, and is left unused. Once "
        f"training has ended, repeat any `relvit calibrate {run.folder.path}`",
        stacklevel=4,
    )
    return {}
