"""Finding a benchmark's files, and reading their entries."""

import codecs
import gzip
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from relvit_keras.errors import InputError
from relvit_keras.progress import progress

PathLike = str | os.PathLike[str]
_Entry = TypeVar("_Entry")
# Each archive may have been unpacked into a folder of its own.
_DEPTHS = ("", "*/", "*/*/")


@dataclass(frozen=True)
class Download:
    """What a benchmark's makers distribute, and where: for messages."""

    name: str
    site: str

    def fault(self, path: Path, cause: object) -> InputError:
        return InputError(f"{path}: {cause}. It comes from {self.name}, at {self.site}")

    def find(self, folder: PathLike, name: str) -> Path:
        """The file of this name in `folder` or just below, gzipped or not."""
        if found := look_for(folder, name):
            return found
        if not absolute(folder).is_dir():
            raise self.fault(Path(folder, name), f"no such file, as {folder} is not a folder")
        raise self.fault(Path(folder, name), "no such file, here or in a subfolder")

    def read(self, path: Path) -> bytes:
        try:
            with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
                return file.read()
        except (OSError, EOFError, zlib.error) as error:
            raise self.fault(path, getattr(error, "strerror", None) or error) from error

    def decode(self, path: Path, kind: type[_Entry]) -> _Entry:
        """The whole of a JSON file, checked against `kind`."""
        try:
            return msgspec.json.decode(self.read(path).removeprefix(codecs.BOM_UTF8), type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self.fault(path, f"not the expected JSON ({error})") from error

    def entries(
        self, path: Path, kind: type[_Entry], under: str | None
    ) -> Iterator[tuple[str, _Entry]]:
        """(key or place, entry) of a JSON object, or of a list that is bare or `under` a key.

        Each is decoded in its turn, and only in the fields of `kind`. As Python objects, all of
        GQA's training file would take ten times its size.
        """
        items: list[msgspec.Raw] | dict[str, msgspec.Raw]
        items = self.decode(path, list[msgspec.Raw] | dict[str, msgspec.Raw])  # type: ignore[arg-type]
        if under and isinstance(items, dict):
            try:
                items = msgspec.json.decode(items[under], type=list[msgspec.Raw])
            except (KeyError, msgspec.DecodeError) as error:
                raise self.fault(path, f"it has no list of {under!r}") from error
        if not items:
            raise self.fault(path, "it has no entries")
        if not under and isinstance(items, list):
            raise self.fault(path, "it is a list, and not an object with an entry for each id")

        decoder = msgspec.json.Decoder(kind, strict=False)  # An id may be saved as "7" or 7.0.
        pairs = items.items() if isinstance(items, dict) else enumerate(items)
        for key, item in progress(pairs, f"Reading {path.name}", len(items)):
            try:
                yield str(key), decoder.decode(item)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise self.fault(path, f"entry {key}: {error}") from error


def look_for(folder: PathLike, name: str) -> Path | None:
    root = absolute(folder)
    for depth in _DEPTHS:
        found = sorted(root.glob(depth + name)) or sorted(root.glob(f"{depth}{name}.gz"))
        if len({path.resolve() for path in found}) > 1:
            raise InputError(f"both {found[0]} and {found[1]} exist, so which? Move one away")
        if found:
            return found[0]
    return None


def absolute(path: PathLike) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
