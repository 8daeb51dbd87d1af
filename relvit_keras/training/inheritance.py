"""What a run takes from an earlier one, or from itself when it resumes. It loads no backend."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from relvit_keras.backbones.sources import OWN, version_of
from relvit_keras.data.tables.records import Table
from relvit_keras.errors import InputError
from relvit_keras.runs.contents import Contents
from relvit_keras.runs.folder import RunFolder
from relvit_keras.settings import Settings, names_with
from relvit_keras.tasks.models import MODELS
from relvit_keras.training.parts import Parts

PRETRAINED = ("backbone", "text_encoder")


def source_run(settings: Settings, out: Path) -> Contents:
    """Once the new run has a model of its own, it resumes without the old one."""
    folder = RunFolder(out)
    return Contents(folder if folder.model.exists() else RunFolder(Path(str(settings.init_from))))


def inherit(settings: Settings, out: Path, given: Collection[str]) -> Settings:
    """The settings that `init_from` takes from its run. `given` names those that the user chose."""
    run = source_run(settings, out)
    source, old = run.folder.path, run.settings
    if not run.source.has_pixels:
        raise InputError(f"{source} takes region features, and a table gives images")
    if settings.glove:
        raise InputError(f"the word embeddings come from {source}; leave out --glove")
    always = names_with(init_from="always")  # These shape the model, which is carried over whole.
    fixed = always if settings.dtype == "float32" else [*always, "dtype"]
    if conflicts := [
        f"the model in {source} has {name} {getattr(old, name)!r}, which can't become {new!r}"
        for name in fixed
        if name in given and (new := getattr(settings, name)) != getattr(old, name)
    ]:
        raise InputError(*conflicts)
    taken = [*always, *(name for name in names_with(init_from="by default") if name not in given)]
    if old.exclusive == "off" and "exclusive" not in given:  # Its scores stay what they were.
        taken.append("exclusive")
    return replace(settings, **{name: getattr(old, name) for name in taken})


def pretrained_versions(folder: RunFolder, settings: Settings) -> dict[str, str | None]:
    """Of the files that a new run's backbone and text encoder came from."""
    if folder.has_progress:
        return {}
    if settings.init_from and (source := RunFolder(Path(settings.init_from))).manifest.exists():
        versions = source.read_manifest().versions
        return {part: versions.get(part) for part in PRETRAINED}
    return {part: version_of(name) for part in PRETRAINED if (name := getattr(settings, part))}


def own_model(folder: RunFolder) -> Any:
    """The model to resume with, if the files that it was built from could be others by now."""
    if not (folder.checkpoint.exists() and folder.model.exists()):
        return None
    return (
        Contents(folder).load_model()
        if folder.read_manifest().versions.keys() & PRETRAINED
        else None
    )


def replacement_warnings(folder: RunFolder) -> list[str]:
    """One for each pretrained part whose files are not those that the run began with."""
    if not folder.has_progress or (manifest := folder.read_manifest()).settings.init_from:
        return []
    names = {
        part: getattr(manifest.settings, part) for part in manifest.versions.keys() & PRETRAINED
    }
    return [
        f"{name} has been replaced since {folder.path} began. The run keeps its own weights"
        for part, name in names.items()
        if version_of(name) not in (None, manifest.versions[part])
    ]


def with_stored_model(parts: Parts, settings: Settings, table: Table, out: Path) -> Parts:
    """No settings can build a user's own model, so it comes from the stored run."""
    folder = RunFolder(out)
    if parts.brings_weights or not (folder.has_progress or settings.init_from):
        return parts
    old = folder.read_manifest().settings if folder.has_progress else settings
    if old.model in MODELS and (settings.init_from or not old.backbone.startswith(OWN)):
        return parts
    if not (settings.init_from or folder.model.exists()):
        raise InputError(
            f"{out} trains a model from your own script, and has not saved it yet. Run that script "
            "again, with resume=True"
        )
    run = source_run(settings, out)
    if settings.init_from and run.labels != table.labels:
        raise InputError(
            f"{run.folder.path} holds your own model, whose outputs can't be changed to the other "
            f"labels of {table.source}. Give it a new head, and pass it to rk.train as model="
        )
    model = run.load_model()
    return replace(parts, model=model, backbone=run.backbone_of(model), encoder=run.facts.encoder)
