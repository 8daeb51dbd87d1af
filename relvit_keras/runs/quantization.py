"""An ONNX export in int8, which is kept only if it scores as the float32 one does."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import scipy

from relvit_keras.data.tables.records import TRAIN, Record
from relvit_keras.errors import InputError, require_choice
from relvit_keras.files import read_json, write_json
from relvit_keras.runs.onnx_export import OnnxExport
from relvit_keras.serving.protocol import FORMATS, ONNX, QUANTIZATIONS

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run


_ROWS = 300
_MOST_LOSS, _MOST_TURNED_AWAY = 1.0, 3.0  # Points of the score, and percent of the rows.


def quantizer(run: "Run", format: str, quantize: str) -> Callable[[Path], None]:
    """What turns a float32 version's folder into that. It raises now if it could not check one."""
    require_choice("quantize", quantize, QUANTIZATIONS)
    if format != ONNX:
        raise InputError(f"quantize is for the format 'onnx'; not for {format!r}")
    if not run.source.has_pixels:
        raise InputError(f"quantize is for a model of images, and {run.folder.path} takes regions")
    if not find_spec("onnx_ir"):
        raise ImportError("quantize needs more: pip install onnx-ir")
    known = set(run.labels)
    rows = [row for row in run.rows.records if known.intersection(row.labels)]
    if not rows:
        raise InputError(
            f"no row of {run.folder.path} has any of these labels, so a quantised model can't be "
            "checked. Leave quantize out"
        )
    rows = [rows[n] for n in np.random.default_rng(0).permutation(len(rows))]
    # Held-out rows first: the model is so sure of the others that they hide a small loss.
    rows = sorted(rows, key=lambda row: row.split == TRAIN)[:_ROWS]
    run.require_unchanged(rows)

    def quantize_version(path: Path) -> None:
        from relvit_keras.serving import onnx

        file, card = path / FORMATS[ONNX].file, path / FORMATS[ONNX].card
        parser = run.encoder.parser if run.encoder else None
        exact, unfamiliar = measure(run, OnnxExport(file, parser), rows, "Scoring in float32")
        onnx.quantize(file)
        score, now_unfamiliar = measure(run, OnnxExport(file, parser), rows, "Scoring in int8")
        refusal = f"nothing was exported: on {len(rows):,} of the run's rows, the int8 model"
        if not score >= exact - _MOST_LOSS:
            raise InputError(
                f"{refusal} scores {score:.1f} {run.task.metric_title}, and the float32 one "
                f"{exact:.1f}. Leave quantize out"
            )
        if now_unfamiliar > unfamiliar + _MOST_TURNED_AWAY:
            raise InputError(
                f"{refusal} calls {now_unfamiliar:.0f}% unfamiliar, and the float32 one "
                f"{unfamiliar:.0f}%. Leave quantize out"
            )
        found = {"type": quantize, "rows": len(rows), "score": score, "float32_score": exact}
        write_json(card, read_json(card) | {"quantization": found})

    return quantize_version


def measure(
    run: "Run", export: OnnxExport, rows: Sequence[Record], title: str
) -> tuple[float, float]:
    """The export's score, and the percentage of these rows that it calls unfamiliar."""
    _, outputs, verdicts = zip(*export.outputs(run.task.queries(rows), title), strict=True)
    ranks = np.array(outputs)
    if export.activation == "softmax":
        ranks = scipy.special.log_softmax(ranks, axis=1)
    return run.task.headline(rows, run.labels, ranks), 100 * float(np.mean(verdicts))
