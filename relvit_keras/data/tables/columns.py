"""What a table's columns mean."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

from relvit_keras.data.tables.records import Record, split_name
from relvit_keras.errors import InputError
from relvit_keras.language.layout import paths_to_root
from relvit_keras.language.words import split_words
from relvit_keras.limits import require_short

_COLUMNS = [
    "image",
    "labels",
    "question",
    "answer",
    "question_type",
    "heads",
    "split",
    "concepts",
    "group",
]


def header_fault(names: list[str], need_labels: bool) -> str | None:
    required = ["image"]
    if need_labels:
        has_questions = "labels" not in names and ("question" in names or "answer" in names)
        required += ["question", "answer"] if has_questions else ["labels"]
    if missing := [column for column in required if column not in names]:
        return (
            f"no {' or '.join(map(repr, missing))} column among {', '.join(map(repr, names))}; "
            "the first row must name 'image' and either 'labels', or 'question' and 'answer'"
        )
    if need_labels and "labels" in names and "question" in names:
        return (
            "both a 'labels' and a 'question' column, so which is the task? Rename one; a "
            "question's answers go under 'answer'"
        )
    if repeated := [column for column in _COLUMNS if names.count(column) > 1]:
        return f"the {repeated[0]!r} column appears twice"
    return None


def to_record(
    cells: Mapping[str, Any], folder: Path, default_split: str, line: int, need_labels: bool
) -> Record:
    image = _text(cells, "image")
    if not image:
        raise InputError("the 'image' cell is empty")
    labels = _names(cells, "labels")
    record = Record(
        image=_as_on_disk(os.path.normpath(os.path.join(folder, image.replace("\\", "/")))),
        labels=labels,
        concepts=_names(cells, "concepts") if "concepts" in cells else labels,
        split=split_name(_text(cells, "split")) or default_split,
        group=_text(cells, "group"),
        line=line,
    )
    if "question" not in cells:
        return record

    question, scores = _text(cells, "question"), _scores(cells.get("answer"))
    require_short(question)
    answers = _names(cells, "answer") if scores is None else tuple(scores)
    if need_labels and not answers:
        raise InputError("the 'answer' cell is empty")
    return replace(
        record,
        labels=answers,
        scores=None if scores is None else tuple(scores.values()),
        question=question,
        question_type=_text(cells, "question_type"),
        heads=_heads(cells, split_words(question)),
    )


def task_cells(row: Record) -> dict[str, Any]:
    """Its labels, or its question and answers, as JSON Lines holds them."""
    if row.question is None:
        return {"labels": row.labels}
    answer = row.labels if row.scores is None else row.credit
    cells = {"question": row.question, "answer": answer, "question_type": row.question_type}
    return cells if row.heads is None else cells | {"heads": row.heads}


def _as_on_disk(path: str) -> str:
    """macOS spells an accent in a file's name as a character of its own, and a table may not."""
    if path.isascii() or os.path.exists(path):
        return path
    found = ""
    for part in Path(path).parts:
        forms = [part, normalize("NFC", part), normalize("NFD", part)]
        found = next(filter(os.path.exists, (os.path.join(found, form) for form in forms)), "")
        if not found:
            return path
    return found


def _scores(cell: object) -> dict[str, float] | None:
    """JSON Lines can say what each answer earns."""
    if not isinstance(cell, dict):
        return None
    with suppress(TypeError, ValueError):
        scores = {normalize("NFC", answer.strip()): float(cell[answer]) for answer in sorted(cell)}
        if all(answer and 0 < score <= 1 for answer, score in scores.items()):
            return scores
    raise InputError(f"each 'answer' needs a score above 0 and up to 1; got {json.dumps(cell)}")


def _heads(cells: Mapping[str, Any], words: list[str]) -> tuple[int, ...] | None:
    cell = cells.get("heads")
    numbers = cell if isinstance(cell, list) else _text(cells, "heads").split()
    if not numbers:
        return () if "heads" in cells and not words else None
    if len(numbers) != len(words) or not all(re.fullmatch(r"\d{1,9}", str(n)) for n in numbers):
        raise InputError(f"'heads' needs one index, from 0, for each of {words}; got {cell!r}")
    heads = tuple(map(int, numbers))
    paths_to_root(heads)
    return heads


def _text(cells: Mapping[str, Any], column: str) -> str:
    return _trimmed(cells.get(column), column)


def _names(cells: Mapping[str, Any], column: str) -> tuple[str, ...]:
    cell = cells.get(column)
    parts = cell if isinstance(cell, list) else _trimmed(cell, column).split("|")
    return tuple(sorted({normalize("NFC", _trimmed(part, column)) for part in parts} - {""}))


def _trimmed(cell: object, column: str) -> str:
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return json.dumps(cell)
    if not isinstance(cell, str):
        raise InputError(f"{column!r} must be text; got {json.dumps(cell)}")
    return cell.strip()
