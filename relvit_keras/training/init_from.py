"""What a run takes from an earlier one, or from itself when it resumes. It loads no backend."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, Self

from relvit_keras.backbones.sources import OWN, canonical, version_of
from relvit_keras.choices import reads_text
from relvit_keras.data.tables.cleaning import spelled_as
from relvit_keras.data.tables.names import split_kind
from relvit_keras.data.tables.records import TRAIN, VAL, Record, Table, locate
from relvit_keras.data.tables.splits import hold_out
from relvit_keras.errors import InputError, counted
from relvit_keras.runs.folder import Manifest, RunFolder
from relvit_keras.runs.lineage import Lineage, read_lineage
from relvit_keras.runs.loading import runs_behind
from relvit_keras.runs.run import Run
from relvit_keras.settings import Settings, filled_in, names_with
from relvit_keras.tasks.models import MODELS
from relvit_keras.tasks.sources import Source

PRETRAINED = ("backbone", "text_encoder")
_VAL_SHARE = 0.1


@dataclass(frozen=True)
class Parent:
    """What a run's table takes from the run that it starts from. With no fields, there is none.

    Attributes:
        ancestors: The digest of each model up the line, the parent's first.
    """

    labels: Sequence[str] = ()
    ancestors: Sequence[str] = ()
    lineage: Lineage = field(default_factory=Lineage)

    @classmethod
    def of(cls, settings: Settings, folder: RunFolder, begun: Manifest | None, *own: Any) -> Self:
        """`own` are the model and the backbone that a caller brings."""
        if begun:
            labels = begun.labels if settings.init_from else ()
            return cls(labels, begun.ancestors, read_lineage(folder.inherited))
        if not settings.init_from:
            return cls.of_weights(*own)
        run = Run(settings.init_from)
        return cls(run.labels, [run.model_sha256, *run.manifest.ancestors], run.lineage)

    @classmethod
    def of_weights(cls, *models: Any) -> Self:
        """A model that is built on a run's has seen what that run has, whatever its labels."""
        runs = runs_behind(*models)
        digests = [x for run in runs for x in (run.model_sha256, *run.manifest.ancestors)]
        lineage = reduce(Lineage.joined, (run.lineage for run in runs), Lineage())
        return cls((), list(dict.fromkeys(digests)), lineage)

    def with_labels(self, table: Table) -> Table:
        """The parent's keep their places, even if no row has them now. New ones follow."""
        if not self.labels:
            return table
        table = spelled_as(table, self.labels)
        own = replace(table, outputs=None).labels
        return replace(table, outputs=tuple(dict.fromkeys([*self.labels, *own])))

    def with_splits(self, table: Table, source: Source, seed: int) -> Table:
        """No row that the line has trained on chooses the epoch. Its validation rows stay so."""
        if not self.lineage.splits:
            return table
        identities = source.identities(row.image for row in table.records)
        if table.made_val:
            table = replace(table, records=self._held_out(table, identities, seed))
        else:
            table = self._without_trained_val_rows(table, identities)
        if not any(row.labels for row in table.records if row.split == table.val_split):
            raise InputError(
                f"{table.source}: the run that this starts from was trained on every row that "
                "could choose a checkpoint. Add its validation rows, or new images. If it was "
                "cross-validated, it has none: train it again with --folds 1"
            )
        return table

    def require_unseen_val_rows(self, table: Table, source: Source) -> None:
        """For a script, whose rows are settled before its model is known."""
        rows = table.rows(VAL) if self.lineage.splits and table.val_split else []
        identities = source.identities(row.image for row in rows)
        if problems := [
            f"{locate(table.source, row.line)}: {row.image} would choose the checkpoint, but the "
            "run that the model came from was trained on it"
            for row in rows
            if self.lineage.split_of(row, identities[row.image]) == TRAIN
        ]:
            raise InputError(*problems, hint="Mark other rows as val, or let rk.train choose them")

    def _held_out(self, table: Table, identities: dict[str, str], seed: int) -> tuple[Record, ...]:
        def units_with(*splits: str) -> set[str]:
            known = self.lineage.images_in(splits)
            return {row.unit for row in table.records if identities[row.image] in known}

        trained = units_with(TRAIN)
        drawn = {row.unit for row in table.rows(VAL)}
        val = (drawn | units_with(*filter(_is_val, set(self.lineage.splits.values())))) - trained
        if not val:  # The draw fell on old rows alone.
            new = [row for row in table.rows(TRAIN) if row.unit not in trained]
            again = hold_out(new, _VAL_SHARE, seed, by_class=False)
            val = {row.unit for row in again if row.split == VAL}
        return tuple(
            replace(row, split=VAL if row.unit in val else TRAIN)
            if row.split in (TRAIN, VAL)
            else row
            for row in table.records
        )

    def _without_trained_val_rows(self, table: Table, identities: dict[str, str]) -> Table:
        kept = tuple(
            row
            for row in table.records
            if row.split != table.val_split
            or self.lineage.split_of(row, identities[row.image]) != TRAIN
        )
        if not (count := len(table) - len(kept)):
            return table
        why = f"left out {counted(count, 'validation row')} that an earlier run was trained on"
        return replace(
            table, records=kept, notes=(*table.notes, why), left_out=(*table.left_out, why)
        )


