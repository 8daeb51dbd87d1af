"""From a sheet's cells to its rows."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

from relvit_keras import limits
from relvit_keras.data.tables.columns import (
    Columns,
    choose_columns,
    fitting_hints,
    is_minus_one,
    is_tick,
    tick_columns,
)
from relvit_keras.data.tables.json_rows import parse_json
from relvit_keras.data.tables.locating import as_written, image_folder, locate_images
from relvit_keras.data.tables.names import holds_images, split_marked_by
from relvit_keras.data.tables.records import TEST, TRAIN
from relvit_keras.data.tables.sheets import (
    Hints,
    Reading,
    Row,
    Sheet,
    is_number,
    said_once,
    text_of,
    tick_of,
)
from relvit_keras.errors import InputError, some_of
from relvit_keras.language.layout import paths_to_root
from relvit_keras.language.words import split_words

_OF_A_RUN = {"image", "concepts", "split", "sha256"}
# Where an object in a cell keeps its names, as in VQA, Hugging Face and Vertex AI.
_NAME_KEYS = ("answer", "label", "name", "category", "categories", "displayName")
_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
# As Python prints a list, a tuple or a set of strings, and as NumPy does, with no commas.
_QUOTED_LIST = re.compile(rf"\[(?:\s*{_QUOTED}\s*,?)++\s*\]|[({{](?:\s*{_QUOTED}\s*,?)++\s*[)}}]")
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|[\w.-]+)\)")
_EMPTY_LISTS = ("[]", "()", "set()")


def read_rows(sheet: Sheet, reading: Reading, root: Path | None = None) -> list[Row]:
    """With each image's path, as `locate_images` finds it."""
    if not sheet.header:
        raise InputError(*said_once(sheet.faults) or [f"{sheet.source}: the table has no rows"])
    hints, folder = fitting_hints(sheet, reading), image_folder(sheet.source, reading)
    columns = choose_columns(sheet, hints, folder, reading.need_labels)
    sheet.label_columns = columns.labels
    rows = list(_rows(sheet, columns, hints, reading.need_labels))
    if sheet.faults:
        raise InputError(*said_once(sorted(sheet.faults, key=lambda fault: int(fault.place))))
    if not rows:
        raise InputError(f"{sheet.source}: the table has no rows")
    if set(sheet.names) >= _OF_A_RUN and folder == sheet.source.parent:
        # A run's own rows mean just what they say, even when their images have gone.
        return [replace(row, image=as_written(folder, row.image), is_stored=True) for row in rows]
    locate_images(sheet, rows, reading, root)
    if reading.need_labels and not columns.labels:
        for row in rows:
            names = [name for name in Path(row.image).parent.parts if not holds_images(name)]
            row.labels = [normalize("NFC", name.strip()) for name in names[-1:] if name.strip()]
    where = f"{sheet.source.name}: " if root else ""
    reading.notes.extend(where + note for note in sheet.notes)
    return rows


def _rows(sheet: Sheet, columns: Columns, hints: Hints, need_labels: bool) -> Iterator[Row]:
    """With `image` as typed. Faults go to the sheet."""
    cell_reader = _LabelCells(sheet, columns, hints)
    marks = {name: split_marked_by(name) for name in tick_columns(sheet, columns.splits)}
    marks = {name: split for name, split in marks.items() if split and not hints.split_names}
    first: Row | None = None
    for line, cells in sheet.rows:
        try:
            if not (image := _text(cells, columns.image, limits.PATH_CHARACTERS)):
                raise InputError(f"the {columns.image!r} cell is empty")
            row = Row(image, None, sheet.source, line, group=_text(cells, columns.group))
            row.split = (
                _marked(cells, marks) if marks else _text(cells, next(iter(columns.splits), None))
            )
            row.annotator = str(cells.get(columns.annotator, "")) if columns.annotator else ""
            if "concepts" in cells and "concepts" not in columns.labels:
                row.concepts = _names(cells["concepts"], "concepts")
            if columns.question in cells:
                question = text_of(cells[columns.question or ""], "question")
                row.question = normalize("NFC", question).replace("\xa0", " ")
                limits.require_short(row.question)
                row.question_type = _text(cells, "question_type")
                row.heads = _heads(cells, split_words(row.question))
            first = first or row
            if (row.question is None) != (first.question is None):
                raise InputError(f"of this row and row {first.line}, only one has a 'question'")
            if need_labels and columns.labels:
                cell_reader.fill(row, cells)
            yield row
        except InputError as error:
            sheet.add_fault(line, str(error))


