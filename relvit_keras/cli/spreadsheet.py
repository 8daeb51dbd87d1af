"""The CSV files that commands write, with each cell kept as text."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from relvit_keras.errors import InputError
from relvit_keras.files import replacing

# How each kind of file begins.
_HEADERS = {
    "predictions": re.compile(rb"\xef\xbb\xbfimage,(question,)?label,score(,|\r)"),
    "audit": re.compile(rb"\xef\xbb\xbfimage,split,labels,suggested,score,duplicate_of\r"),
}
_ENCODING = "utf-8-sig"  # Without the mark, Excel garbles accents.
_MONTHS = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    "|nov(ember)?|dec(ember)?"
)
_FORMULA = re.compile(r"\s*[=+\-@'#\uff1d\uff0b\uff0d\uff20]|[\t\r]")
# Digits, with no more than a date, a time, a sum of money or an exponent has beside them.
_VALUE = re.compile(
    rf"true|false|(?=\D*\d)(?:{_MONTHS}|[\W\d]|(?<=\d)[etz]|(?<=[\d ])[ap]m?)++", re.IGNORECASE
)
_SHOWN_AS_TYPED = re.compile(r"0|[1-9][0-9]{0,10}")


def require_replaceable(path: Path, kind: str) -> None:
    """A slip of the hand must not cost a table of labels."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file's name")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if not _HEADERS[kind].match(file.readline()):
                raise InputError(f"{path} exists, and holds no earlier {kind}. Name another file")


def write_predictions(path: Path, results: Iterable[Mapping[str, Any]]) -> int:
    """A row for each result, written as it comes. Returns how many there were."""
    count = 0
    with _writing(path) as writer:
        for count, row in enumerate(map(_cells, results), start=1):
            writer.writerows([row.keys(), row.values()] if count == 1 else [row.values()])
        if not count:
            raise InputError("none of the images could be read")
    return count


def write_audit(path: Path, entries: Iterable[Mapping[str, Any]]) -> None:
    with _writing(path) as writer:
        writer.writerow(["image", "split", "labels", "suggested", "score", "duplicate_of"])
        for x in entries:
            texts = x["image"], x["split"], "|".join(x["labels"]), x["suggested"] or ""
            others = f"{x['score']:.6f}", as_text(x["duplicate_of"] or "")
            writer.writerow([*map(as_text, texts), *others])


@contextmanager
def _writing(path: Path) -> Iterator[Any]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        replacing(path) as partial,
        partial.open("w", encoding=_ENCODING, errors="backslashreplace", newline="") as file,
    ):
        yield csv.writer(file)


def _cells(result: Mapping[str, Any]) -> dict[str, str]:
    cells = {key: as_text(result[key]) for key in ("image", "question") if key in result}
    for rank, guess in enumerate(result["predictions"], start=1):
        suffix = f"_{rank}" if rank > 1 else ""
        cells[f"label{suffix}"] = as_text(guess["label"])
        cells[f"score{suffix}"] = f"{guess['score']:.6f}"
    if "present" in result:
        cells["present"] = as_text("|".join(result["present"]))
        cells["unfamiliar"] = str(result["unfamiliar"]).lower()
    return cells


def as_text(cell: str) -> str:
    """With an apostrophe in front, if a spreadsheet would run it or change it.

    >>> [as_text(label) for label in ("=1+1", "007", "MARCH1", "3-4", "12", "cat")]
    ["'=1+1", "'007", "'MARCH1", "'3-4", '12', 'cat']
    """
    changes = _VALUE.fullmatch(cell[:40]) and not _SHOWN_AS_TYPED.fullmatch(cell)
    return f"'{cell}" if changes or _FORMULA.match(cell) else cell
