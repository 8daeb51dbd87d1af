"""Reading the user's table, from a file or a folder, and writing one."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from relvit_keras.data.tables.cells import read_rows
from relvit_keras.data.tables.cleaning import clean, take_splits_from_paths
from relvit_keras.data.tables.columns import FOLDER, NONE, names_images
from relvit_keras.data.tables.folders import read_folder
from relvit_keras.data.tables.formats import read_sheet
from relvit_keras.data.tables.json_rows import JSON_SUFFIXES
from relvit_keras.data.tables.locating import image_folder, relative
from relvit_keras.data.tables.records import TEST, TRAIN, VAL, Table, task_cells
from relvit_keras.data.tables.sheets import NO_HINTS, Hints, Reading, Row
from relvit_keras.data.tables.splits import hold_out, require_share
from relvit_keras.data.tables.yolo import YAML_SUFFIXES
from relvit_keras.errors import InputError, some_of


def load_table(
    path: str | os.PathLike[str],
    *,
    val_share: float = 0.1,
    seed: int = 0,
    image_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    label_separator: str | None = None,
    images: str | os.PathLike[str] | None = None,
    val: str | os.PathLike[str] | None = None,
    test: str | os.PathLike[str] | None = None,
    question_column: str | None = None,
    group_column: str | None = None,
    split_names: str | None = None,
    unlabelled: str | None = None,
    uncertain: str | None = None,
    exact_labels: bool = False,
    allow_shared_groups: bool = False,
) -> Table:
    """Read a table of labelled images or of questions.

    This does not open the images. To check them too, call `require_trainable`.

    Args:
        path: A CSV, TSV, JSON or JSON Lines file with `image` and either `labels`, or `question`
            and `answer`; or a data set in one of the other formats that `docs/data.md` lists.
        val_share: The fraction of training images to hold out as `val`, if the table has no
            validation rows.
        seed: The random seed that picks those images.
        image_column: The column that holds the images, if it has an unusual name.
        label_column: The column that holds the labels, or the answers in a table of questions.
            Separate several, such as a 0/1 column for each class, by commas. `"folder"` takes
            each image's label from its folder.
        split_column: The column that holds the splits, or `"none"`.
        label_separator: The separator between several labels in one cell, in place of `|`.
        images: The folder that holds the images, in place of the table's own.
        val: Another table, whose rows are all `val`.
        test: Another table, whose rows are all `test`.
        question_column: The column that holds the questions, or `"none"`.
        group_column: The column whose rows must stay in one split, or `"none"`.
        split_names: What the splits' names mean, as in `"0=test,1=val,*=train"`.
        unlabelled: Rows with no label are `"negative"`, or are left out with `"skip"`.
        uncertain: Whether -1 in a class's column counts as `"present"` or `"absent"`.
        exact_labels: Keep every label as it is typed, so that `Cat` and `cat` are two.
        allow_shared_groups: Accept a group that has rows in two splits.

    Raises:
        InputError: Naming the file, and the row and cause of every fault. Where the table could
            mean two things, it names the argument that settles that, as a flag.
    """
    arguments = locals()
    given = {one.name: arguments[one.name] for one in fields(Hints)}
    hints = Hints(**{name: value for name, value in given.items() if value is not False})
    require_share(val_share)
    return with_val_rows(read_table(path, hints), val_share, seed)


def with_val_rows(table: Table, share: float = 0.1, seed: int = 0) -> Table:
    """A table to train on: one with labels to tell apart, and with rows that choose an epoch."""
    labels = {row.labels for row in table.records}
    if len(table) > 1 and len(labels) == 1 and not table.has_questions:
        raise InputError(
            f"{table.source}: every row has the one label {some_of(table.labels) or 'of none'}, "
            "so there is nothing to tell apart. Give the file that holds the labels, or the "
            "folder whose subfolders are the classes, or name their column with --label-column"
        )
    if table.val_split or not share:
        return table
    records = hold_out(table.records, share, seed, by_class=not table.has_questions)
    return replace(table, records=records, made_val=True)


def read_table(
    path: str | os.PathLike[str],
    hints: Hints = NO_HINTS,
    *,
    default_split: str = TRAIN,
    need_labels: bool = True,
    recalled: Mapping[str, Any] | None = None,
    known: Sequence[str] = (),
) -> Table:
    """Read a table as it is written, with `default_split` for the rows that name none.

    Args:
        recalled: The `reading` of a run's table, which applies wherever it fits this one.
        known: That run's labels, to spell this table's as.
    """
    source, recalled = _absolute(path), recalled or {}
    names = frozenset(recalled.keys() - hints.given.keys() - {VAL, TEST})
    hints = replace(hints, **{name: recalled[name] for name in names})
    reading = Reading(hints, need_labels, names, known)
    rows = _rows(source, reading)
    if hints.split_column != NONE:
        take_splits_from_paths(rows)
    for split, other in {VAL: hints.val, TEST: hints.test}.items():
        if other is not None:
            rows = _with_split(rows, split, _absolute(other), reading)
    records = clean(source, rows, reading, default_split)
    paths = {name: str(_absolute(hints.given[name])) for name in hints.given.keys() & {VAL, TEST}}
    if "images" in hints.given.keys() - names:
        paths["images"] = str(image_folder(source, reading))
    notes = tuple(dict.fromkeys(reading.notes))
    return Table(source, records, notes=notes, reading=hints.given | paths)


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _rows(source: Path, reading: Reading) -> list[Row]:
    if os.path.isdir(source) or source.suffix.lower() in YAML_SUFFIXES:
        return read_folder(source, reading)
    return read_rows(read_sheet(source, reading), reading)


def _with_split(rows: list[Row], split: str, source: Path, reading: Reading) -> list[Row]:
    """`source` has further rows, or else just lists some of these."""
    reading = replace(reading, hints=replace(reading.hints, split_column=NONE))
    listed = set() if reading.hints.label_column == FOLDER else _only_images(source, reading)
    if more := [row for row in rows if row.image in listed]:
        rows = [row for row in rows if row.image not in listed]
    else:
        more = _rows(source, reading)
    return rows + [replace(row, split=split, is_settled=True) for row in more]


def _only_images(source: Path, reading: Reading) -> set[str]:
    """Those of a text file that has no other column."""
    if source.suffix.lower() not in (".txt", ".csv", ".lst") or os.path.isdir(source):
        return set()
    if len((sheet := read_sheet(source, reading)).header) != 1:
        return set()
    hints = Hints(image_column=sheet.names[0], images=reading.hints.images)
    if sheet.has_header and not names_images(sheet.names[0]):  # It is the first of the ids.
        hints = replace(hints, image_column="1")
    plain = replace(reading, hints=hints, need_labels=False)
    return {row.image for row in read_rows(read_sheet(source, plain), plain)}


def write_table(table: Table, path: Path) -> None:
    """To a new JSON Lines file, in which no spreadsheet takes a label for a formula or a date."""
    if path.suffix.lower() not in JSON_SUFFIXES:
        raise InputError(f"{path}: the new table is JSON Lines; end its name with .jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    # From a linked folder, ".." means one place to the system and another to `load_table`.
    is_linked = os.path.realpath(path.parent) != os.path.abspath(path.parent)
    has_concepts = table.has_questions or any(row.concepts != row.labels for row in table.records)
    with path.open("x", encoding="utf-8", errors="backslashreplace") as file:
        for row in table.records:
            image = row.image if is_linked else relative(row.image, path.parent)
            cells = {"image": image, **task_cells(row), "split": row.split, "group": row.group}
            if has_concepts:
                cells["concepts"] = row.concepts
            file.write(json.dumps(cells, ensure_ascii=False) + "\n")