def _text(cells: Mapping[str, Any], name: str | None, most: int = limits.LABEL_CHARACTERS) -> str:
    return "" if name is None else _short(text_of(cells.get(name), name), name, most)


def _short(text: str, column: str, most: int = limits.LABEL_CHARACTERS) -> str:
    if len(text) > most:
        raise InputError(
            f"{column!r} may have {most:,} characters; got {len(text):,}, from {text[:30]!r}"
        )
    return text


def _marked(cells: Mapping[str, Any], marks: Mapping[str, Any]) -> str:
    """A row that is marked twice, or whose mark can't be read, must not be trained on."""
    ticks = {split: tick_of(cells.get(name)) for name, split in marks.items()}
    if None in ticks.values():
        raise InputError(f"{some_of(list(marks))} must hold true or false")
    held = [split for split, tick in ticks.items() if tick and split != TRAIN]
    if held:
        return held[0]
    return TRAIN if ticks.get(TRAIN, True) else TEST


class _LabelCells:
    """Reads a row's labels. What one cell means can depend on the rest of its column."""

    def __init__(self, sheet: Sheet, columns: Columns, hints: Hints) -> None:
        self._columns, self._separator = columns, hints.label_separator or "|"
        self._spelling = dict(zip(sheet.names, sheet.header, strict=True))
        self._is_plain = hints.label_separator == "|" or bool(hints.exact_labels)
        # An answer such as "[0, 1]" may well be text.
        may_be_lists = not (self._is_plain or columns.are_classes or columns.question)
        self._lists = [
            n for n in columns.labels if may_be_lists and _all_in_brackets(sheet.column(n))
        ]
        if hints.label_separator is None:
            for name in self._lists:
                _require_no_ranges(sheet, name)
        # Beside 1 alone, -1 means absent. Beside 0 or an empty cell, it means uncertain.
        ticked = columns.labels if columns.are_classes else [*filter(None, [columns.presence])]
        has_noughts = any(tick_of(cell) is False for name in ticked for cell in sheet.column(name))
        self._has_noughts = any(_is_nought(cell) for name in ticked for cell in sheet.column(name))
        self._skips = hints.unlabelled == "skip"
        self._minus_one = hints.uncertain or (None if has_noughts else "absent")

    def fill(self, row: Row, cells: Mapping[str, Any]) -> None:
        columns = self._columns
        if columns.are_classes:
            row.labels = [self._spelling[n] for n in columns.labels if self._is_ticked(cells, n)]
            row.labels = [_short(normalize("NFC", name), "labels") for name in row.labels]
            # Where others write 0, a row with nothing in it has not been labelled.
            if self._has_noughts and all(cells.get(n) in (None, "") for n in columns.labels):
                row.labels = None
            return
        for name in filter(None, [columns.question, *columns.labels[:1]]):
            if name not in cells and not name.isdigit():
                raise InputError(f"no {name!r} in this row")
        for name in columns.labels:
            if columns.question and isinstance(cell := cells.get(name), dict):
                scores = _scores(cell)
                row.labels, row.scores = list(scores), list(scores.values())
                break
            cell = cells.get(name)
            names = _names(cell, name, self._separator, name in self._lists, self._is_plain)
            is_listed = _is_listed(cell)
            if names or is_listed:
                row.labels = [*(row.labels or []), *names]
                row.is_typed |= not is_listed
        if columns.question and not row.labels:
            if not self._skips:
                raise InputError(
                    f"the {columns.labels[0]!r} cell is empty; --unlabelled skip leaves it out"
                )
            row.labels = row.scores = None
        if columns.presence and self._is_absent(cells, columns.presence):
            row.labels = []

    def _is_absent(self, cells: Mapping[str, Any], name: str) -> bool:
        """A confidence may be any number, or be left out."""
        cell = cells.get(name)
        is_answer = cell not in (None, "") and is_tick(cell)
        return (is_answer or name != "confidence") and not self._is_ticked(cells, name)

    def _is_ticked(self, cells: Mapping[str, Any], name: str) -> bool:
        if (tick := tick_of(cell := cells.get(name))) is not None:
            return tick
        got = f"got {cell!r:.50} under {self._spelling[name]!r}"
        if not is_minus_one(cell):
            raise InputError(
                "a class's column must hold 0 or 1, and --label-column can list the columns to "
                f"read; {got}"
            )
        if self._minus_one is None:
            raise InputError(
                "-1 beside 0 and 1 means uncertain, so say what it counts as, with --uncertain "
                f"absent or --uncertain present; {got}"
            )
        return self._minus_one == "present"


