"""A folder of class folders, read as records."""

from pathlib import Path
from unicodedata import normalize

from relvit_keras.data.tables.files import image_files, subfolders, visible
from relvit_keras.data.tables.records import TRAIN, Record, Table, split_name
from relvit_keras.data.tables.sheets import JSON_SUFFIXES
from relvit_keras.data.tables.split_names import (
    split_folder,
    split_kind,
    split_kinds,
    splits_of,
    usual_name,
)
from relvit_keras.errors import InputError, counted, some_of


def read_class_folders(root: Path, default_split: str) -> Table:
    """Read `root/CLASS/image`, or `root/SPLIT/CLASS/image` where `root/train` holds folders."""
    split_of = _split_folders(root)
    images, notes = image_files(root)
    depth = len(root.parts) + bool(split_of)
    records, loose, has_direct = [], [], False
    inner: set[str] = set()
    for path in images:
        if len(below := path.parts[depth:]) < 2:
            loose.append(path)
            continue
        label = (_name(below[0]),)
        split = split_of[path.parts[depth - 1]] if split_of else default_split
        records.append(Record(str(path), label, label, split))
        inner.update(below[1:-1])
        has_direct |= _name(below[-2]) in label
    problems = []
    if loose:
        others = f" (likewise {counted(len(loose) - 1, 'more image')})" * (len(loose) > 1)
        problems.append(f"{loose[0]}: not in a class folder, so it has no label{others}")
    if not records:
        problems = [f"{root}: no images in class folders; give a table's file, or such a folder"]
    elif not has_direct:
        problems.append(
            f"{root}: every image is deeper than CLASS/image, as {records[0].image} is, so which "
            "folders are the classes? Give their parent, or name the training folder 'train'"
        )
    table = Table(root, tuple(records))
    kinds = split_kinds(table.labels)
    like_splits = [label for label, kind in zip(table.labels, kinds, strict=True) if kind]
    if len(set(filter(None, kinds))) > 1:
        cause = f"the folders {some_of(like_splits)} look like splits"
        if like_splits == table.labels:
            problems.append(
                f"{root}: {cause}, not classes. Put class folders in each, or give a table"
            )
        notes.append(f"{cause}, and are read as classes")
    if problems:
        raise InputError(*problems, *(f"{root}: {hint}" for hint in _tables_in(root)))
    if name := split_folder(sorted(name for name in inner if split_kind(name) != TRAIN)):
        notes.append(
            f"a folder {name!r} inside a class is no split; the order is SPLIT/CLASS/image"
        )
    if len(table.labels) == 1:
        notes += _tables_in(root)
    return Table(root, table.records, notes=tuple(notes))


def _split_folders(root: Path) -> dict[str, str]:
    """Each top folder's split, or nothing if they are classes."""
    top = subfolders(root)
    names = {folder.name: _name(folder.name) for folder in top}
    training = [names[f.name] for f in top if split_kind(f.name) == TRAIN and subfolders(f)]
    if TRAIN in map(split_name, training):
        return {folder: split_name(name) for folder, name in names.items()}
    if training and all(map(split_kind, names)):
        return {folder: usual_name(name) for folder, name in names.items()}
    splits = splits_of(names)
    holds_classes = all(subfolders(f) for f in top if splits.get(f.name) == TRAIN)
    return (
        splits
        if splits.keys() == names.keys() and TRAIN in splits.values() and holds_classes
        else {}
    )


def _tables_in(root: Path) -> list[str]:
    suffixes = (".csv", ".tsv", *JSON_SUFFIXES)
    names = [path.name for path in visible(root) if path.suffix.lower() in suffixes]
    return [f"if its labels are in {some_of(names, 3)}, give that file instead"] * bool(names)


def _name(folder: str) -> str:
    return normalize("NFC", folder.strip())
