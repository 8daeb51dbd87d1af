"""A table of sentences that describe labels, for the text head."""

from collections import defaultdict
from pathlib import Path
from unicodedata import normalize

from relvit_keras.data.tables.reading import read_rows
from relvit_keras.data.tables.records import locate
from relvit_keras.errors import InputError, some_of

_COLUMNS = ("label", "description")


def read_descriptions(path: str) -> dict[str, list[str]]:
    """Each label's sentences. A row whose description is empty leaves its label to the prompt."""
    source, problems = Path(path).expanduser(), []
    found: dict[str, list[str]] = defaultdict(list)
    for line, cells in read_rows(source, "label", _header_fault):
        if isinstance(cells, str):
            problems.append(f"{locate(source, line)}: {cells}")
            continue
        label, text = (cells[column] or "" for column in _COLUMNS)
        if not (isinstance(label, str) and isinstance(text, str) and label.strip()):
            problems.append(f"{locate(source, line)}: it needs a label and a description, as text")
        elif text.strip():
            found[normalize("NFC", label.strip())].append(" ".join(text.split()))
    if problems or not found:
        raise InputError(*problems or [f"{source}: it describes no label"])
    return dict(found)


def _header_fault(names: list[str]) -> str | None:
    if all(names.count(column) == 1 for column in _COLUMNS):
        return None
    return f"the columns must hold 'label' and 'description', once each; got {some_of(names)}"
