"""A model's numbered folders. TF Serving loads one as soon as it sees it, so it appears whole."""

import errno
from collections.abc import Callable
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

from relvit_keras.errors import InputError
from relvit_keras.serving.exporting.formats import FORMATS, SAVEDMODEL

CONFIG = "models.config"


def add_version(folder: Path, write: Callable[[Path], object], format: str = SAVEDMODEL) -> Path:
    """Have `write` make a hidden folder, and then give it the next number."""
    require_model_folder(folder, format)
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


def numbers_in(folder: Path) -> list[int]:
    paths = folder.iterdir() if folder.is_dir() else ()
    return [int(path.name) for path in paths if path.name.isdecimal()]


def _number(draft: Path, folder: Path) -> Path:
    numbers = count(max(numbers_in(folder), default=0) + 1)
    while True:
        try:
            return draft.rename(folder / str(next(numbers)))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # Another export came first.
                raise


def require_model_folder(folder: Path, format: str) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file; an export needs a folder")
    if format == SAVEDMODEL and "[" in str(folder.absolute()):  # Its variables are found by a glob.
        raise InputError(f"{folder.absolute()}: TensorFlow can't load from a path that holds '['")
    if (folder / CONFIG).exists():
        raise InputError(f"{folder} holds every model; export to one's own, {folder / 'NAME'}")
    if any((folder / row.file).exists() for row in FORMATS.values()):
        raise InputError(f"{folder} is one version; export to its model's folder, {folder.parent}")
    # A server would take another format's folder for its newest version, and fail to load it.
    for name, row in FORMATS.items():
        if name != format and any(folder.glob(f"[0-9]*/{row.file}")):
            raise InputError(
                f"{folder} holds {row.title} exports; give the {FORMATS[format].title} export a "
                "folder of its own"
            )
