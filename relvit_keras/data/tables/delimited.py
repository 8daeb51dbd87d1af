"""From a CSV or TSV file, or one with spaces between its columns, to named cells."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from relvit_keras import limits
from relvit_keras.data.tables.names import has_image_suffix, image_suffixes, split_kind
from relvit_keras.data.tables.sheets import (
    NO_HINTS,
    SAMPLE,
    Hints,
    Sheet,
    read_text,
)

_EXCEL_DELIMITER = re.compile(r'"?sep=([^\w"\n])"?[,;\t ]*$', re.IGNORECASE | re.MULTILINE)
_NUMBER_AND_PATH = re.compile(r"\d+ +[^\s,;/]+/[^\s,;]+\s")


def delimited_sheet(
    source: Path, is_known: Callable[[str], bool], hints: Hints = NO_HINTS
) -> Sheet:
    """`is_known` tells the usual names of columns, and so shows the header and the delimiter.

    Where nothing shows a header, it is the first row, unless a flag gives the images by number.
    """
    text, marks = read_text(source), ",;\t|"
    if stated := _EXCEL_DELIMITER.match(text):
        marks, text = stated[1], text[stated.end() :]
    limit = csv.field_size_limit(limits.CELL_CHARACTERS)
    try:
        start = max((_start(text, mark, is_known) for mark in marks), key=lambda one: one.merit)
        if not start.is_sure:
            spaced = _start(text, " ", is_known)
            by_number = (hints.image_column or "").isdigit()
            if spaced.is_sure and spaced.has_header:
                start = spaced
            elif (
                spaced.is_sure or _NUMBER_AND_PATH.match(text) or (by_number and not start.is_wide)
            ):
                return _spaced_sheet(Sheet(source), text, spaced.line, hints)
            elif by_number:
                start = _Start(start.mark, has_header=False)
        return _sheet_from(Sheet(source), text, start)
    finally:
        csv.field_size_limit(limit)


class _Start(NamedTuple):
    """Where a table starts below any title, if `mark` is its delimiter."""

    mark: str
    line: int = 1
    has_header: bool = True
    is_wide: bool = False
    known_names: int = 0
    has_image: bool = False

    @property
    def merit(self) -> tuple[bool, bool, int, bool]:
        return self.is_sure, self.is_wide, self.known_names, self.has_image

    @property
    def is_sure(self) -> bool:
        return self.is_wide and bool(self.known_names or self.has_image)


def _start(text: str, mark: str, is_known: Callable[[str], bool]) -> _Start:
    """The header is the row with the most known names, above the first that names an image."""
    above: list[_Start] = []
    with suppress(csv.Error):
        for line, cells in islice(_split_lines(text, mark, strict=False), SAMPLE):
            names = [name.lower() for name in _header(cells) if name]
            if any(map(has_image_suffix, names)):
                headers = [one for one in reversed(above) if one.is_wide or len(cells) == 1]
                # Any title has spaces.
                headers = [one for one in headers if mark != " " or one.known_names > 1]
                if not headers:
                    is_wide = len(cells) > 1 and (mark != " " or not has_image_suffix(cells[-1]))
                    return _Start(mark, line, False, is_wide, has_image=True)
                return max(headers, key=lambda one: one.merit)._replace(has_image=True)
            above.append(_Start(mark, line, True, len(names) > 1, sum(map(is_known, names))))
    above = [one for one in above if mark != " " or one.known_names > 1]
    return max(above, key=lambda one: one.merit, default=_Start(mark))


def _header(cells: Iterable[str]) -> list[str]:
    """NumPy writes a header as a comment."""
    return [cell.strip().removeprefix("# ") for cell in cells]


def _split_lines(text: str, mark: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the number of its first line."""
    reader = csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(error, line) from error


