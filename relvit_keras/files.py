"""Where the cache lies, files of JSON or of arrays, and writing a file whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from relvit_keras.errors import InputError

PARTIAL = ".partial."


def cache_path(name: str) -> Path:
    """A subfolder of `$RELVIT_CACHE`, or of the user's cache. All of it can be made again."""
    from platformdirs import user_cache_path  # Late, as backbones read JSON with only Keras here.

    return Path(os.environ.get("RELVIT_CACHE") or user_cache_path("relvit-keras"), name)


def cache_folder(name: str) -> Path:
    """The same, made if it is not there."""
    (folder := cache_path(name)).mkdir(parents=True, exist_ok=True)
    return folder


def without_folders(name: str) -> str:
    """For a file that is passed on. An absolute path tells of its owner, and is no use elsewhere.

    >>> [without_folders(name) for name in ("/home/me/bert/", r"C:\\me\\bert", "hf://google/bert")]
    ['./bert', './bert', 'hf://google/bert']
    """
    path = PureWindowsPath(name)  # It reads either system's paths.
    return f"./{path.name}" if path.root else name


def is_short_for(name: str, other: str) -> bool:
    """Whether `name` could be what `without_folders` left of `other`."""
    return name.startswith("./") and PureWindowsPath(name).name == PureWindowsPath(other).name


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not JSON ({error})") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: not a JSON object")
    return content


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` once it is whole and on the disk."""
    from safetensors import SafetensorError

    # In a folder, so that what a kill leaves of a library's own temporary files goes too.
    folder = path.with_name(PARTIAL + path.name)
    partial = folder / path.name
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        yield partial
        partial.chmod(folder.stat().st_mode & 0o666)  # safetensors would keep it to its owner.
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        kept = ". The one before it is kept" * path.exists()
        raise InputError(f"{path}: could not be written ({cause}){kept}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_json(path: Path, value: Any) -> None:
    text = json.dumps(value, indent=1, ensure_ascii=False) + "\n"
    with replacing(path) as partial:
        # A file's name may hold any byte, and JSON reads this escape back as it was.
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def read_arrays(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.numpy import load

    try:
        return load(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', 'not a whole file')}") from error


def read_npy(path: str) -> Any:
    import numpy as np

    try:
        return np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    from safetensors.numpy import save_file

    with replacing(path) as partial:
        save_file({name: array.copy(order="C") for name, array in arrays.items()}, partial)
