"""All that is decided about a run before it trains, and the checks on it. It loads no backend."""

import json
import os
import platform
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from relvit_keras._version import __version__
from relvit_keras.backbones.families import token_shape
from relvit_keras.backbones.sources import SIGLIP
from relvit_keras.data.examples import Epochs
from relvit_keras.data.tables.checks import require_class_count
from relvit_keras.data.tables.records import Table
from relvit_keras.data.tables.screening import require_trainable
from relvit_keras.data.tables.splits import without_made_val
from relvit_keras.errors import InputError
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.runs.folder import Manifest, ModelFacts, RunFolder, best_epoch
from relvit_keras.runs.migrate import TABLE_RULES, newer_than_recipe
from relvit_keras.runs.rows import read_rows
from relvit_keras.settings import FIELDS, Settings, filled_in, names_with, with_defaults
from relvit_keras.tasks.models import MODELS
from relvit_keras.tasks.sources import source_of
from relvit_keras.tasks.tables import task_of
from relvit_keras.training import init_from
from relvit_keras.training.check import require_room
from relvit_keras.training.checkpoint import TrainingState, read_training_state
from relvit_keras.training.default_backbone import with_backbone
from relvit_keras.training.folds import with_folds

if TYPE_CHECKING:
    from relvit_keras.training.inspect_model import Inspection

_LIBRARIES = ("keras", "keras-hub", "tensorflow", "jax", "torch", "numpy", "pillow")


@dataclass(frozen=True)
class Parts:
    """What a caller of `train` brings. Those left as None follow from the settings.

    Attributes:
        metrics: Those that the model came compiled with, as is `run_eagerly`.
        inspection: Of `model`.
        is_watched: Whether callbacks follow its epochs, or other runs are compared with them.
    """

    model: Any = None
    backbone: Any = None
    encoder: QuestionEncoder | None = None
    optimizer: Any = None
    loss: Any = None
    metrics: Sequence[Any] = ()
    run_eagerly: bool = False
    inspection: "Inspection | None" = None
    is_watched: bool = False

    @property
    def brings_weights(self) -> bool:
        return self.model is not None or self.backbone is not None

    @property
    def needs_epochs(self) -> bool:
        return bool(self.is_watched or self.brings_weights or self.optimizer or self.loss)


