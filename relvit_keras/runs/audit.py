"""Rows that deserve a second look: labels that seem wrong, and near-duplicates across splits."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.backbones import sources
from relvit_keras.backbones.presets import from_preset
from relvit_keras.choices import reads_text
from relvit_keras.data.cache import store_outputs
from relvit_keras.data.tables.records import TRAIN, Table, multi_hot
from relvit_keras.data.tables.splits import folds_of
from relvit_keras.errors import InputError
from relvit_keras.metrics.cosine import unit_length
from relvit_keras.models import InteractionClassifier
from relvit_keras.models.pooling import Embedder
from relvit_keras.runs.prediction import as_scores
from relvit_keras.tasks.probe import held_out_outputs
from relvit_keras.tasks.regression import Choice, Regression, most_rows

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run


_log = logging.getLogger(__name__)
_TITLE = "Auditing"
_FOLDS = 5
_NEIGHBOUR = 10  # Further than an image's own copies are likely to reach.
_NEAR = 0.22  # Of the usual distance to that neighbour. Different photos begin at about 0.25.
_ROWS_AT_ONCE = 256


def audit(run: "Run") -> list[dict[str, Any]]:
    if not run.task.has_thresholds:
        raise InputError(f"{run.folder.path} answers questions, and audit is for labels")
    table, rows = run.rows, run.rows.records
    if len(rows) > (most := most_rows(len(run.labels))):
        raise InputError(
            f"{run.folder.path} has {len(rows):,} rows, and with {len(run.labels):,} labels audit "
            f"takes at most {most:,}"
        )
    run.require_unchanged(rows)
    classifier, size = _frozen_classifier(run)
    framing = str(run.settings.framing)
    embedder = Embedder(classifier, policy=run.settings.features_dtype)
    store = store_outputs(embedder, table, size, table.splits, framing)
    features = np.stack([store[row.image] for row in rows])

    targets, head = multi_hot(rows, run.labels), classifier.scorer
    by_content = [replace(row, image=store.contents[row.image]) for row in rows]
    judgements: dict[int, tuple[float, Sequence[int] | None]] = {}
    if splits := folds_of(by_content, _FOLDS, run.settings.seed):
        regression = Regression.of(head, features, targets, None if classifier.exclusive else 1)
        choice = regression.choose(splits, _TITLE)
        for index, logits in zip(*held_out_outputs(head, features, splits, choice), strict=True):
            judgements[index] = judged(targets[index], logits, classifier.exclusive)
        if classifier.exclusive:
            judgements |= _of_lone_labels(head, features, regression, choice)

    in_folds = (run.settings.folds or 0) > 1
    twins = dict(_near_duplicates(replace(table, records=tuple(by_content)), features, in_folds))
    entries = []
    for index, row in enumerate(rows):
        score, suggested = judgements.get(index, (1.0, None))
        names = None if suggested is None else "|".join(run.labels[i] for i in suggested)
        if names is not None or index in twins:
            entry = {
                "image": row.image,
                "split": row.split,
                "labels": list(row.labels),
                "suggested": names,
                "score": score,
                "duplicate_of": rows[twins[index]].image if index in twins else None,
            }
            entries.append(entry)
    return sorted(entries, key=lambda entry: (entry["suggested"] is None, entry["score"]))


def has_frozen_features(run: "Run") -> bool:
    """Whether the run has, or once had, a backbone that never saw its labels."""
    return _is_frozen(run) or sources.is_pretrained(run.settings.backbone)


def _is_frozen(run: "Run") -> bool:
    settings = run.settings
    return bool(settings.head) and settings.trainable_blocks == 0 and not run.manifest.ancestors


def _frozen_classifier(run: "Run") -> tuple[Any, int]:
    """With a new head, and its image size. A fine-tuned backbone has learned any mistakes."""
    settings, manifest = run.settings, run.manifest
    size, pooling, head = settings.image_side, settings.pooling, settings.head
    if _is_frozen(run):
        backbone = run.model.backbone
    elif has_frozen_features(run):
        version = manifest.versions.get("backbone")
        name = sources.at_version(settings.backbone, version, manifest.backbone_folder)
        # As training built it, so that the probe's features are found in the cache.
        backbone = from_preset(name, size, settings.trainable_blocks)
    else:
        _log.info(f"The run's backbone was not pretrained, so {sources.DINOV2} takes its place.")
        size, pooling, head = sources.USUAL_SIZE, None, None
        backbone = from_preset(sources.DINOV2, size, 0)
    text = run.model.scorer.text.numpy() if reads_text(head) else None
    exclusive = settings.exclusive == "on"
    classifier = InteractionClassifier(
        backbone, run.labels, head, pooling, text_embeddings=text, exclusive=exclusive
    )
    classifier.build((None, size, size, 3))
    return classifier, size


def judged(
    own: NDArray[np.bool_], logits: NDArray[Any], exclusive: bool
) -> tuple[float, Sequence[int] | None]:
    """How likely a row's least likely label or absence is, and any labels that would fit better."""
    scores = as_scores(logits.astype(float), "softmax" if exclusive else "sigmoid")
    if not exclusive:
        likely = scores > 0.5
        score = np.where(own, scores, 1 - scores).min()
        return float(score), None if (likely == own).all() else np.flatnonzero(likely).tolist()
    if not own.any():
        return 1.0, None
    best = np.argsort(-scores)[: own.sum()]  # A row's labels share its scores.
    score = min(1.0, scores[own].min() * own.sum())
    return float(score), None if own[best].all() else best.tolist()


