"""The file of `--descriptions`: sentences that say what each label looks like."""

from collections import defaultdict
from pathlib import Path
from unicodedata import normalize

from relvit_keras.data.tables.delimited import delimited_sheet
from relvit_keras.data.tables.json_rows import JSON_SUFFIXES, json_sheet, json_values
from relvit_keras.data.tables.sheets import said_once
from relvit_keras.errors import InputError, some_of

_COLUMNS = ("label", "description")


def read_descriptions(path: str) -> dict[str, list[str]]:
    """Each label's sentences. A row whose description is empty leaves its label to the prompt."""
    source = Path(path).expanduser()
    if source.suffix.lower() in JSON_SUFFIXES:
        sheet = json_sheet(source, *json_values(source))
    else:
        sheet = delimited_sheet(source, _COLUMNS.__contains__)
    if sheet.header and any(sheet.names.count(column) != 1 for column in _COLUMNS):
        raise sheet.refusal(
            f"the columns must hold 'label' and 'description', once each; "
            f"got {some_of(sheet.names)}"
        )
    found: dict[str, list[str]] = defaultdict(list)
    for line, cells in sheet.rows:
        label, text = (cells.get(column, False) for column in _COLUMNS)
        if not (isinstance(label, str) and isinstance(text, str | None) and label.strip()):
            sheet.add_fault(line, "it needs a label and a description, as text")
        elif text and text.strip():
            found[normalize("NFC", label.strip())].append(" ".join(text.split()))
    if sheet.faults or not found:
        raise InputError(*said_once(sheet.faults) or [f"{source}: it describes no label"])
    return dict(found)
