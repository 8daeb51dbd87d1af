"""What is wrong with a table, found before any training."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from relvit_keras import limits
from relvit_keras.data.tables.records import TRAIN, Record, Table, terms
from relvit_keras.data.tables.screening import screen
from relvit_keras.errors import InputError, some_of


def require_trainable(table: Table, *, skip_bad_images: bool = False) -> Table:
    """Decode every image and check the splits. Raises `InputError` with every problem found.

    Args:
        table: From `load_table`.
        skip_bad_images: Leave out the rows whose image is missing or broken, or is also in a
            later split, and give the reasons in the result's `left_out`.

    Returns:
        The table to train on. Where `load_table` held out a copy of a training image, that row is
        back in `train`.
    """
    require_class_count(table)
    table = screen(table)
    if problems := _split_problems(table) + list(table.left_out) * (not skip_bad_images):
        hint = "--skip-bad-images leaves such rows out"
        raise InputError(*problems, hint=hint * bool(table.left_out and not skip_bad_images))
    return table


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


def label_warnings(table: Table) -> list[str]:
    """What can be trained on, but may not be what was meant."""
    spellings = defaultdict(list)
    for label in table.labels:
        spellings[label.casefold().removesuffix(".0")].append(label)
    warnings = [
        f"{some_of(labels)} differ only in case or a '.0', and are separate labels"
        for labels in spellings.values()
        if len(labels) > 1
    ]
    if lists := [label for label in table.labels if "," in label or ";" in label]:
        warnings.append(f"each of {some_of(lists)} is one label; '|' separates several")
    if split_up := [
        (first.line, row.line)
        for row, first in _repeats(table)
        if row.split == first.split and row.labels != first.labels
    ]:
        kind = terms(table).labels_of_a_row
        (one, other), more = split_up[0], len(split_up) - 1
        warnings.append(
            f"rows {one} and {other} disagree on the {kind}{f', as do {more} more' * bool(more)}; "
            "each row counts as the whole truth, so join them with '|' in one row"
        )
    return warnings


def _split_problems(table: Table) -> list[str]:
    if TRAIN not in table.splits:
        problem = f"no 'train' rows; its splits are {', '.join(table.splits)}"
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


def _repeats(table: Table) -> Iterable[tuple[Record, Record]]:
    """Each row whose image and question came before, with the row where they first did."""
    firsts: dict[object, Record] = {}
    for row in table.records:
        if (first := firsts.setdefault((row.image, row.question), row)) is not row:
            yield row, first
