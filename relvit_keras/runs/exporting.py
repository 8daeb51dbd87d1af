"""A run's model as a SavedModel, with the run's thresholds, scores and name."""

from dataclasses import replace
from pathlib import Path

from relvit_keras.runs.contents import Contents
from relvit_keras.serving.exporting.plan import make_plan
from relvit_keras.serving.exporting.publishing import publish

_ON_THE_CARD = ("map", "protocol", "top1", "accuracy", "rows")


def export(contents: Contents, folder: Path, top: int) -> Path:
    model, predictor = contents.model, contents.predictor
    plan = make_plan(
        model,
        labels=contents.labels,
        activation=predictor.activation,
        top=top,
        thresholds=contents.thresholds(),
        encoder=predictor.encoder,
        backbone=contents.backbone_of(model),
        **contents.source.export_options(model),
    )
    scores = {
        split: {name: found[name] for name in _ON_THE_CARD if name in found}
        for split, found in (contents.stored_scores() or {}).items()
    }
    offsets = None if predictor.offsets is None else predictor.offsets.tolist()
    return publish(
        model, replace(plan, offsets=offsets, scores=scores, source=contents.origin()), folder
    )
