"""Plots of a run's scores, training and mistakes, and what all plots share."""

import textwrap
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple
from unicodedata import category

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from relvit_keras.data.tables.records import Record, multi_hot
from relvit_keras.errors import require_positive
from relvit_keras.metrics.bootstrap import FEW_ROWS
from relvit_keras.report.sample import NotApplicable, sample_of
from relvit_keras.runs.run import Run
from relvit_keras.training.checkpoint import read_dictionary_writes

WIDTH = 10.0  # Inches.
_CLASSES = 40
_VERDICT_COLOURS = {"better": "tab:green", "worse": "tab:red"}
_NAMED_CONCEPTS = 40
_COLUMNS = 4


def panels(
    height: float, rows: int = 1, columns: int = 1, **options: Any
) -> tuple[Figure, list[Any]]:
    """A figure that needs no screen, and its axes row by row."""
    figure = Figure((WIDTH, height), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plain(text: str, width: int = 40, lines: int = 1) -> str:
    """A user's text, cut to fit. Matplotlib would read `$` as the start of a formula."""
    printable = "".join(" " if category(c) in ("Cc", "Cn", "Cs") else c for c in text)
    wrapped = textwrap.wrap(printable, width)
    cut = "…" * (len(wrapped) > lines)
    return ("\n".join(wrapped[:lines]) + cut).replace("$", r"\$")


def final_scores(run: Run) -> dict[str, dict[str, Any]]:
    stored = run.stored_scores()
    return sample_of(run).scores if stored is None else stored


def rows_by_class(run: Run) -> Counter[tuple[str, str]]:
    """By the split and the label."""
    table = sample_of(run).table if run.other_table else run.scored_rows
    return Counter((row.split, label) for row in table.records for label in row.labels)


def plot_scores(run: Run) -> Figure:
    """Plot the 40 lowest-scoring labels or answers, with their 95% intervals, in each split.

    A score from under 10 rows is hollow, and a label that has no other comes last.
    """
    results = final_scores(run)
    splits = {split: scores.get("per_class", {}) for split, scores in results.items()}
    if not any(splits.values()):
        raise NotApplicable("this run's scores are not by class")
    counts = rows_by_class(run)

    def rank(label: str) -> tuple[bool, float]:
        own = ((split, scores[label]) for split, scores in splits.items() if label in scores)
        return min((counts[split, label] < FEW_ROWS, score) for split, score in own)

    labels = sorted(sorted(set().union(*splits.values())), key=rank)[:_CLASSES]
    figure, (panel,) = panels(1.2 + 0.25 * len(labels))
    marks = []
    for index, (split, scores) in enumerate(splits.items()):
        colour, marker = f"C{index}", "osD^v"[index % 5]
        intervals = results[split].get("per_class_interval", {})
        marks.append(Line2D([], [], color=colour, marker=marker, linestyle=""))
        for place, label in enumerate(labels):
            if label not in scores:
                continue
            height = place + 0.5 * (index + 0.5) / len(splits) - 0.25
            is_rough = counts[split, label] < FEW_ROWS
            if label in intervals and not is_rough:
                panel.plot(intervals[label], [height] * 2, color=colour, alpha=0.4)
            filling = "none" if is_rough else "full"
            panel.plot(scores[label], height, marker, color=colour, fillstyle=filling)
    panel.set_yticks(range(len(labels)), list(map(plain, labels)))
    panel.set(xlim=(-2, 102), ylim=(len(labels), -1))
    panel.set_xlabel(f"{run.task.class_metric_title}, %")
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


def plot_losses(run: Run) -> Figure:
    """Plot the task's loss and score in each epoch, and any auxiliary losses."""
    history = run.folder.read_history()
    logged = list(history[-1])
    groups = {
        "Task loss": ["task_loss" if "task_loss" in logged else "loss", "val_loss"],
        "Score, %": ["map", "val_map", "accuracy", "val_accuracy"],
        "Auxiliary tasks": [
            name for name in logged if name.startswith(("concept", "view", "teach"))
        ],
    }
    groups = {title: names for title, names in groups.items() if set(names) & set(logged)}
    if not (groups and history[-1]["epoch"]):
        raise NotApplicable("this run logged no epoch")
    figure, axes = panels(3, columns=len(groups))
    for panel, (title, names) in zip(axes, groups.items(), strict=True):
        for name in (name for name in names if name in logged):
            points = [(logs["epoch"], logs[name]) for logs in history if name in logs]
            panel.plot(*zip(*points, strict=True), ".-", label=name)
        panel.set(title=title, xlabel="epoch")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.legend(frameon=False, fontsize="small")
    return figure


def plot_dictionary(run: Run) -> Figure:
    """Plot how often each concept's queue was written to, beside the queue's size."""
    concepts = run.manifest.concepts
    if not run.settings.uses_concepts:
        raise NotApplicable("this run trained with no dictionary")
    queues = (run.manifest.model.relvit or {}).get("num_concepts", len(concepts))
    writes, queue_size = read_dictionary_writes(run.folder.checkpoint, queues)
    concepts = concepts[:queues]  # A user's own `RelViT` may have more queues, or fewer.
    writes = writes[: len(concepts)]
    order = np.argsort(-writes, kind="stable")
    figure, (panel,) = panels(3.2)
    if len(concepts) <= _NAMED_CONCEPTS:
        panel.bar(range(len(order)), writes[order])
        panel.set_xticks(range(len(order)), [plain(concepts[i], 20) for i in order], rotation=45)
        for label in panel.get_xticklabels():
            label.set(ha="right", rotation_mode="anchor")
    else:
        panel.stairs(writes[order], fill=True)
        panel.set_xlabel("concepts, from the most written")
    panel.axhline(queue_size, color="black", linestyle="--", linewidth=1)
    panel.set_yscale("symlog", linthresh=queue_size)
    panel.set(
        ylabel="images written",
        title=f"{np.sum(writes >= queue_size):,} of {len(concepts):,} queues are full (dashed), "
        f"and {np.sum(writes == 0):,} are empty",
    )
    return figure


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
