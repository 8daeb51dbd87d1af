"""Finding the image files in a folder."""

import os
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from relvit_keras.errors import InputError, counted, some_of

# Pillow can't open these unaided. Listing them turns a silent omission into a reported problem.
_PHONE_SUFFIXES = {".heic", ".heif", ".hif"}
_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
# Pictures that are not read from a folder, because few are photos or Pillow can't open them.
_OTHER_PICTURES = {
    ".arw", ".cr2", ".cr3", ".dcm", ".dds", ".dng", ".exr", ".ico", ".j2k", ".jp2", ".jxl", ".nef",
    ".nii", ".orf", ".pcx", ".psd", ".qoi", ".raf", ".raw", ".rw2", ".svg", ".tga",
}  # fmt: skip
_PAPERWORK = {
    ".csv", ".db", ".ini", ".json", ".jsonl", ".md", ".tsv", ".txt", ".xml", ".yaml", ".yml",
}  # fmt: skip


@cache
def _image_suffixes() -> frozenset[str]:
    known = Image.registered_extensions()
    return frozenset(_PHONE_SUFFIXES | {suffix for suffix in known if known[suffix] in _FORMATS})


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _image_suffixes()


def visible(folder: Path) -> list[Path]:
    """What a folder holds, sorted, without what systems and archivers hide there."""
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from error
    return [folder / name for name in sorted(names) if not name.startswith((".", "__MACOSX"))]


def subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if os.path.isdir(path)]


class Listing(NamedTuple):
    """What is under a folder. `closed` has the cause for each folder that was not entered."""

    images: list[Path]
    others: list[Path]
    closed: dict[Path, str]


def walk(folder: Path, levels: int | None = None) -> Listing:
    """In sorted order, through linked folders, and at most `levels` folders down."""
    found = Listing([], [], {})

    def enter(inner: Path, above: tuple[Path, ...]) -> None:
        real = Path(os.path.realpath(inner))
        if any(path.is_relative_to(real) for path in above):
            found.closed[inner] = "a link back to a folder above"
        elif above and not os.access(inner, os.R_OK | os.X_OK):
            found.closed[inner] = "a folder that can't be opened"
        else:
            for path in visible(inner):
                if not os.path.isdir(path):
                    (found.images if has_image_suffix(path.name) else found.others).append(path)
                elif levels is None or len(above) < levels:
                    enter(path, (*above, real))

    enter(folder, ())
    return found


def image_files(folder: Path) -> tuple[list[Path], list[str]]:
    """Every image under a folder and its linked folders, sorted, and notes on what is left out."""
    images, others, closed = walk(folder)
    passed = defaultdict(list)
    for path, cause in (*closed.items(), *((path, _why_it_matters(path)) for path in others)):
        if cause:
            passed[cause].append(os.path.relpath(path, folder))
    return images, [
        f"passed over {counted(len(paths), 'path')} ({some_of(paths, 2)}): {cause}"
        for cause, paths in passed.items()
    ]


def _why_it_matters(path: Path) -> str | None:
    """Of a file that has no image's suffix. A README beside the photos is not worth a warning."""
    if not os.path.exists(path):
        return "a link that leads nowhere"
    if path.suffix.lower() in _OTHER_PICTURES:
        return "a format that is not read from folders; convert it to JPEG or PNG"
    if path.suffix.lower() not in _PAPERWORK and path.is_file() and _starts_as_image(path):
        return "an image without an image's suffix; rename it, or list it in a table"
    return None


def _starts_as_image(path: Path) -> bool:
    try:
        with Image.open(path, formats=["JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF"]):
            return True
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        return isinstance(error, Image.DecompressionBombError)
