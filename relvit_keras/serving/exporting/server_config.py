"""`models.config`, the list of models that TF Serving loads.

The server waits for every model on the list before it opens a port, and before it reads the file
again. So a model joins the list only once it has a version.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from relvit_keras.errors import InputError, some_of
from relvit_keras.serving.exporting.versions import CONFIG, numbers_in
from relvit_keras.writing import replacing

_USUAL_REPOSITORY = "savedmodels"
_MOUNT = PurePosixPath("/models")  # Where the compose file puts the repository.
_log = logging.getLogger(__name__)


def enlist(folder: Path) -> None:
    """Name the model in the config beside `folder`. In `savedmodels/`, a missing one is made."""
    folder = folder.absolute()
    file = folder.with_name(CONFIG)
    if not (file.is_file() or folder.parent.name == _USUAL_REPOSITORY):
        return
    try:
        with FileLock(file.with_name(f".{CONFIG}.lock")):
            problems = _enlist(folder.name, file)
    except (text_format.ParseError, UnicodeError) as error:
        problems = [f"TF Serving won't read {file}: {error}"]
    except (InputError, OSError) as error:
        problems = [f"to serve {folder.name}, add it to {file}, which can't be changed: {error}"]
    for problem in problems:  # No errors, since the export itself is in place.
        warnings.warn(problem, stacklevel=4)


def _enlist(name: str, file: Path) -> list[str]:
    text = file.read_text(encoding="utf-8-sig") if file.exists() else ""
    entries = _parse(text).model_config_list.config
    served = {entry.name: entry.base_path for entry in entries}
    paths = [PurePosixPath(path) for path in served.values() if path.startswith("/")]  # No buckets.
    # A server outside Docker has the repository elsewhere, which its other models tell.
    roots = (path.parent for path in paths if file.with_name(path.name or CONFIG).is_dir())
    root, problems = next(roots, _MOUNT), []
    if name in served and PurePosixPath(served[name]).name != name:
        problems.append(f"{name} is not served: {file} gives that name to {served[name]}")
    elif name not in (*served, *(path.name for path in paths)):
        with replacing(file) as partial:
            partial.write_text(_with_entry(text, name, root / name), encoding="utf-8")
        _log.info(f"Added {name} to {file}")
    here = [path.name for path in paths if path.parent == root]
    if absent := [other for other in here if not numbers_in(file.with_name(other))]:
        problems.append(
            f"TF Serving will wait for ever for {some_of(absent)}, which {file} names but which "
            "has no export. Export it, or remove its entry and restart the server"
        )
    return problems


def _with_entry(text: str, name: str, base_path: PurePosixPath) -> str:
    """The text with one more entry, and with its owner's comments and layout."""
    wanted = _parse(text)
    entry = wanted.model_config_list.config.add(
        name=name, base_path=str(base_path), model_platform="tensorflow"
    )
    lines = f"  config {{\n{text_format.MessageToString(entry, as_utf8=True, indent=4)}  }}\n"
    for candidate in _insertions(text, lines):
        with suppress(text_format.ParseError):
            if _parse(candidate) == wanted:
                return candidate
    return text_format.MessageToString(wanted, as_utf8=True)


def _insertions(text: str, lines: str) -> Iterator[str]:
    """Before each closing brace, since a comment may hold one too; or else in a new list."""
    at = len(text)
    while (at := text.rfind("}", 0, at)) >= 0:
        yield f"{text[:at].rstrip()}\n{lines}{text[at:]}"
    yield f"{text}\nmodel_config_list {{\n{lines}}}\n".lstrip()


def _parse(text: str) -> Any:
    return text_format.Parse(text, ModelServerConfig())
