"""A model's numbered folders. TF Serving loads one as soon as it sees it, so it appears whole."""

import errno
from collections.abc import Callable
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

from relvit_keras.errors import InputError, some_of

_CONFIG = "models.config"


def add_version(folder: Path, write: Callable[[Path], object]) -> Path:
    """Have `write` make a hidden folder, and then give it the next number."""
    require_model_folder(folder)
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


def config_advice(folder: Path) -> list[str]:
    """What the model config beside `folder`, if there is one, needs before it serves this model."""
    from google.protobuf import text_format
    from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

    if not (config := folder.parent / _CONFIG).is_file():
        return []
    try:
        entries = text_format.Parse(config.read_bytes(), ModelServerConfig()).model_config_list
    except (text_format.ParseError, UnicodeError) as error:
        return [f"TF Serving won't read {config}: {error}"]
    named = [Path(entry.base_path).name for entry in entries.config]
    advice = [] if folder.resolve().name in named else [f"To serve it, name it in {config}"]
    if absent := [name for name in named if not config.with_name(name).is_dir()]:
        advice.append(f"Until {some_of(absent)} is exported or out of {config}, no model will load")
    return advice


def _number(draft: Path, folder: Path) -> Path:
    taken = [int(path.name) for path in folder.iterdir() if path.name.isdecimal()]
    numbers = count(max(taken, default=0) + 1)
    while True:
        try:
            return draft.rename(folder / str(next(numbers)))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # Another export came first.
                raise


def require_model_folder(folder: Path) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file; an export needs a folder")
    if "[" in str(folder.absolute()):  # TensorFlow finds its variables by a glob.
        raise InputError(f"{folder.absolute()}: TensorFlow can't load from a path that holds '['")
    if (folder / _CONFIG).exists():
        raise InputError(f"{folder} holds every model; export to one's own, {folder / 'NAME'}")
    if (folder / "saved_model.pb").exists():
        raise InputError(f"{folder} is one version; export to its model's folder, {folder.parent}")
