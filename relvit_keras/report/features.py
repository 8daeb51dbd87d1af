"""What the backbone learned: Figures 5 and 6 of the RelViT paper."""

import math
from collections import Counter

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from scipy.optimize import linear_sum_assignment
from sklearn.manifold import TSNE

from relvit_keras.errors import InputError
from relvit_keras.metrics.cosine import unit_length
from relvit_keras.report.plots import panels, plain
from relvit_keras.report.sample import NotApplicable, Sample, sample_of
from relvit_keras.runs.run import Run

_COLOURS = [*colormaps["tab20"](range(0, 20, 2)), *colormaps["tab20"](range(1, 20, 2))]
_MATCHES = 8


def plot_features(run: Run) -> Figure:
    """Plot a t-SNE of held-out images' max-pooled tokens, coloured by the 20 commonest concepts."""
    sample = sample_of(run)
    if len(sample.images) < 4 or not sample.features.any():
        raise NotApplicable("a t-SNE needs four held-out images, whose features differ")
    perplexity = min(30, (len(sample.images) - 1) / 3)
    points = TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(
        sample.features
    )
    shown = _commonest(sample)[: len(_COLOURS)]
    # An image with several takes the colour of its rarest.
    own = [
        max((shown.index(name) for name in sample.concepts[row.image] if name in shown), default=-1)
        for row in sample.images
    ]
    figure, (panel,) = panels(5)
    panel.scatter(*points[np.equal(own, -1)].T, s=6, color="lightgray")
    marks = {
        shown[i]: panel.scatter(*points[np.equal(own, i)].T, s=16, color=_COLOURS[i])
        for i in sorted(set(own) - {-1}, key=shown.__getitem__)
    }
    panel.set(xticks=[], yticks=[])
    names = list(map(plain, marks))
    figure.legend(list(marks.values()), names, loc="outside right center", frameon=False)
    return figure


def plot_matches(run: Run, concept: str | None = None) -> Figure:
    """Plot lines between the most similar tokens of two held-out images that share a concept.

    Args:
        run: A run from `load_run` or `train`.
        concept: The concept that the images share. By default, the commonest.
    """
    sample = sample_of(run)
    chosen = next(iter(_commonest(sample)), "") if concept is None else concept
    rows = [row for row in sample.images if chosen in sample.concepts[row.image]][:2]
    if len(rows) < 2:
        raise InputError(f"no two of the held-out images that were tried have {chosen!r}")
    tokens = sample.tokens(rows)
    if (side := math.isqrt(tokens.shape[1])) ** 2 != tokens.shape[1]:
        raise NotApplicable("this backbone's tokens are no square grid")

    # Bare background matches best of all, so take the tokens that stand out from their image.
    offsets = tokens - tokens.mean(axis=1, keepdims=True)
    marked = np.argsort(-np.linalg.norm(offsets[0], axis=-1))[: max(1, side * side // 4)]
    similarity = unit_length(tokens[0, marked]) @ unit_length(tokens[1]).T
    pairs = sorted(
        zip(*linear_sum_assignment(-similarity), strict=True), key=lambda p: -similarity[p]
    )

    figure, (panel,) = panels(4.2)
    starts = np.array([0, 1.1 * side])
    for start, image in zip(starts, sample.pixels(rows), strict=True):
        panel.imshow(image / 255, extent=(start, start + side, side, 0))
    for (first, second), colour in zip(pairs[:_MATCHES], _COLOURS, strict=False):
        lines, columns = np.divmod([marked[first], second], side)
        ends = np.stack([starts + columns, lines], axis=1) + 0.5
        panel.plot(*ends.T, "o", color=colour, label=f"{similarity[first, second]:.2f}")
        # Straight lines along one row of tokens would hide each other.
        arc = FancyArrowPatch(*ends, arrowstyle="-", connectionstyle="arc3,rad=0.12", color=colour)
        panel.add_patch(arc)
    panel.set(xlim=(0, 2.1 * side), ylim=(side, 0), title=plain(chosen))
    panel.set_axis_off()
    panel.legend(title="cosine", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return figure


def _commonest(sample: Sample) -> list[str]:
    counts = Counter(name for names in sample.concepts.values() for name in sorted(names))
    return [name for name, _ in counts.most_common()]
