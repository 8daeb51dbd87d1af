"""The held-out rows that a run gets most wrong."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from relvit_keras.data.tables.records import Record, multi_hot
from relvit_keras.errors import require_positive
from relvit_keras.report.drawing import panels, plain
from relvit_keras.report.sample import NotApplicable, sample_of
from relvit_keras.runs.run import Run

_COLUMNS = 4


class Mistake(NamedTuple):
    row: Record
    guess: str
    score: float


def worst_mistakes(run: Run, count: int = 8) -> list[Mistake]:
    """Rows whose best guess is wrong, by how far it scores above the best right one."""
    require_positive(count=count)
    sample = sample_of(run)
    scores = sample.label_scores
    is_right = multi_hot(sample.rows, run.labels)
    gaps = scores.max(axis=1) - (scores * is_right).max(axis=1)
    # With no label, a low best score is no mistake.
    gaps[[not row.labels and gap < 0.5 for row, gap in zip(sample.rows, gaps, strict=True)]] = 0
    return [
        Mistake(sample.rows[i], run.labels[scores[i].argmax()], float(scores[i].max()))
        for i in np.argsort(-gaps, kind="stable")[:count]
        if gaps[i] > 0
    ]


def plot_mistakes(run: Run, count: int = 8) -> Figure:
    """Plot the `count` worst mistakes among up to 512 held-out rows, as the model saw them."""
    if not (mistakes := worst_mistakes(run, count)):
        raise NotApplicable("the best guess was right for every row that was tried")
    lines = -(-len(mistakes) // _COLUMNS)
    figure, axes = panels(3.1 * lines, lines, _COLUMNS)
    for panel in axes:
        panel.set_axis_off()
    pixels = sample_of(run).pixels([mistake.row for mistake in mistakes])
    for panel, image, (row, guess, score) in zip(axes, pixels, mistakes, strict=False):
        panel.imshow(image / 255)
        captions = (
            row.question or "",
            f"is: {', '.join(row.labels)}",
            f"said: {guess} ({score:.2f})",
        )
        panel.set_title("\n".join(plain(text, 34, 2) for text in captions if text), size="small")
    return figure
