"""A run's scores, and a comparison's."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from relvit_keras.report.drawing import panels, plain
from relvit_keras.report.sample import NotApplicable, sample_of
from relvit_keras.runs.run import Run, contents_of

_CLASSES = 40
_VERDICT_COLOURS = {"better": "tab:green", "worse": "tab:red"}


def final_scores(run: Run) -> dict[str, dict[str, Any]]:
    stored = contents_of(run).stored_scores()
    return sample_of(run).scores if stored is None else stored


def plot_scores(run: Run) -> Figure:
    """Plot the scores of the 40 lowest-scoring labels or answers, in each held-out split."""
    splits = {split: scores.get("per_class", {}) for split, scores in final_scores(run).items()}
    lowest = {
        label: min(scores[label] for scores in splits.values() if label in scores)
        for label in sorted(set().union(*splits.values()))
    }
    if not lowest:
        raise NotApplicable("this run's scores are not by class")
    labels = sorted(lowest, key=lowest.__getitem__)[:_CLASSES]
    figure, (panel,) = panels(1.2 + 0.2 * len(labels))
    marks = []
    for index, scores in enumerate(splits.values()):
        values = [scores.get(label, float("nan")) for label in labels]
        marks += panel.plot(values, range(len(labels)), "osD^v"[index % 5], alpha=0.7)
    panel.set_yticks(range(len(labels)), list(map(plain, labels)))
    panel.set(xlim=(-2, 102), ylim=(len(labels), -1))
    panel.set_xlabel(f"{contents_of(run).task.class_metric_title}, %")
    panel.grid(axis="y", alpha=0.3)
    figure.legend(marks, list(map(plain, splits)), loc="outside right upper", frameon=False)
    return figure


def plot_comparison(result: Mapping[str, Any]) -> Figure:
    """Plot each variant's difference from the baseline, with each seed and the 95% interval.

    Args:
        result: From `training.compare`, or its `comparison.json`.
    """
    baseline, splits = result["baseline"], result["splits"]
    names = [name for name in result["seconds"] if name != baseline]
    figure, axes = panels(1.6 + 0.5 * len(names), columns=len(splits), sharey=True)
    for panel, (split, variants) in zip(axes, splits.items(), strict=True):
        panel.axvline(0, color="black", linewidth=0.8)
        for place, found in enumerate(variants[name] for name in names):
            colour = _VERDICT_COLOURS.get(found["verdict"], "tab:gray")
            pairs = zip(found["scores"], variants[baseline]["scores"], strict=True)
            panel.plot(gaps := [a - b for a, b in pairs], [place + 0.2] * len(gaps), ".", c=colour)
            if found["interval"]:
                panel.plot(found["interval"], [place] * 2, "|-", color=colour)
            panel.plot(found["difference"], place, "o", color=colour)
        panel.set(title=plain(split, 20), ylim=(len(names) - 0.4, -0.6))
        panel.set_yticks(range(len(names)), names)
    figure.supxlabel(f"Points above {baseline}. Bars are 95% intervals; grey ones hold 0.", size=10)
    return figure
