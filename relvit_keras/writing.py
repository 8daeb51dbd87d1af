"""Files that are written whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from relvit_keras.errors import InputError

PARTIAL = ".partial."


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` once it is whole and on the disk."""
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
