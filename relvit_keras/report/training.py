"""How training went: its losses, and its dictionary."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from relvit_keras.report.drawing import panels, plain
from relvit_keras.report.sample import NotApplicable
from relvit_keras.runs.run import Run, contents_of
from relvit_keras.training.checkpoint import read_dictionary_writes

_NAMED_CONCEPTS = 40


def plot_losses(run: Run) -> Figure:
    """Plot the task's loss and score in each epoch, and any auxiliary losses."""
    history = contents_of(run).folder.read_history()
    logged = list(history[-1])
    groups = {
        "Task loss": ["task_loss" if "task_loss" in logged else "loss", "val_loss"],
        "Score, %": ["map", "val_map", "accuracy", "val_accuracy"],
        "Auxiliary tasks": [
            name for name in logged if name.startswith(("concept", "view", "teach"))
        ],
    }
    groups = {title: names for title, names in groups.items() if set(names) & set(logged)}
    if not groups:
        raise NotApplicable("this run logged nothing")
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
    contents = contents_of(run)
    concepts = contents.manifest.concepts
    if not run.settings.uses_concepts:
        raise NotApplicable("this run trained with no dictionary")
    queues = (contents.facts.relvit or {}).get("num_concepts", len(concepts))
    writes, queue_size = read_dictionary_writes(contents.folder.checkpoint, queues)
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
