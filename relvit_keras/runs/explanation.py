"""Where a model looked, by occlusion (Zeiler and Fergus, 2014).

It asks the model only for its outputs, so it is the same for any model on any backend.
"""

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy
from numpy.typing import NDArray

from relvit_keras.data.queries import Queries
from relvit_keras.errors import InputError
from relvit_keras.tasks.sources import Pixels

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run


_WINDOWS = 7  # On a side. Each is a quarter of the side wide, and covers half of the next.


class _Prepared(Pixels):
    def pixels(self, images: Sequence[Any]) -> NDArray[np.float32]:
        return np.stack(images)


def explain(run: "Run", query: Queries, label: str | None) -> NDArray[np.float32]:
    if len(query.images) != 1:
        raise InputError(f"explain takes one image and any one question; got {len(query.images)}")
    (query,) = query.parts()
    (pixels,) = run.source.pixels(query.images)
    if label is not None and label not in run.labels:
        run = run.with_labels([label])

    edges = np.linspace(0, len(pixels), _WINDOWS + 2).round().astype(int)
    spans = list(map(slice, edges[:-2], edges[2:]))
    images, filling = [pixels], np.median(pixels, axis=(0, 1))  # Mostly, the background's colour.
    for window in product(spans, spans):
        images.append(pixels.copy())
        images[-1][window] = filling
    queries = query.take([0] * len(images))._replace(images=images)
    found = dict(run.task.outputs(run, queries, _Prepared(run.settings), ""))
    outputs = run.biased(np.array([found[row] for row in range(len(images))]))

    column = run.labels.index(label) if label in run.labels else 0
    whole, *hidden = _log_odds(run, outputs, outputs[0].argmax() if label is None else column)
    drops = (whole - np.reshape(hidden, (_WINDOWS, _WINDOWS))).clip(0)
    # Half hidden, a thing may look like another. Smoothing moves the peak from its edge to itself.
    step = len(pixels) / (_WINDOWS + 1)
    spread = np.exp(-(((np.arange(len(pixels)) + 0.5 - edges[1:-1, None]) / step) ** 2) / 2)
    heat = spread.T @ drops @ spread
    return (heat / (heat.max() or 1)).astype(np.float32)


def _log_odds(run: "Run", outputs: NDArray[Any], column: int) -> NDArray[Any]:
    """They go on falling where a score has saturated."""
    activation = run.manifest.model.activation
    if activation == "none":
        return scipy.special.logit(outputs[:, column].clip(1e-7, 1 - 1e-7))
    if activation == "softmax" and outputs.shape[1] > 1:
        return outputs[:, column] - scipy.special.logsumexp(np.delete(outputs, column, 1), axis=1)
    return outputs[:, column]