def _sheet_from(sheet: Sheet, text: str, start: _Start) -> Sheet:
    text = "\n" * (start.line - 1) + text.split("\n", start.line - 1)[-1]
    rows = []
    try:
        for row in _split_lines(_without_spaces_around_quotes(text, start.mark), start.mark, True):
            rows.append(row)
    except csv.Error as error:
        sheet.add_fault(error.args[1], f"{error.args[0]}; look for an unmatched quotation mark")
    if not (rows and start.has_header):
        return _without_header(sheet, rows)
    sheet.header_line, header = rows[0]
    sheet.header = _header(header)
    names = sheet.names
    for line, cells in rows[1:]:
        # A row may stop short of a column such as `label2`.
        lacking = [name for name in names[len(cells) :] if name and not name[-1].isdigit()]
        if lacking or "".join(cells[len(names) :]).strip():
            sheet.add_fault(
                line,
                f"{len(cells)} cells, but the header has {len(names)}; "
                f"separate labels with '|', and quote a cell that holds {start.mark!r}",
            )
        elif cells != header:  # Files that were joined repeat it.
            sheet.rows.append((line, dict(zip(names, cells, strict=False))))
    return sheet


def _without_header(sheet: Sheet, rows: Sequence[tuple[int, list[str]]]) -> Sheet:
    width = max((len(cells) for _, cells in rows), default=0)
    sheet.header, sheet.has_header = [str(number + 1) for number in range(width)], False
    sheet.rows = [(line, dict(zip(sheet.header, cells, strict=False))) for line, cells in rows]
    return sheet


def _spaced_sheet(sheet: Sheet, text: str, start: int, hints: Hints) -> Sheet:
    """A file with spaces for a delimiter, and no usual header. Its rows begin at line `start`."""
    lines = {n: line.strip() for n, line in enumerate(text.split("\n"), start=1) if line.strip()}
    above = [(number, line.split()) for number, line in lines.items() if number < start]
    lines = {number: line for number, line in lines.items() if number >= start}
    rows = [(number, line.split()) for number, line in lines.items()]
    if len({len(words) for _, words in rows}) != 1:
        return _without_header(sheet, _paths_and_labels(lines))
    count = len(rows[0][1]) - 1
    # CelebA names its classes above their marks, and gives the images' column no name.
    are_marks = count > 1 and all(set(words[1:]) <= {"-1", "0", "1"} for _, words in rows)
    header_line, header = above[-1] if above else (None, [])
    if are_marks and len(header) in (count, count + 1) and "labels" not in header:
        sheet.header_line, sheet.header = header_line, ["image", *header[-count:]]
        names = sheet.names
        sheet.rows = [(line, dict(zip(names, words, strict=True))) for line, words in rows]
        return sheet
    # Flags that count columns ask for more than a path and all that follows it.
    image, label = hints.image_column or "1", hints.label_column or ""
    if (image.isdigit() and image != "1") or label[:1].isdigit() or _NUMBER_AND_PATH.match(text):
        return _without_header(sheet, rows)
    return _without_header(sheet, _paths_and_labels(lines))


def _paths_and_labels(words: dict[int, str]) -> list[tuple[int, list[str]]]:
    """Lines of `path label`, where both may hold spaces, and a split may come first or last."""
    suffixes = "|".join(map(re.escape, image_suffixes()))
    path_ends = re.compile(rf'({suffixes})"?(\s+|$)', re.IGNORECASE)
    cells: dict[int, list[str]] = {number: [] for number in words}
    for split_off, place in ((str.split, 0), (str.rsplit, -1)):
        parts = {number: split_off(line, None, 1) for number, line in words.items()}
        if all(len(pair) == 2 and split_kind(pair[place]) for pair in parts.values()):
            words = {number: pair[place + 1] for number, pair in parts.items()}
            cells = {number: [pair[place]] for number, pair in parts.items()}
    rows = []
    for number, line in words.items():
        if end := path_ends.search(line):
            path, label = line[: end.end(1)], line[end.end() :]
        else:  # An id has no spaces.
            path, _, label = line.partition(" ")
        rows.append((number, [path.strip('"'), label.strip('"'), *cells[number]]))
    return rows


def _without_spaces_around_quotes(text: str, delimiter: str) -> str:
    """`csv` refuses a space after a quoted cell, and after a tab takes the quotes for text."""
    blank = "[{}]".format(" \t".replace(delimiter, ""))
    quoted_cell = rf'(^|{re.escape(delimiter)}){blank}*("(?:[^"]|"")*+"){blank}*'
    return re.sub(quoted_cell, r"\1\2", text, flags=re.MULTILINE)
