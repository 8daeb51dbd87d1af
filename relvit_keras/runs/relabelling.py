"""A run's model with outputs for other labels than it trained on."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from relvit_keras.backbones.sources import at_version
from relvit_keras.choices import SOMETHING_ELSE, reads_text
from relvit_keras.data.tables.records import Record, Table
from relvit_keras.settings import Settings
from relvit_keras.tasks.transfer import model_for

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run


def relabelled(run: "Run", labels: list[str]) -> tuple[Any, list[str]]:
    """The model, and the rivals whose outputs come after those of `labels`."""
    run.task.require_new_labels(run.model, labels)
    rivals = _rivals_of(run, labels)
    outputs = (*labels, *rivals)
    table = Table(run.folder.path, (Record("", (), (), ""),), outputs=outputs)
    settings = for_new_labels(run, replace(run.settings, init_from=None), outputs)
    return model_for(table, run.model, settings), rivals


def _rivals_of(run: "Run", labels: Sequence[str]) -> list[str]:
    """A softmax over the chosen labels alone would be sure of one, even if none fits."""
    if run.activation != "softmax":
        return []
    chosen = set(labels)
    # On a photo that is unlike all of the run's own labels, new words would still win.
    has_new_words = reads_text(run.settings.head) and not chosen.issubset(run.labels)
    rivals = dict.fromkeys([*run.labels, SOMETHING_ELSE] if has_new_words else run.labels)
    return [label for label in rivals if label not in chosen]


def for_new_labels(run: "Run", settings: Settings, labels: Iterable[str]) -> Settings:
    """A text head's new labels must be read by the very checkpoint that read its own."""
    if not reads_text(settings.head) or set(labels) <= set(run.labels):
        return settings
    version, folder = run.manifest.versions.get("backbone"), run.manifest.backbone_folder
    return replace(settings, backbone=at_version(settings.backbone, version, folder))
