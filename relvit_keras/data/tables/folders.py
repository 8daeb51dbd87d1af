"""The formats of a folder. Each function gives the rows of a folder of its own, or None."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from relvit_keras.data.tables.class_folders import class_rows, read_class_folders
from relvit_keras.data.tables.cleaning import take_splits_from_paths
from relvit_keras.data.tables.columns import FOLDER, NONE, NoLabelsError
from relvit_keras.data.tables.data_folder import (
    BY_FOLDERS,
    DataFolder,
    Listed,
    in_splits,
    listed_splits,
)
from relvit_keras.data.tables.formats import is_labelme, read_sheet
from relvit_keras.data.tables.json_rows import json_values
from relvit_keras.data.tables.label_files import (
    joined_rows,
    label_sheets,
    require_no_unread_splits,
    splits_in_tables,
)
from relvit_keras.data.tables.locating import passed_over, relative
from relvit_keras.data.tables.names import (
    holds_images,
    spelling_key,
    split_in,
    split_kind,
    splits_of_folders,
)
from relvit_keras.data.tables.pascal_voc import read_pascal_voc
from relvit_keras.data.tables.records import TRAIN
from relvit_keras.data.tables.sheets import SAMPLE, Reading, Row, Sheet
from relvit_keras.data.tables.yolo import read_yolo, yolo_root
from relvit_keras.errors import InputError, counted, some_of


def read_folder(source: Path, reading: Reading) -> list[Row]:
    """`source` may also be the YAML file that describes a folder of YOLO's."""
    config = None if os.path.isdir(source) else source
    folder = DataFolder(yolo_root(config) if config else source, reading, config)
    formats = read_pascal_voc, read_yolo, _labelme, _label_files, read_class_folders
    tried = formats[-2:] if folder.by_folders else formats
    rows = next(filter(None, (read(folder) for read in tried)), None)
    if not rows:
        raise InputError(f"{source}: it holds no images, and no file that labels any")
    if reading.hints.split_column != NONE:
        rows = _with_splits(folder, rows)
    used = {row.image for row in rows}
    if unused := [relative(path, folder.root) for path in folder.images if str(path) not in used]:
        reading.notes.append(
            f"passed over {counted(len(unused), 'image')} ({some_of(unused, 2)}) that no label "
            "file or list of a split names"
        )
    reading.notes.extend(passed_over(folder.listing))
    return rows


def _with_splits(folder: DataFolder, rows: list[Row]) -> list[Row]:
    """From lists and the images' paths, or failing those from whatever else may hold rows out."""
    rows = in_splits(rows, listed_splits(folder))
    if not rows:
        raise InputError(f"{folder.root}: its lists of splits name no image that has labels")
    take_splits_from_paths(rows)
    if _has_held_out(rows):
        return rows
    beside = splits_of_folders({str(row.file.parent) for row in rows if row.file != folder.root})
    listed: Listed = {
        row.image: [split] for row in rows if (split := beside.get(str(row.file.parent)))
    }
    if _has_held_out(found := in_splits(rows, listed or splits_in_tables(folder))):
        return found
    if folder.reading.need_labels:
        require_no_unread_splits(folder, rows)
    return rows


def _has_held_out(rows: Sequence[Row]) -> bool:
    return any(row.split and split_kind(row.split) != TRAIN for row in rows)


def _labelme(folder: DataFolder) -> None:
    """A JSON file for each image, which `read_sheet` refuses by name."""
    for file in list(filter(folder.is_sidecar, folder.files(".json")))[:SAMPLE]:
        values: list[tuple[int, Any]] = []
        with suppress(InputError):
            values, _ = json_values(file)
        if values and is_labelme(values[0][1]):
            read_sheet(file, folder.reading)


def _label_files(folder: DataFolder) -> list[Row] | None:
    """One table, or one for each split. Class folders may stand beside them."""
    reading, classes = folder.reading, []
    if reading.hints.label_column is None or folder.by_folders:
        with suppress(InputError):
            classes = class_rows(folder)
    are_classes = len({tuple(row.labels) for row in classes if row.labels}) > 1
    try:
        if not (sheets := label_sheets(folder)):
            return None
        try:
            rows = joined_rows(folder, sheets, reading)
        except NoLabelsError:  # It has captions, or only paths.
            if not are_classes:
                raise
            hints = replace(reading.hints, label_column=FOLDER)
            rows = joined_rows(folder, sheets, replace(reading, hints=hints))
            return _with_classes(rows, classes)
    except InputError as error:
        if not are_classes or folder.by_folders:
            raise
        raise InputError(*error.problems, f"{folder.root}: {BY_FOLDERS}") from error

    if rows[0].question is not None or not are_classes:
        return rows
    return _beside_classes(folder, sheets, rows, classes)


def _beside_classes(
    folder: DataFolder, sheets: Sequence[Sheet], rows: list[Row], classes: Sequence[Row]
) -> list[Row]:
    """The files may repeat the folders' classes, by name or by number, or label other images."""
    class_of = {row.image: row.labels[0] for row in classes if row.labels}
    inside = [row for row in rows if not holds_images(class_of.get(row.image, "images"))]
    if not inside and all(row.is_settled for row in rows):
        return [*(row for row in classes if row.split == TRAIN), *rows]
    pairs = {
        (spelling_key("|".join(row.labels or ())), spelling_key(class_of[row.image]))
        for row in inside
    }
    own, theirs = ({pair[side] for pair in pairs} for side in (0, 1))
    is_numbered = all(map(str.isdigit, own)) and len(pairs) == len(own) == len(theirs) > 1
    agree = is_numbered or all(label == name for label, name in pairs)
    if folder.by_folders or (agree and len(inside) == len(rows)):
        return _with_classes(rows, classes)
    if agree or len(theirs) < 2 or any(split_in(sheet.source.stem) for sheet in sheets):
        return rows
    raise InputError(
        f"{folder.root}: {relative(sheets[0].source, folder.root)} and the folders give different "
        f"labels. To take the file's, give that file, or name their column with --label-column. "
        f"{BY_FOLDERS}"
    )


def _with_classes(rows: Sequence[Row], classes: Sequence[Row]) -> list[Row]:
    """The folders give the labels, and the files only the splits and the groups."""
    class_of, listed = {row.image: row for row in classes}, {row.image for row in rows}
    found = []
    for row in rows:
        own = class_of.get(row.image, row)
        found.append(replace(row, labels=own.labels, split=row.split or own.split, is_typed=False))
    has_train = any(split_kind(row.split) == TRAIN for row in rows)
    return found + [
        row for row in classes if row.image not in listed and (row.split or not has_train)
    ]
