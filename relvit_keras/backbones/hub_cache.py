"""A Hugging Face model's files. The hub is asked only for those that its cache lacks."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from relvit_keras.errors import InputError
from relvit_keras.files import read_json

_log = logging.getLogger(__name__)
PREFIX = "hf://"
_WORTH_SAYING = 10**7  # Bytes.
# A model has one of these. Each JSON file lists the shards that the weights are split into.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model.weights.h5",
    "model.weights.json",
)
_SIGLIP_TOKENIZERS = ("tokenizer.model", "spiece.model")


def download(name: str, with_weights: bool, preprocessing: Sequence[str] | None = None) -> Path:
    """The folder of `hf://ORG/MODEL[@REVISION]`, with all that loading the model reads.

    Args:
        preprocessing: The files that say how to prepare its input. By default, an image model's.
    """
    folder = download_files(name, ["config.json"], [])
    model, commit = _model_and_revision(name)[0], folder.name  # The branch may move on meanwhile.
    config = read_json(folder / "config.json")
    for file in preprocessing or _image_preprocessing(config):
        _fetch(model, commit, file)
    if not with_weights:
        return folder

    if config.get("model_type") == "siglip":
        _fetch(model, commit, *_SIGLIP_TOKENIZERS)
    if not (weights := _fetch(model, commit, *_WEIGHTS)):
        raise InputError(f"{name}: it has no model.safetensors, and other formats are not read")
    for shard in _shards(weights):
        if not _fetch(model, commit, shard):
            raise InputError(f"{name}: {weights.name} lists {shard}, which the hub lacks")
    return folder


def download_files(name: str, needed: Sequence[str], optional: Sequence[str]) -> Path:
    """The folder of `hf://ORG/MODEL[@REVISION]`, with these files from one commit."""
    model, revision = _model_and_revision(name)
    for file in needed:
        if not (path := _fetch(model, revision, file)):
            raise InputError(f"{name}: it has no {file}")
        folder, revision = path.parent, path.parent.name
    for file in optional:
        _fetch(model, revision, file)
    return folder


def cached_commit(name: str) -> str | None:
    """The one that `download` would return, if all of its weights are in the cache."""
    with suppress(ValueError):  # No hub model has such a name.
        for weights in _look_up(*_model_and_revision(name), _WEIGHTS).values():
            if weights and all((weights.parent / shard).exists() for shard in _shards(weights)):
                return weights.parent.name
    return None


def _model_and_revision(name: str) -> tuple[str, str]:
    model, _, revision = name.removeprefix(PREFIX).partition("@")
    return model, revision or "main"


def _image_preprocessing(config: dict[str, Any]) -> list[str]:
    if "pretrained_cfg" in config:  # timm keeps it there.
        return []
    return ["image_converter.json" if "registered_name" in config else "preprocessor_config.json"]


def _shards(weights: Path) -> list[str]:
    places = read_json(weights).get("weight_map", {}) if weights.suffix == ".json" else {}
    # Keras lists several files for a layer whose weights are split among them.
    lists = ([files] if isinstance(files, str) else files for files in places.values())
    return sorted({file for files in lists for file in files})


def _look_up(model: str, revision: str, files: Sequence[str]) -> dict[str, Path | None]:
    """Each file's cached copy, or None. One that the hub has said it lacks is left out."""
    from huggingface_hub import try_to_load_from_cache

    found = {file: try_to_load_from_cache(model, file, revision=revision) for file in files}
    return {
        file: Path(path) if path else None
        for file, path in found.items()
        if isinstance(path, str | None)
    }


def _fetch(model: str, revision: str, *alternatives: str) -> Path | None:
    """One of these files, from the cache if any is there. None if the model has none of them."""
    import huggingface_hub as hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    file = alternatives[0]
    try:
        copies = _look_up(model, revision, alternatives)
        if cached := next(filter(None, copies.values()), None):
            return cached
        for file in copies:
            # The download itself would try a silent hub again and again, for minutes.
            with suppress(RemoteEntryNotFoundError):
                url = hub.hf_hub_url(model, file, revision=revision)
                found = hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
                if (size := found.size or 0) >= _WORTH_SAYING:
                    where = hub.constants.HF_HUB_CACHE
                    _log.info(f"Downloading {size / 1e6:,.0f} MB of {model} to {where}, once.")
            with suppress(RemoteEntryNotFoundError):  # The cache remembers that.
                return Path(hub.hf_hub_download(model, file, revision=revision))
    except Exception as error:  # It passes on its HTTP library's errors, which share no base.
        cause = _cause(error, model, revision)
        raise InputError(f"{PREFIX}{model}: could not download {file}. {cause}") from error
    return None


def _cause(error: Exception, model: str, revision: str) -> str:
    from huggingface_hub import constants, errors

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"The model is gated: ask for access at {constants.ENDPOINT}/{model}, and {log_in}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"The hub shows no such model. Check the name; if the model is private, {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"The model has no revision {revision!r}"
    said = " ".join(str(error).split()).rstrip(".")
    return f"{type(error).__name__}: {said}. Check the connection, or give a local folder"
