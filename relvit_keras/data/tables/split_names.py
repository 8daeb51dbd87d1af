"""Recognising the names that people give to splits, in folders, files and cells."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from relvit_keras.data.tables.records import TEST, TRAIN, VAL, split_name

_KINDS = {
    **dict.fromkeys(("train", "training", "trainval"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "minival"), VAL),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), TEST),
}
# What may stand beside such a word, as in `train_images`. "train station" is a class.
_FILLERS = r"(?:data(?:set)?|images?|imgs?|instances|labels|annotations|set|split|public|private)?"
_SPLIT = re.compile(rf"{_FILLERS}[-_. ]?({'|'.join(_KINDS)})[-_. \d]*{_FILLERS}")
_FLAG = re.compile(rf"(is|for|in)?[-_ ]?({'|'.join(_KINDS)})(?:[-_ ]?(?:image|img|set))?")
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_KINDS)})(?![a-z])")


def split_kind(name: str) -> str | None:
    """`train`, `val` or `test` for a name such as `Training`, `valid` or `test2017`."""
    match = _SPLIT.fullmatch(name.strip().lower())
    return _KINDS[match[1]] if match else None


def split_kinds(names: Sequence[str]) -> list[str | None]:
    """The same for names side by side, where `cars_train` and `cars_test` give each other away."""
    rests = [_SPLIT_WORD.sub("*", name.lower(), count=1) for name in names]
    words = [match and _KINDS[match[1]] for match in (_SPLIT_WORD.search(n.lower()) for n in names)]
    kinds_of = defaultdict(set)
    for rest, word in zip(rests, words, strict=True):
        kinds_of[rest].add(word)
    return [
        split_kind(name) or (word if len(kinds_of[rest]) > 1 else None)
        for name, rest, word in zip(names, rests, words, strict=True)
    ]


def splits_of(folders: Iterable[str]) -> dict[str, str]:
    """The split of each of these folders that stands for one."""
    names = sorted(set(folders))
    pairs = zip(names, split_kinds(names), strict=True)
    return {name: usual_name(name) if split_kind(name) else kind for name, kind in pairs if kind}


def flag_kind(column: str, bare: bool = False) -> str | None:
    """The split that a column such as `is_valid` marks, or if `bare` also one such as `train`."""
    match = _FLAG.fullmatch(column.lower())
    return _KINDS[match[2]] if match and (bare or match[1]) else None


def usual_name(name: str) -> str:
    """`training` trains, and `dev` chooses checkpoints. Other names stay, to be scored under."""
    kind = split_kind(name)
    if kind == TRAIN or (kind == VAL and name.lower() not in ("valid", "validation")):
        return kind
    return split_name(name)


def split_folder(parts: Iterable[str]) -> str | None:
    """The first part of a path that names a split."""
    return next(filter(split_kind, parts), None)
