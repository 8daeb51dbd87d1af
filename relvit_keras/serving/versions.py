"""A model's numbered folders. TF Serving loads one as soon as it sees it, so it appears whole."""

import errno
from collections.abc import Callable
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

from relvit_keras.errors import InputError

_CONFIG = "models.config"


def add_version(folder: Path, write: Callable[[Path], object]) -> Path:
    """Have `write` make a hidden folder, and then give it the next number."""
    _require_model_folder(folder)
    made = list(takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
            # One level down, since only its owner may read a temporary folder itself.
            write(draft := Path(staging, "version").absolute())
            return _number(draft, folder)
    except BaseException:
        with suppress(OSError):
            for path in made:
                path.rmdir()
        raise


def missing_config(folder: Path) -> Path | None:
    """The model config beside `folder`, if there is one and it doesn't name this model."""
    config = folder.parent / _CONFIG
    name = f'"{folder.resolve().name}"'.encode()
    return config if config.is_file() and name not in config.read_bytes() else None


def _number(draft: Path, folder: Path) -> Path:
    taken = [int(path.name) for path in folder.iterdir() if path.name.isdecimal()]
    numbers = count(max(taken, default=0) + 1)
    while True:
        try:
            return draft.rename(folder / str(next(numbers)))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # Another export came first.
                raise


def _require_model_folder(folder: Path) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file; an export needs a folder")
    if (folder / _CONFIG).exists():
        raise InputError(f"{folder} holds every model; export to one's own, {folder / 'NAME'}")
    if (folder / "saved_model.pb").exists():
        raise InputError(f"{folder} is one version; export to its model's folder, {folder.parent}")
