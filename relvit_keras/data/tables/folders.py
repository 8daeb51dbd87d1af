"""A folder of class folders, read as records."""

from pathlib import Path
from unicodedata import normalize

from PIL import Image

from relvit_keras.data.tables.files import image_files as image_files
from relvit_keras.data.tables.records import TRAIN, Record, split_name
from relvit_keras.errors import InputError

# Pillow can't open these unaided. Listing them turns a silent omission into a reported problem.
_PHONE_SUFFIXES = {".heic", ".heif"}


def read_class_folders(root: Path, default_split: str) -> tuple[Record, ...]:
    """Read `root/CLASS/image`, or `root/SPLIT/CLASS/image` where `root/train` holds folders."""
    top = _subfolders(root)
    splits = [(root, default_split)]
    if any(split_name(_name(folder)) == TRAIN and _subfolders(folder) for folder in top):
        splits = [(folder, split_name(_name(folder))) for folder in top]

    suffixes = _PHONE_SUFFIXES | {
        suffix
        for suffix, kind in Image.registered_extensions().items()
        if kind in ("JPEG", "MPO", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
    }
    records, problems = [], []
    for folder, split in splits:
        for entry in _visible(folder, "*"):
            if entry.suffix.lower() in suffixes and entry.is_file():
                problems.append(f"{entry}: not in a class folder, so it has no label")
            label = (_name(entry),)
            records += [
                Record(str(path), label, label, split)
                for path in _visible(entry, "**/*")
                if path.suffix.lower() in suffixes
            ]
    if not records:
        raise InputError(
            f"{root}: no images in class folders; give a table's file, or such a folder"
        )
    if not any(_name(Path(row.image).parent) in row.labels for row in records):
        problems.append(
            f"{root}: every image is deeper than CLASS/image, as {records[0].image} is, so which "
            "folders are the classes? Give their parent, or name the training folder 'train'"
        )
    if problems:
        raise InputError(*problems)
    return tuple(records)


def _name(folder: Path) -> str:
    return normalize("NFC", folder.name.strip())


def _visible(folder: Path, pattern: str) -> list[Path]:
    return sorted(
        path
        for path in folder.glob(pattern)
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    )


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _visible(folder, "*") if path.is_dir()]
