"""What is wrong with a table, found before any training."""

from collections import Counter
from dataclasses import replace

from relvit_keras import limits
from relvit_keras.choices import parts_of
from relvit_keras.data.tables.faults import by_cause, places, said_once
from relvit_keras.data.tables.records import TRAIN, Table, terms
from relvit_keras.data.tables.screening import screen
from relvit_keras.data.tables.split_names import split_kind
from relvit_keras.errors import InputError, counted, some_of


def require_trainable(table: Table, *, skip_bad_images: bool = False) -> Table:
    """Decode every image and check the splits, and raise `InputError` with all problems found.

    Args:
        table: A table from `load_table`.
        skip_bad_images: Instead of raising, drop the rows whose image is missing, corrupt or also
            in a later split. The result's `left_out` gives the reasons.

    Returns:
        The table to train on. If `load_table` chose a copy of a training image for `val`, that row
        is moved back to `train`.
    """
    require_class_count(table)
    table, faults = screen(table)
    if problems := _split_problems(table) + said_once(faults) * (not skip_bad_images):
        hint = "--skip-bad-images leaves such rows out"
        raise InputError(*problems, hint=hint * bool(faults and not skip_bad_images))
    notes = [
        f"left out {counted(len(alike), 'row')} ({places(alike)}): {alike[0].cause}"
        for alike in by_cause(faults)
    ]
    return replace(table, notes=(*table.notes, *notes))


def require_class_count(table: Table) -> None:
    if len(table.labels) > limits.CLASSES:
        raise InputError(
            f"{table.source}: {len(table.labels):,} different {terms(table).labels}, such as "
            f"{some_of(table.labels, 2)}. Merge or drop rare ones, down to {limits.CLASSES:,}"
        )


def count_labels(table: Table) -> dict[str, dict[str, int]]:
    """For each split, how many rows have each label."""
    counts = Counter((record.split, label) for record in table.records for label in record.labels)
    return {
        split: {label: counts[split, label] for label in table.labels} for split in table.splits
    }


def _split_problems(table: Table) -> list[str]:
    if TRAIN not in table.splits:
        problem = f"no 'train' rows; its splits are {', '.join(table.splits)}"
        if TRAIN in map(split_kind, table.splits):
            problem += ". With --split-column split, a name such as 'training' means 'train'"
    elif not any(row.labels for row in table.rows(TRAIN)):
        problem = "no training row has a label"
    elif not any(row.labels for row in table.records if row.split == table.val_split):
        problem = (
            "no labelled 'val' row to choose a checkpoint by. Mark some; or, to have them held "
            f"out, give {terms(table).held_out_from} two or more training "
            "images that share no group"
        )
    else:
        return []
    return [f"{table.source}: {problem}"]


def require_known_val_label(table: Table) -> None:
    """For a model that can score only the labels, verbs and objects that it trains on."""
    train, val = (sorted(labels_in(table, split)) for split in (TRAIN, table.val_split))
    known = {part for label in train for part in parts_of(label)}
    if train and val and not table.made_val and all(known.isdisjoint(parts_of(x)) for x in val):
        raise InputError(
            f"{table.source}: no {table.val_split!r} row has one of the {terms(table).labels} that "
            f"training has, so no checkpoint can be chosen. They have {some_of(val, 3)}, and "
            f"training has {some_of(train, 3)}"
        )


def labels_in(table: Table, split: str | None) -> set[str]:
    return {label for row in table.records if row.split == split for label in row.labels}