@dataclass(frozen=True)
class RunSpec:
    """One run's rows, settings and model, and where it resumes.

    Attributes:
        table: The rows to train on. A resumed run's are those that it stored.
        resolved: The settings with their defaults filled in. A resumed run's are its own.
        begun: The description of the run in `folder`, if this resumes one.
        images_moved: Whether that run has other paths for the images than `table`.
        parent: What it takes from the run that it starts from.
        state: How far that run has come.
        stamp: The folder's, as all this was read from it.
        from_model: The settings that the model tells, once `with_model` has been called.
        facts: What no setting says of it, if it is compiled.
    """

    folder: RunFolder
    table: Table
    resolved: Settings
    parts: Parts
    begun: Manifest | None
    images_moved: bool
    parent: init_from.Parent
    state: TrainingState
    stamp: list[int]
    from_model: Mapping[str, Any] = field(default_factory=dict)
    facts: ModelFacts | None = None

    @classmethod
    def resolve(
        cls,
        out: str | os.PathLike[str],
        table: Table,
        given: Settings,
        resume: bool,
        *,
        parts: Parts | None = None,
        skip_bad_images: bool = False,
        own_batches: bool = False,
    ) -> Self:
        """Fill in the defaults, and refuse what can't be trained. This writes nothing.

        Args:
            parts: For `train`, which checks the images and builds the model. Without them, a
                script does both.
            own_batches: Whether that script reads `table` itself, so that no other rows will do.
        """
        folder = RunFolder(Path(out))
        folder.require_free(table, resume)
        stamp, begun = folder.stamp(), folder.read_manifest() if folder.has_progress else None
        images_moved, parent = False, init_from.Parent()
        if parts:
            require_class_count(table)
            given = init_from.inherit(given, folder, parts.brings_weights)
            parent = init_from.Parent.of(given, folder, begun, parts.model, parts.backbone)
            table = parent.with_labels(table)
        elif given.init_from and not begun:
            raise InputError(
                "init_from is for rk.train. A script brings its own model, so build that on "
                f"rk.load_run({given.init_from!r}).model"
            )
        if begun:
            if parts and begun.table_rules == TABLE_RULES:  # Else its rows need not be the run's.
                table = _screened(table, given, parent, skip_bad_images)
            table = _as_trained_on(table, begun.settings)
            table, images_moved = _stored_rows(folder, begun, table, given, own_batches)
        if parts:
            parts, given = _with_own_parts(folder, parts, table, given)

        settings = _with_defaults(given, table, parts, begun)
        if begun:
            settings = _stored_settings(folder, begun, settings)
        if parts:
            _require_ready(table, settings, parts)
        if parts and not begun:  # Opening every image is slow, so it follows the other checks.
            whole, table = table, _screened(table, given, parent, skip_bad_images)
            if table.records != whole.records:  # Some defaults depend on the rows.
                settings = _with_defaults(given, table, parts, begun)
            table = task_of(table).with_concepts(_as_trained_on(table, settings), settings)
            require_room(table, settings, _token_shape(settings, parts))

        state = _training_state(folder)
        parts = parts or Parts()
        spec = cls(folder, table, settings, parts, begun, images_moved, parent, state, stamp)
        if folder.has_lost_checkpoint and spec.epochs:
            raise InputError(
                f"{folder.checkpoint} is missing, so the run can't go on, and starting over would "
                "replace its trained model. Put the checkpoint back, or train in a new folder, "
                f"perhaps with --init-from {out}"
            )
        return spec

    def with_model(
        self,
        model: Any,
        backbone: Any = None,
        encoder: QuestionEncoder | None = None,
        image_side: int | None = None,
        is_fitting: bool = False,
    ) -> Self:
        """Take over what the model tells. Raises if a given setting or the stored run differs.

        A model that has no weights yet tells the rest once it `is_fitting`.
        """
        from relvit_keras.training import inspect_model as reading

        backbone = self.parts.backbone if backbone is None else backbone
        encoder, found = encoder or self.parts.encoder, self.parts.inspection
        if found is None or not (found.is_built and found.is_of(model)):
            found = reading.inspect_model(
                model, self.table, self.resolved, backbone, encoder, image_side
            )
        parts = replace(self.parts, backbone=backbone, encoder=encoder, inspection=found)
        spec = replace(self, parts=parts)
        if not (self.begun or self.parent.ancestors):
            spec = replace(spec, parent=init_from.Parent.of_weights(model))
            spec.parent.require_unseen_val_rows(self.table, source_of(self.resolved))
        if self.begun and self.begun.trusted:
            return spec
        values = found.settings | reading.of_training(model, self.table, self.resolved)
        if values["aux"] != "none" and values.get("trainable_blocks") == 0:
            del values["trainable_blocks"]  # It was frozen after `RelViT` was made.
        reading.require_agreement(self.resolved, values)
        spec = replace(spec, from_model=values)
        if not (model.compiled and (found.is_built or is_fitting)):
            return spec
        decided = [name for name, value in values.items() if value != getattr(self.resolved, name)]
        facts = reading.facts_of(model, found, spec.settings, sorted(decided))
        if self.begun:
            # Any other optimizer's rates are state, which the checkpoint holds.
            rates = () if facts.optimizer == reading.FINE_TUNING else reading.RATES
            before, now = _flat(self.begun.settings, self.begun.model), _flat(spec.settings, facts)
            names = (before | now).keys() - {*rates, "decided", "own_classes"}
            _require_unchanged(self.folder, before, now, names)
        return replace(spec, facts=facts)

    def with_framing(self, framing: str) -> Self:
        """That of a script's own batches. Prediction must frame an image as training did."""
        known = self.begun.settings.framing if self.begun else self.resolved.given.get("framing")
        if known not in (None, framing):
            raise InputError(
                f"the run's framing is {known!r}, and the batches' is {framing!r}. Make them with "
                f"batches(..., framing={known!r})"
            )
        return self.with_found(framing=framing)

    def with_found(self, **settings: Any) -> Self:
        """Settings that only the work itself can tell."""
        return replace(self, resolved=filled_in(self.resolved, **settings))

    @cached_property
    def settings(self) -> Settings:
        return filled_in(self.resolved, **self.from_model)

    @property
    def score(self) -> str:
        """The name of the one that chooses the best epoch."""
        return f"val_{task_of(self.table).metric}"

    @property
    def epochs(self) -> Epochs:
        """Those that are still to train."""
        done = len(self.state.history)
        is_over = self.state.stopped_early or self.is_out_of_patience(self.state)
        left = Epochs(done, done if is_over else self.settings.epochs or 0, self.state.batches)
        if not self.begun:
            return left
        return replace(left, framing=self.begun.settings.framing, mirror=self.begun.settings.mirror)

    @property
    def finished(self) -> bool:
        return bool(self.begun) and not self.epochs

    def is_out_of_patience(self, state: TrainingState) -> bool:
        """Epoch 0 does not count: the first epochs start below the probe, while they improve."""
        patience, history = self.settings.patience, state.history
        if not (patience and history and self.table.val_split):
            return False
        return len(history) - best_epoch(history, self.score) >= patience

    def manifest(self, backend: str) -> Manifest:
        """For a new run, whose model is compiled."""
        assert self.facts and self.parts.inspection
        table, encoder = self.table, self.parts.inspection.encoder
        settings = replace(self.settings, stored_views=self.settings.stored_views or 0)
        versions = {"relvit_keras": __version__, "python": platform.python_version()}
        for name in _LIBRARIES:
            with suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        lays_out = bool(encoder and encoder.num_layers)
        pretrained = {"parser": task_of(table).parser_version(table, settings, lays_out)}
        pretrained |= init_from.pretrained_versions(settings)
        return Manifest(
            table=str(table.source),
            backend=backend,
            settings=settings,
            given=list(self.resolved.given),
            versions=versions | {name: version for name, version in pretrained.items() if version},
            labels=table.labels,
            concepts=table.concepts,
            model=self.facts,
            left_out=list(table.left_out),
            reading=dict(table.reading),
            ancestors=list(self.parent.ancestors),
            backbone_folder=init_from.backbone_folder(settings),
        )


