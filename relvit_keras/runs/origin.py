"""Which run an export came from, and which runs may follow it. This loads no backend."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from relvit_keras.errors import InputError
from relvit_keras.serving.versions import last_card

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run


def origin_of(run: "Run") -> dict[str, Any]:
    """A card's `source`. An export holds no path, so it knows the run's folder by a digest."""
    place = run.folder.hub_name.partition("@")[0].encode() or bytes(run.folder.path.resolve())
    return {
        "run": run.folder.name,
        "folder": hashlib.sha256(place).hexdigest(),
        "model": run.settings.model,
        "sha256": run.model_sha256,
        "parser": run.manifest.versions.get("parser"),
    }


def require_successor(run: "Run", folder: Path, format: str) -> None:
    """For a `folder` that is named after the run, as unrelated runs may share a name."""
    if (card := last_card(folder, format)) is None:
        return
    last = card.get("source") or {}
    is_related = last.get("sha256") in (run.model_sha256, *run.manifest.ancestors)
    if is_related or last.get("folder") == origin_of(run)["folder"]:
        return
    whence = "is from a run in another folder" if "folder" in last else "may be from any run"
    raise InputError(
        f"the last version in {folder} {whence}, and {run.folder.path} does not descend from it",
        hint=f"To export a separate model, give --to {folder.with_name('NAME')}. To replace that "
        f"one, give --to {folder}",
    )
