"""Recognising the names that people give to splits, in folders, files and cells."""

import re
from collections.abc import Iterable

from relvit_keras.data.tables.records import TEST, TRAIN, VAL, split_name

_KINDS = {
    **dict.fromkeys(("train", "training", "trainval"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), TEST),
}
# What may stand beside such a word, as in `train_images`. "train station" is a class.
_FILLERS = r"(?:data(?:set)?|images?|imgs?|instances|labels|annotations|set|split|public|private)?"
_SPLIT = re.compile(rf"{_FILLERS}[-_. ]?({'|'.join(_KINDS)})[-_. \d]*{_FILLERS}")
_FLAG = re.compile(rf"is[-_ ]?({'|'.join(_KINDS)})(?:[-_ ]?(?:image|set))?")


def split_kind(name: str) -> str | None:
    """`train`, `val` or `test` for a name such as `Training`, `valid` or `test2017`."""
    match = _SPLIT.fullmatch(name.strip().lower())
    return _KINDS[match[1]] if match else None


def flag_kind(column: str) -> str | None:
    """The split that a column such as `is_valid` marks."""
    match = _FLAG.fullmatch(column.lower())
    return _KINDS[match[1]] if match else None


def usual_name(name: str) -> str:
    """`training` trains, and `dev` chooses checkpoints. Other names stay, to be scored under."""
    kind = split_kind(name)
    if kind == TRAIN or (kind == VAL and name.lower() not in ("valid", "validation")):
        return kind
    return split_name(name)


def split_folder(parts: Iterable[str]) -> str | None:
    """The first part of a path that names a split."""
    return next(filter(split_kind, parts), None)