def _screened(
    table: Table, given: Settings, parent: init_from.Parent, skip_bad_images: bool
) -> Table:
    table = parent.with_labels(require_trainable(table, skip_bad_images=skip_bad_images))
    return parent.with_splits(table, source_of(given), given.seed)


def _with_own_parts(
    folder: RunFolder, parts: Parts, table: Table, given: Settings
) -> tuple[Parts, Settings]:
    """The parts ready to train, and the settings with what those say of themselves."""
    if given.regions:
        raise InputError("region features are for scripts: use rk.training.Experiment")
    if not parts.brings_weights:
        parts = replace(parts, **init_from.stored_own_model(given, table, folder))
    if parts.brings_weights or any((parts.encoder, parts.optimizer, parts.loss)):
        from relvit_keras.training.own_model import adopt

        parts, given = adopt(parts, given, table)
    if parts.model is None and given.model not in (None, *MODELS):
        raise InputError(f"the model {given.model!r} is your own; pass it as model=")
    return parts, given


def _as_trained_on(table: Table, settings: Settings) -> Table:
    return without_made_val(table) if (settings.folds or 0) > 1 else table


def _with_defaults(
    given: Settings, table: Table, parts: Parts | None, begun: Manifest | None
) -> Settings:
    if parts and not parts.needs_epochs and (not begun or begun.settings.backbone == SIGLIP):
        given = with_backbone(given, table)
    settings = with_defaults(given, table, brings_weights=bool(parts and parts.brings_weights))
    if not begun or begun.settings.folds:
        settings = with_folds(settings, table, needs_epochs=not parts or parts.needs_epochs)
    if parts and parts.model is not None and parts.backbone is None and not parts.optimizer:
        return filled_in(settings, backbone_learning_rate=settings.learning_rate)
    return settings


