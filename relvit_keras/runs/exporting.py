"""A run's model as an export, with the run's thresholds, scores, parser and name."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from relvit_keras.runs.calibration import is_calibrated
from relvit_keras.runs.familiar import read_familiarity
from relvit_keras.runs.origin import origin_of
from relvit_keras.runs.parser import measure_agreement, parser_if_possible
from relvit_keras.runs.quantization import quantizer
from relvit_keras.serving.protocol import SAVEDMODEL
from relvit_keras.serving.publishing import publish, require_publishable
from relvit_keras.serving.spec import ExportSpec, make_spec

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run


_ON_THE_CARD = ("map", "protocol", "top1", "accuracy", "interval", "top1_interval", "rows", "folds")


def export(
    run: "Run", folder: Path, top: int, format: str, move_labels: bool, quantize: str | None
) -> Path:
    # Before the model loads, and a parser is fitted.
    require_publishable(folder, format, run.labels, move_labels)
    finish = None if quantize is None else quantizer(run, format, quantize)
    model, offsets = run.model, run.offsets()
    spec = make_spec(
        model,
        labels=run.labels,
        activation=run.manifest.model.activation,
        top=top,
        encoder=run.encoder,
        backbone=run.backbone_of(model),
        format=format,
        **run.source.export_options(model),
    )
    scores = {
        split: {name: found[name] for name in _ON_THE_CARD if name in found}
        for split, found in (run.stored_scores() or {}).items()
    }
    spec = replace(spec, scores=scores, source=origin_of(run))
    spec = replace(spec, thresholds=run.thresholds(), calibrated=is_calibrated(run))
    spec = replace(spec, activation=run.activation, rivals=len(run.rivals))
    spec = replace(spec, familiarity=read_familiarity(run))
    if offsets is not None:
        spec = replace(spec, offsets=offsets.tolist())
    if format == SAVEDMODEL and spec.encoder and spec.encoder.num_layers:
        spec = _with_parser(spec, run)
    return publish(model, spec, folder, finish)


def _with_parser(spec: ExportSpec, run: "Run") -> ExportSpec:
    if not (parser := parser_if_possible(run)):
        return spec
    return replace(spec, parser=parser, agreement=measure_agreement(run, parser))
