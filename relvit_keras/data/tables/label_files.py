"""Finding the tables in a data set's folder, and joining those of its splits."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

from relvit_keras.data.tables.cells import read_rows
from relvit_keras.data.tables.columns import NONE, ROBOFLOW_CLASSES, NoLabelsError, names_images
from relvit_keras.data.tables.data_folder import DataFolder, Listed, bytes_of, is_trainval
from relvit_keras.data.tables.formats import NOT_TEXT, read_sheet
from relvit_keras.data.tables.json_rows import JSON_SUFFIXES
from relvit_keras.data.tables.locating import relative
from relvit_keras.data.tables.names import (
    has_image_suffix,
    holds_images,
    split_in,
    split_kind,
    usual_name,
)
from relvit_keras.data.tables.pascal_voc import top_tag
from relvit_keras.data.tables.records import TEST, TRAIN
from relvit_keras.data.tables.sheets import NO_HINTS, SAMPLE, Reading, Row, Sheet, is_number
from relvit_keras.data.tables.table_file import column_key
from relvit_keras.errors import InputError, some_of

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xml", *JSON_SUFFIXES, *NOT_TEXT)
_TOOLS_FILES = re.compile(
    rf"(metadata|labels?|annotations?)\.\w+|{ROBOFLOW_CLASSES}|_annotations\..+", re.IGNORECASE
)
_OF_SPLITS = re.compile(r"split|partition", re.IGNORECASE)
_NO_TABLES = re.compile(r"readme|licen[sc]e|copyright|submission|^~\$", re.IGNORECASE)


def label_sheets(folder: DataFolder) -> list[Sheet]:
    """Those that name images, near the top, and not in what may be a class's folder."""
    inner = {folder.folders_of(image)[:depth] for image in folder.images for depth in (1, 2)}
    if len(tops := {names for names in inner if len(names) < 2}) == 1:
        inner -= tops  # It holds all the images.
    files = []
    for file in folder.files(*_TABLE_SUFFIXES):
        names = folder.folders_of(file)
        is_apart = names not in inner or all(
            split_in(name) or holds_images(name) or name == "data" for name in names
        )
        is_near = len(names) <= 2 and (is_apart or _TOOLS_FILES.fullmatch(file.name))
        is_list = file in folder.lists or file in folder.tables or "ImageSets" in names
        if is_near and not (is_list or folder.is_sidecar(file) or _NO_TABLES.search(file.name)):
            files.append(file)
    files = [
        file for file in files if file.suffix.lower() != ".xml" or top_tag(file) == "annotations"
    ]
    converted = {file.stem for file in files if file.suffix.lower() == ".csv"}
    files = [x for x in files if not (x.suffix.lower() in NOT_TEXT and x.stem in converted)]
    # COCO keeps captions and key points beside the objects, and the test images' names.
    if any(file.name.startswith("instances_") for file in files):
        files = [file for file in files if file.name.startswith("instances_")]
    if any(_split_of(folder, file) == TRAIN and not is_trainval(file) for file in files):
        files = [file for file in files if not is_trainval(file)]
    sheets = []
    for file in files:
        try:
            sheet = read_sheet(file, folder.reading)
        except InputError:
            is_named = _split_of(folder, file) or re.search("label|annot", file.stem.lower())
            if (is_named or file.suffix.lower() != ".txt") and not folder.by_folders:
                raise
        else:
            if _names_its_images(folder, sheet):
                sheets.append(sheet)
    return sheets


def _names_its_images(folder: DataFolder, sheet: Sheet) -> bool:
    """A list of the classes, or a file of statistics, does not."""
    given = (folder.reading.hints.image_column or "").lower()

    def names_one(column: str, cell: str) -> bool:
        is_id = names_images(column) or column == given or not is_number(cell)
        if has_image_suffix(cell):  # Prose, too, may mention an image.
            return sheet.source.suffix.lower() != ".txt" or bool(folder.finder.find(cell))
        return is_id and normalize("NFC", Path(cell).name) in folder.stems

    rows = [cells for _, cells in sheet.rows[:SAMPLE]]
    naming = [
        any(isinstance(cell, str) and names_one(name, cell.strip()) for name, cell in cells.items())
        for cells in rows
    ]
    has_column = sheet.has_header and any(names_images(n) and n != "id" for n in sheet.names)
    return (
        sheet.is_export
        or (has_column and bool(rows or sheet.faults))
        or 2 * sum(naming) > len(rows)
    )


