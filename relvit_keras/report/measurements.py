"""Three checks that a method did what it is meant to, whatever the score."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.report.routing import routings
from relvit_keras.report.sample import sample_of
from relvit_keras.runs.run import Run, contents_of
from relvit_keras.tasks.models import ROUTED_MODELS

_ROUTED_ROWS = 128


def measure(run: Run) -> dict[str, float]:
    """Those of these that apply, on held-out rows.

    Returns:
        `teacher_entropy`: the last epoch's, as a share of a uniform target's. Near 1, or near 0
        along with the auxiliary losses, the teacher has collapsed.
        `same_concept_cosine` and `other_concept_cosine`: between two images' centred, max-pooled
        features, where they share a concept and where they don't.
        `same_group_routed` and `other_group_routed`: how often two words send most of themselves to
        one capsule of the first layer, where the parse groups them there and where it doesn't.
    """
    sample, found = sample_of(run), {}
    if sample.has_tokens:
        if (
            entropy := contents_of(run).folder.read_history()[-1].get("teacher_entropy")
        ) is not None:
            found["teacher_entropy"] = entropy / math.log(sample.features.shape[1])
        concepts = [sample.concepts[row.image] for row in sample.images]
        shares = np.array([[bool(one & other) for other in concepts] for one in concepts])
        has_any = np.array(list(map(bool, concepts)))
        found |= _split_means(
            "concept_cosine", sample.features @ sample.features.T, shares, has_any
        )
    if run.settings.model in ROUTED_MODELS and run.settings.routing != "none":
        layout, (first, *_) = routings(run, sample.rows[:_ROUTED_ROWS])
        count = min(first.shape[2], layout.shape[2])
        groups, parents = layout[:, 0, :count], first[:, :, :count].argmax(axis=-1)
        together = (parents[..., :, None] == parents[..., None, :]).mean(axis=1)
        grouped = groups[:, :, None] == groups[:, None]
        found |= _split_means("group_routed", together, grouped, groups >= 0)
    return found


def _split_means(
    name: str, values: NDArray[Any], is_same: NDArray[np.bool_], present: NDArray[np.bool_]
) -> dict[str, float]:
    """Over pairs of two different things that are both present."""
    pairs = present[..., :, None] & present[..., None, :] & ~np.eye(present.shape[-1], dtype=bool)
    kinds = {"same": pairs & is_same, "other": pairs & ~is_same}
    return {f"{kind}_{name}": float(values[m].mean()) for kind, m in kinds.items() if m.any()}
