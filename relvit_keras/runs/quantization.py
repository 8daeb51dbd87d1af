"""An ONNX export in int8, which is kept only if it scores as the float32 one does."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from relvit_keras.data.tables.records import TRAIN, Record
from relvit_keras.errors import InputError, require_choice
from relvit_keras.files import read_json, write_json
from relvit_keras.runs.onnx_export import OnnxExport
from relvit_keras.serving.protocol import FORMATS, ONNX, QUANTIZATIONS

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run


_ROWS = 300
_MOST_LOSS = 1.0  # Points of the score.
_MOST_TURNED_AWAY, _MOST_CHANGED = 3.0, 10.0  # Percent of the rows.


class Measured(NamedTuple):
    """An export's score, the percentage of rows that it calls unfamiliar, and their best labels."""

    score: float
    unfamiliar: float
    best: NDArray[np.intp]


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
        exact = measure(run, OnnxExport(file, parser), rows, "Scoring in float32")
        onnx.quantize(file)
        int8 = measure(run, OnnxExport(file, parser), rows, "Scoring in int8")
        if fault := _fault(exact, int8, run.task.metric_title):
            raise InputError(
                f"nothing was exported: on {len(rows):,} of the run's rows, the int8 model "
                f"{fault}. Leave quantize out"
            )
        found = {
            "type": quantize,
            "rows": len(rows),
            "score": int8.score,
            "float32_score": exact.score,
        }
        write_json(card, read_json(card) | {"quantization": found})

    return quantize_version


def measure(run: "Run", export: OnnxExport, rows: Sequence[Record], title: str) -> Measured:
    _, outputs, verdicts = zip(*export.outputs(run.task.queries(rows), title), strict=True)
    ranks = np.array(outputs)
    if export.activation == "softmax":
        ranks = scipy.special.log_softmax(ranks, axis=1)
    score = run.task.headline(rows, run.labels, ranks)
    return Measured(score, 100 * float(np.mean(verdicts)), ranks.argmax(axis=1))


def _fault(exact: Measured, int8: Measured, metric: str) -> str | None:
    if not int8.score >= exact.score - _MOST_LOSS:
        return f"scores {int8.score:.1f} {metric}, and the float32 one {exact.score:.1f}"
    if (share := int8.unfamiliar) > exact.unfamiliar + _MOST_TURNED_AWAY:
        return f"calls {share:.0f}% unfamiliar, and the float32 one {exact.unfamiliar:.0f}%"
    if (changed := 100 * np.mean(int8.best != exact.best)) > _MOST_CHANGED:
        return f"gives {changed:.0f}% another best label than the float32 one"
    return None
