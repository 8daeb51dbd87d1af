"""What is wrong with a table, found before any training."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from relvit_keras.data.images import open_image
from relvit_keras.data.records import TRAIN, VAL, Record, Table, locate
from relvit_keras.errors import InputError, some_of
from relvit_keras.language.words import split_words
from relvit_keras.progress import progress


def require_trainable(table: Table) -> None:
    """Decode every image and check the splits. Raises `InputError` with every problem found."""
    if problems := training_problems(table):
        raise InputError(*problems)


def require_images(table: Table, records: Sequence[Record]) -> None:
    if problems := _image_problems(table, records):
        raise InputError(*problems)


def training_problems(table: Table) -> list[str]:
    return _split_problems(table) + _leaks(table) + _image_problems(table, table.records)


def _image_problems(table: Table, records: Sequence[Record]) -> list[str]:
    """A message for each image that is missing or can't be decoded whole, at its first row."""
    paths = list(dict.fromkeys(record.image for record in records))
    with ThreadPoolExecutor() as pool:
        results = progress(pool.map(_fault, paths), "Checking images", total=len(paths))
        faults = {path: fault for fault, path in zip(results, paths, strict=True) if fault}
    return [
        f"{locate(table.source, record.line)}: {faults.pop(record.image)}"
        for record in records
        if record.image in faults
    ]


def count_labels(table: Table) -> dict[str, dict[str, int]]:
    """For each split, how many rows have each label."""
    counts = Counter((record.split, label) for record in table.records for label in record.labels)
    return {
        split: {label: counts[split, label] for label in table.labels} for split in table.splits
    }


def table_warnings(table: Table) -> list[str]:
    """What can be trained on, but may not be what was meant."""
    warnings = []
    in_training = count_labels(table).get(TRAIN, {})
    if unseen := [label for label, count in in_training.items() if not count]:
        learner = "no model" if table.has_questions else "only the factored head"
        warnings.append(f"no training row has {some_of(unseen)}; {learner} can learn such a label")
    spellings = defaultdict(list)
    for label in table.labels:
        spellings[label.casefold().removesuffix(".0")].append(label)
    warnings += [
        f"{some_of(labels)} differ only in case or a '.0', and are separate labels"
        for labels in spellings.values()
        if len(labels) > 1
    ]
    if lists := [label for label in table.labels if "," in label or ";" in label]:
        warnings.append(f"each of {some_of(lists)} is one label; '|' separates several")
    if table.has_questions:
        warnings += _question_warnings(table)
    if split_up := [
        (first.line, row.line)
        for row, first in _repeats(table)
        if row.split == first.split and row.labels != first.labels
    ]:
        kind = "answers to one question" if table.has_questions else "labels of one image"
        (one, other), more = split_up[0], len(split_up) - 1
        warnings.append(
            f"rows {one} and {other} disagree on the {kind}{f', as do {more} more' * bool(more)}; "
            "each row counts as the whole truth, so join them with '|' in one row"
        )
    return [f"{table.source}: {warning}" for warning in warnings]


def cut_warnings(table: Table, max_words: int | None) -> list[str]:
    if not max_words:
        return []
    cut = [row for row in table.records if len(split_words(row.question or "")) > max_words]
    return [
        f"{locate(table.source, row.line)}: this question will be cut to {max_words} words "
        f"({len(cut):,} in all)"
        for row in cut[:1]
    ]


def _question_warnings(table: Table) -> list[str]:
    warnings = []
    if empty := [str(row.line) for row in table.records if not split_words(row.question or "")]:
        warnings.append(f"no words in the question of row {some_of(empty)}")
    splits = defaultdict(set)
    for row in table.records:
        splits[row.image].add(row.split)
    if shared := [image for image, found in splits.items() if len(found) > 1]:
        warnings.append(f"{some_of(shared, 1)} have questions in more than one split")
    return warnings


def _fault(path: str) -> str | None:
    try:
        open_image(path)
    except InputError as error:
        return str(error)
    return None


def _split_problems(table: Table) -> list[str]:
    if TRAIN not in table.splits:
        problem = f"no 'train' rows; its splits are {', '.join(table.splits)}"
    elif not any(row.labels for row in table.rows(TRAIN)):
        problem = "no training row has a label"
    elif not any(row.labels for row in table.records if row.split == VAL):
        problem = (
            "no labelled 'val' row to choose a checkpoint by. Mark some; or, to have them held "
            f"out, give {'the table' if table.has_questions else 'a class'} two or more training "
            "images that share no group"
        )
    else:
        return []
    return [f"{table.source}: {problem}"]


def _leaks(table: Table) -> list[str]:
    return [
        f"{locate(table.source, row.line)}: {row.image} is in {row.split!r} here, and in "
        f"{first.split!r} on row {first.line}{', with the same question' * table.has_questions}"
        for row, first in _repeats(table)
        if row.split != first.split
    ]


def _repeats(table: Table) -> Iterable[tuple[Record, Record]]:
    """Each row whose image and question came before, with the row where they first did."""
    firsts: dict[object, Record] = {}
    for row in table.records:
        if (first := firsts.setdefault((row.image, row.question), row)) is not row:
            yield row, first