def _is_val(split: str) -> bool:
    return split_kind(split) == VAL


def source_run(settings: Settings, folder: RunFolder) -> Run:
    """Once the new run has a model of its own, it resumes without the old one."""
    return Run(folder.path if folder.model.exists() else str(settings.init_from))


def inherit(settings: Settings, folder: RunFolder, brings_weights: bool) -> Settings:
    """The settings, with those that any `init_from` takes from its run."""
    if not settings.init_from:
        return settings
    if brings_weights:
        raise InputError("init_from brings a model of its own; leave out model and backbone")
    run, given = source_run(settings, folder), settings.given
    source, old = run.folder.path, run.settings
    if not run.source.has_pixels:
        raise InputError(f"{source} takes region features, and a table gives images")
    if settings.glove:
        raise InputError(f"the word embeddings come from {source}; leave out --glove")
    always = names_with(init_from="always")  # These shape the model, which is carried over whole.
    fixed = always if settings.dtype in (None, "float32") else [*always, "dtype"]
    if conflicts := [
        f"the model in {source} has {name} {getattr(old, name)!r}, which can't become {new!r}"
        for name in fixed
        if name in given and (new := getattr(settings, name)) != getattr(old, name)
    ]:
        raise InputError(*conflicts)
    taken = [*always, *(name for name in names_with(init_from="by default") if name not in given)]
    if old.exclusive == "off" and "exclusive" not in given:  # Its scores stay what they were.
        taken.append("exclusive")
    if "max_words" not in given:  # Any length suits the weights, so a new run's table may raise it.
        keep = replace if run.folder == folder else filled_in
        settings = keep(settings, max_words=old.max_words)
    values = {name: getattr(old, name) for name in taken}
    if values.get("trainable_blocks") == 0 and (settings.asks_for_aux or settings.view_loss):
        values["trainable_blocks"] = 2  # As in a new run: these need a backbone that trains.
    return replace(settings, **values)


def pretrained_versions(settings: Settings) -> dict[str, str | None]:
    """Of the files that a new run's backbone and text encoder came from."""
    if settings.init_from and (source := RunFolder.named(settings.init_from)).manifest.exists():
        versions = source.read_manifest().versions
        return {part: versions.get(part) for part in PRETRAINED}
    return {part: version_of(name) for part in PRETRAINED if (name := getattr(settings, part))}


def backbone_folder(settings: Settings) -> str | None:
    """A text head needs it again for new labels, perhaps from another directory."""
    if settings.init_from and (source := RunFolder.named(settings.init_from)).manifest.exists():
        return source.read_manifest().backbone_folder
    folder = canonical(settings.backbone)
    return folder if reads_text(settings.head) and Path(folder).is_dir() else None


def replacement_warnings(folder: RunFolder, begun: Manifest | None) -> list[str]:
    """One for each pretrained part whose files are not those that the run began with."""
    if not begun or begun.settings.init_from:
        return []
    names = {part: getattr(begun.settings, part) for part in PRETRAINED if part in begun.versions}
    return [
        f"{name} has been replaced since {folder.path} began. The run keeps its own weights"
        for part, name in names.items()
        if version_of(name) not in (None, begun.versions[part])
    ]


def stored_own_model(settings: Settings, table: Table, folder: RunFolder) -> dict[str, Any]:
    """No settings can build a user's own model, so its `Parts` come from the stored run."""
    if not (folder.has_progress or settings.init_from):
        return {}
    old = folder.read_manifest().settings if folder.has_progress else settings
    if old.model in MODELS and (settings.init_from or not old.backbone.startswith(OWN)):
        return {}
    if not (settings.init_from or folder.model.exists()):
        raise InputError(
            f"{folder.path} trains a model from your own script, and has not saved it yet. Run "
            "that script again, with resume=True"
        )
    run = source_run(settings, folder)
    if settings.init_from and run.labels != table.labels:
        raise InputError(
            f"{run.folder.path} holds your own model, which has no outputs for the new "
            f"labels of {table.source}. Give it a new head, and pass it to rk.train as model="
        )
    model = run.load_model()
    encoder = run.manifest.model.encoder
    return {"model": model, "backbone": run.backbone_of(model), "encoder": encoder}
