"""All that upgrades what earlier releases stored. It acts on what is read, and changes no file.

Format 1 was written by two releases. The first is known by a `run.json` with no `model`: it took
its settings on trust, and never read them from the model.

A `.keras` file is opened by Keras, so there a class that gains an argument gives it a default.
Importing this loads no backend.
"""

import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from relvit_keras._version import __version__
from relvit_keras.backbones.families import own_image_size
from relvit_keras.backbones.positions import is_much_smaller
from relvit_keras.backbones.siglip import has_text_tower
from relvit_keras.data.tables.records import Table
from relvit_keras.errors import InputError
from relvit_keras.files import read_json
from relvit_keras.settings import DECLARED, FIELDS, Settings
from relvit_keras.tasks.tables import task_of, task_of_kind

if TYPE_CHECKING:
    from relvit_keras.runs.folder import Manifest, RunFolder

FORMAT_VERSION = 2
# Raise this with any change to the rows that a table is read as. A run that began under other
# rules resumes on its stored rows like any other, but is not compared with its table row by row.
TABLE_RULES = 3
# Defaults of format 1 that have changed since. A run that has one resumes with no flag for it.
_EARLIER_DEFAULTS = {
    "aux_schedule": "adaptive",
    "aux_weight": 0.1,
    "framing": "crop",
    "image_size": 224,
    "max_words": 46,
    "teacher_momentum": 0.999,
    "teacher_temperature": 0.04,
}
_SINCE_SIGLIP = {"aux_projection", "mirror", "view_loss"}


def upgrade_manifest(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """The content of a `run.json`, in the present format."""
    if (version := content.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path}: its format version is {version}, and relvit-keras {__version__} reads up to "
            f"{FORMAT_VERSION}. Upgrade relvit-keras"
        )
    try:
        return _from_format_1(content) if version == 1 else content
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path}: not a run's description ({error!r})") from error


def upgrade_model(model: Any, manifest: "Manifest", path: Path) -> None:
    """Give a model of the first release its backbone's name, and check its size."""
    from relvit_keras.models.backbone import Backbone
    from relvit_keras.models.wrapping import declared_image_size, find_backbone

    if not manifest.trusted:
        return
    settings = manifest.settings
    if isinstance(backbone := getattr(model, "backbone", None), Backbone):
        backbone._source = backbone._source or settings.backbone
    size = declared_image_size(model, find_backbone(model))
    if size and size != settings.image_size and not settings.regions:
        warnings.warn(
            f"{path} says that images are {settings.image_size} px, but its model was built for "
            f"{size} px. If it trained at {size} px, set image_size to that there",
            stacklevel=2,
        )


def upgrade_optimizer(optimizer: Any, manifest: "Manifest") -> None:
    """Before it is built. The first release gave a user's own head the backbone's rate."""
    from relvit_keras.backend.fine_tuning import fine_tuning_in

    if manifest.trusted and (tuning := fine_tuning_in(optimizer)):
        tuning.split_by_name()


def newer_than_checkpoint(stored: Collection[str]) -> set[str]:
    """The variables that a checkpoint may lack, and that then keep their initial values."""
    from relvit_keras.backend.fine_tuning import FACTORS

    return {FACTORS}.difference(stored)


def newer_than_recipe(manifest: "Manifest") -> set[str]:
    """The settings that a run's recipe has since come to give, and that the run does not take."""
    follows_authors = (manifest.settings.recipe or {}).get("settings") == "authors"
    return {"factored_loss"} if manifest.trusted and follows_authors else set()


def as_comparison_began(settings: Settings, table: Table, runs: Sequence["RunFolder"]) -> Settings:
    """A comparison's new runs must behave as those that it has, or it would compare releases."""
    begun = [read_json(run.manifest)["settings"] for run in runs if run.has_progress]
    if not begun:
        return settings
    model = settings.model or task_of(table).default_model
    stored = next((one for one in begun if one["model"] == model), begun[0])
    earlier = _before_they_existed(stored | {"model": model})
    if has_text_tower(settings.backbone):  # The first release had no such backbone.
        earlier = {name: earlier[name] for name in earlier.keys() & _SINCE_SIGLIP}
    elif "mirror" in earlier:  # Those releases cropped by default, too.
        earlier["framing"] = "crop"
    if not (settings.asks_for_aux or "aux_schedule" in earlier or task_of(table).is_guided):
        earlier.pop("aux_projection", None)  # It would turn RelViT on.
    if _settings_in_format_1(runs):
        earlier["image_size"] = _EARLIER_DEFAULTS["image_size"]
    return replace(settings, **{n: v for n, v in earlier.items() if n not in settings.given})


def require_comparable(settings: Settings, runs: Sequence["RunFolder"]) -> None:
    """For a comparison's new run. Format 1 resized every backbone's positions bicubically."""
    earlier = {one["backbone"] for one in _settings_in_format_1(runs)}
    name, size = settings.backbone, settings.image_side
    if name in earlier and is_much_smaller(size, own_image_size(name) or size):
        raise InputError(
            f"{name} now has other position embeddings at {size} px than in this comparison's "
            "runs, so a new run can't be compared with them. Compare in a new folder"
        )


def _settings_in_format_1(runs: Sequence["RunFolder"]) -> list[dict[str, Any]]:
    begun = (read_json(run.manifest) for run in runs if run.has_progress)
    return [one["settings"] for one in begun if one["format_version"] == 1]


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    stored, facts = content["settings"], content.get("model")
    settings = _before_they_existed(stored) | _among_recipes_choices(stored) | stored
    # It did not record what was given. Any setting may have been, unless the model decided it.
    decided = facts.get("decided", []) if facts else []
    given = [
        name
        for name, value in stored.items()
        if name not in decided and (name, value) not in _EARLIER_DEFAULTS.items()
    ]
    if facts:
        facts = facts | {"decided": [name for name in decided if name != "stored_views"]}
    else:
        facts = {"activation": task_of_kind(stored["model"]).activation}
        if stored.get("aux") == "relvit":  # The default, at that time.
            given.remove("aux")
    upgraded = {"settings": settings, "given": given, "model": facts}
    return {"table_rules": 1, "trusted": not content.get("model")} | content | upgraded


def _before_they_existed(stored: dict[str, Any]) -> dict[str, Any]:
    """An earlier release's behaviour, for each setting that a run lacks."""
    earlier = {
        "aux_projection": "mlp",
        "aux_schedule": "paper",
        "exclusive": "off",
        "factored_loss": "product",
        "mirror": True,
        "num_capsules": 8 if stored.get("preset") == "small" else 16,
        "probe": "off",
        "stored_views": 0,
        "view_loss": False,
    }
    return {
        name: value
        for name, value in earlier.items()
        if name not in stored and stored["model"] in (DECLARED[name].models or [stored["model"]])
    }


def _among_recipes_choices(stored: dict[str, Any]) -> dict[str, Any]:
    """Some settings began as a recipe's own flags."""
    found = {}
    for name, value in (stored.get("recipe") or {}).items():
        if name in DECLARED and name not in stored:
            with suppress(ValueError):  # The recipe meant something else by the name.
                msgspec.convert(value, FIELDS[name].type)
                DECLARED[name].require_valid(name, value)
                found[name] = value
    return found