def _of_lone_labels(
    head: Any, features: NDArray[Any], regression: Regression, choice: Choice
) -> Iterator[tuple[int, tuple[float, Sequence[int] | None]]]:
    """No fold scores a label's only row. It may be a slip, if another label fits the row well."""
    targets = regression.targets.astype(bool)
    is_lone = targets[:, targets.sum(axis=0) == 1].any(axis=1)
    if is_lone.any():
        split = np.flatnonzero(~is_lone), np.flatnonzero(is_lone)
        choice = choice._replace(weights=list(regression.fits(split[0], [choice.penalty], _TITLE)))
        for index, logits in zip(*held_out_outputs(head, features, [split], choice), strict=True):
            rivals = as_scores(logits.astype(float), "softmax") * ~targets[index]
            if rivals.max() > 0.5:
                yield index, (1 - float(rivals.max()), [int(rivals.argmax())])


def _near_duplicates(
    table: Table, features: NDArray[Any], in_folds: bool
) -> Iterator[tuple[int, int]]:
    """Rows, each with one in an earlier split that is far nearer than different images are.

    `in_folds`, each unit of the training rows counts as a split, as a fold may part any two.
    """
    vectors = unit_length(features - features.mean(axis=0))
    keys = [
        (table.splits.index(row.split), row.unit if in_folds and row.split == TRAIN else "")
        for row in table.records
    ]
    ranks = {key: rank for rank, key in enumerate(sorted(dict.fromkeys(keys), key=itemgetter(0)))}
    order = np.array([ranks[key] for key in keys])
    sample = vectors[:: -(-len(vectors) // _ROWS_AT_ONCE)]
    usual = np.sort(1 - sample @ vectors.T, axis=1)[:, min(_NEIGHBOUR, len(vectors) - 1)]
    later, most = np.flatnonzero(order), _NEAR * np.median(usual)
    for start in range(0, len(later), _ROWS_AT_ONCE):
        rows = later[start : start + _ROWS_AT_ONCE]
        distances = np.where(order < order[rows, None], 1 - vectors[rows] @ vectors.T, np.inf)
        is_near = distances.min(axis=1) < most
        yield from zip(rows[is_near].tolist(), distances[is_near].argmin(1).tolist(), strict=True)