def _split_of(folder: DataFolder, file: Path) -> str | None:
    return next(filter(None, map(split_in, (file.stem, *folder.folders_of(file)))), None)


def joined_rows(folder: DataFolder, sheets: Sequence[Sheet], reading: Reading) -> list[Row]:
    """Files that are named for their splits win over one such as `all.csv` beside them."""
    splits = {sheet.source: _split_of(folder, sheet.source) for sheet in sheets}
    # One such as `splits.csv` is read later, and one that lacks the labels' column not at all.
    lists = [x.source for x in sheets if len(x.header) == 2 and _OF_SPLITS.search(x.source.stem)]
    sheets = [x for x in sheets if splits[x.source] or x.source not in lists] or sheets
    if any(has_column := [column_key(reading.hints.label_column) in x.names for x in sheets]):
        sheets = [x for x, has in zip(sheets, has_column, strict=True) if has or splits[x.source]]
    if {TRAIN} < set(splits.values()) - {None}:
        sheets = [sheet for sheet in sheets if splits[sheet.source]]
    names = defaultdict(set)
    for sheet in sheets:
        names[splits[sheet.source]].add(sheet.source.name)
    is_mixed = None in names and len(names) > 1
    if is_mixed or any(
        len(names[split]) > 1 for split in names if split_kind(split or TRAIN) != TEST
    ):
        files = [relative(sheet.source, folder.root) for sheet in sheets]
        raise InputError(
            f"{folder.root}: {some_of(files)} may each hold the labels. Give one as the table, and "
            "any others with --val and --test"
        )
    folder.tables.update(sheet.source for sheet in sheets)
    rows: list[Row] = []
    sheets = sorted(sheets, key=lambda sheet: splits[sheet.source] != TRAIN)
    for sheet in sheets:
        split = splits[sheet.source] or ""
        is_settled = split not in ("", TRAIN)
        hints = replace(reading.hints, split_column=NONE) if is_settled else reading.hints
        may_lack_labels = bool(rows) and split_kind(split) == TEST  # As a contest's does.
        own = []
        try:
            if not (may_lack_labels and _is_without_labels(sheet, sheets[0])):
                own = read_rows(sheet, replace(reading, hints=hints), folder.root)
        except NoLabelsError:
            if not may_lack_labels:
                raise
        if not own:
            reading.notes.append(f"passed over {sheet.source.name}, which has no labels")
        rows += [replace(row, split=row.split or split, is_settled=is_settled) for row in own]
    return rows


def _is_without_labels(sheet: Sheet, train: Sheet) -> bool:
    """Whether it has only those columns of `train` that hold no labels."""
    others = set(train.names).difference(train.label_columns)
    return bool(train.label_columns) and sheet.has_header and others.issuperset(sheet.names)


def splits_in_tables(folder: DataFolder) -> Listed:
    """Of the tables that gave no labels, such as `splits.csv`, or `test.csv` beside VOC's files."""
    sheets, listed = [], defaultdict(set)
    with suppress(InputError):
        sheets = label_sheets(folder)
    for sheet in sheets:
        with suppress(InputError):
            for row in read_rows(sheet, Reading(NO_HINTS, need_labels=False), folder.root):
                if split := row.split or _split_of(folder, sheet.source):
                    listed[row.image].add(usual_name(split))
    return listed


def require_no_unread_splits(folder: DataFolder, rows: Sequence[Row]) -> None:
    """For rows of which none is held out, though a file near the top may say that some are."""
    stems = {Path(row.image).stem for row in rows}
    for file in folder.files(*_TABLE_SUFFIXES, ".lst"):
        is_read = file in folder.tables or file in folder.lists or folder.is_sidecar(file)
        if is_read or len(folder.folders_of(file)) > 2:
            continue
        names_rows = False
        if split_in(file.stem) not in (None, TRAIN):
            lines = bytes_of(file).decode(errors="replace").splitlines()[:SAMPLE]
            naming = [x for x in lines if not stems.isdisjoint(re.findall(r"[\w-]+", x))]
            names_rows = 2 * len(naming) > len(lines)
        if names_rows or _OF_SPLITS.search(file.stem):
            raise InputError(
                f"{file}: it may give the splits, in a form that is not read, and training must "
                "not use test rows. List the images' paths in train.txt and test.txt, one on "
                "each line. If it gives none, give --split-column none"
            )