def _is_nought(cell: object) -> bool:
    return cell not in (None, "") and tick_of(cell) is False


def _is_listed(cell: object) -> bool:
    if isinstance(cell, str):
        return cell.strip().startswith(("[", "(", "{", "set("))
    return cell is not None


def _require_no_ranges(sheet: Sheet, name: str) -> None:
    cells = {text: _bare_list(text) for text in sheet.texts(name)}
    entries = [entry for pair in cells.values() for entry in pair]
    are_pairs = all(len(pair) == 2 for pair in cells.values()) and all(map(is_number, entries))
    if are_pairs and any(tick_of(entry) is None for entry in entries):
        raise sheet.refusal(
            f"each of {some_of(list(cells), 3)} may be two labels, or the name of a range. For "
            "two labels, give --label-separator ','. For one, give --label-separator '|'"
        )


def _names(
    cell: object, column: str, separator: str = "|", is_list: bool = False, is_plain: bool = False
) -> list[str]:
    parts: Any = _inner(cell)
    if not isinstance(parts, list):
        text = text_of(parts, column)
        if is_plain:
            parts = text.split(separator)
        elif text in _EMPTY_LISTS and column != "answer":
            parts = []
        elif (parts := _printed_list(text)) is None:
            parts = _bare_list(text) if is_list else text.split(separator)
    texts = (_short(text_of(_inner(part), column), column) for part in parts)
    return [normalize("NFC", text) for text in texts if text]


def _inner(cell: object) -> object:
    if not isinstance(cell, dict):
        return cell
    return next((cell[key] for key in _NAME_KEYS if key in cell), cell)


def _scores(cell: dict[str, Any]) -> dict[str, float]:
    """JSON can say what each answer earns."""
    answers = {key: _short(normalize("NFC", key.strip()), "answer") for key in sorted(cell)}
    with suppress(TypeError, ValueError):
        scores = {answer: float(cell[key]) for key, answer in answers.items()}
        if all(answer and 0 < score <= 1 for answer, score in scores.items()):
            return scores
    raise InputError(
        f"each 'answer' needs a score above 0 and up to 1; got {json.dumps(cell):.100}"
    )


def _heads(cells: Mapping[str, Any], words: list[str]) -> tuple[int, ...] | None:
    cell = cells.get("heads")
    numbers = cell if isinstance(cell, list) else text_of(cell, "heads").split()
    if not numbers:
        return () if "heads" in cells and not words else None
    if len(numbers) != len(words) or not all(re.fullmatch(r"\d{1,9}", str(n)) for n in numbers):
        raise InputError(f"'heads' needs one index, from 0, for each of {words}; got {cell!r:.100}")
    heads = tuple(map(int, numbers))
    paths_to_root(heads)
    return heads


def _printed_list(text: str) -> list[Any] | None:
    """The items of a list that a program printed into a cell, where it can be nothing else."""
    if not text.startswith(("[", "(", "{")):
        return None
    if text.startswith("(") and "," not in text:  # Python prints a tuple of one with a comma.
        return None
    text = _NUMPY_SCALAR.sub(r"\1", text)
    # The errors are those that `literal_eval` documents. It warns of an unknown escape.
    with (
        suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError),
        warnings.catch_warnings(action="ignore"),
    ):
        if text.startswith(('["', '[{"')):
            with suppress(json.JSONDecodeError):
                return list(parse_json(text))
        if _QUOTED_LIST.fullmatch(text):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
        if text.startswith("[{'") and isinstance(items := ast.literal_eval(text), list):
            return items
    return None


def _all_in_brackets(cells: Iterable[object]) -> bool:
    """Whether a column holds lists with no quotes, as `[3, 17]`. Alone, `[a]` may be a label."""
    texts = {cell.strip() for cell in cells if isinstance(cell, str)} - {""}
    return all(re.fullmatch(r"\[[^\[\]]*\]", text) for text in texts) and any(
        len(_bare_list(text)) != 1 or _printed_list(text) for text in texts
    )


def _bare_list(text: str) -> list[str]:
    inner = _NUMPY_SCALAR.sub(r"\1", text[1:-1]).strip()
    words = inner.split()
    is_array = "," not in inner and all(is_number(w) or w in ("True", "False") for w in words)
    return words if is_array else inner.split(",")