def _require_ready(table: Table, settings: Settings, parts: Parts) -> None:
    require_room(table, settings, _token_shape(settings, parts))
    task_of(table).require_ready(table, settings)


def _token_shape(settings: Settings, parts: Parts) -> tuple[int, int] | None:
    """It refuses a size that doesn't suit."""
    if settings.init_from or parts.brings_weights:  # The backbone is not at its name.
        return None
    return token_shape(settings.backbone, settings.image_side)


def _stored_rows(
    folder: RunFolder, begun: Manifest, table: Table, given: Settings, own_batches: bool
) -> tuple[Table, bool]:
    """The run's rows, with their images where `table` has them, and whether those have moved."""
    # Name the cause, not its effect: these decide which rows are held out.
    _require_unchanged(folder, _flat(begun.settings), _flat(given), ["seed", "init_from"])
    stored, source = read_rows(folder.rows), source_of(begun.settings)
    if begun.table_rules == TABLE_RULES or own_batches:
        derives_concepts = bool(begun.settings.concepts or not table.concepts)
        table = stored.matched_with(table, source, derives_concepts)
    else:
        table = stored.found_in(table, source)
    if begun.settings.init_from:  # Its outputs need not be the table's labels.
        table = replace(table, outputs=tuple(begun.labels))
    return table, stored.has_other_paths(table.records)


def _stored_settings(folder: RunFolder, begun: Manifest, settings: Settings) -> Settings:
    """A run keeps the defaults that it began with. What was or is given must be the same."""
    before, now = _flat(begun.settings), _flat(settings)
    chosen = {
        *begun.given,
        *settings.given,
        *(begun.settings.recipe or ()),
        *(settings.recipe or ()),
    }
    # What the model decided is left for it to decide again: see `with_model`.
    decided = set(begun.model.decided)
    _require_unchanged(
        folder, before, now, chosen - decided.difference(settings.given) - newer_than_recipe(begun)
    )
    kept = FIELDS.keys() - decided - set(names_with(resume="free"))
    return filled_in(settings, **{name: getattr(begun.settings, name) for name in kept})


def _require_unchanged(
    folder: RunFolder, before: Mapping[str, Any], now: Mapping[str, Any], names: Collection[str]
) -> None:
    free = names_with(resume="free")
    if changes := [
        f"{folder.path} began with {name} {before.get(name)!r:.200}, not {now.get(name)!r:.200}"
        for name in {**before, **now}
        if name in names and name not in free and before.get(name) != now.get(name)
    ]:
        raise InputError(*changes)


def _flat(settings: Settings, facts: ModelFacts | None = None) -> dict[str, Any]:
    """By name, as the manifest would hold them."""
    values, more = json.loads(json.dumps([asdict(settings), asdict(facts) if facts else {}]))
    relvit = {f"RelViT's {name}": value for name, value in (more.pop("relvit", 0) or {}).items()}
    return more | relvit | {**values, "recipe": None, **(values["recipe"] or {})}


def _training_state(folder: RunFolder) -> TrainingState:
    if folder.checkpoint.exists():
        return read_training_state(folder.checkpoint)
    if not (folder.has_lost_checkpoint and folder.history.exists()):
        return TrainingState([])
    history = [logs for logs in folder.read_history() if logs["epoch"]]
    # Final scores tell a run that `EarlyStopping` ended from one that was interrupted.
    return TrainingState(history, stopped_early=folder.has_final_scores)
