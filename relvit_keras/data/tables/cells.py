"""What one cell holds: text, a tick, or a list."""

import ast
import json
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from relvit_keras.data.tables.sheets import Twice, parse_json
from relvit_keras.errors import InputError

_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
# As Python prints a list, a tuple or a set of strings, and as NumPy does, with no commas.
_QUOTED_LIST = re.compile(rf"\[(?:\s*{_QUOTED}\s*,?)++\s*\]|[({{](?:\s*{_QUOTED}\s*,?)++\s*[)}}]")
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|[\w.-]+)\)")
EMPTY_LISTS = ("[]", "()", "set()")
_TICKS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "false", "no", "n", ""), False),
}


def text_of(cell: object, column: str) -> str:
    if isinstance(cell, str):
        return cell.strip()
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return json.dumps(cell)
    if isinstance(cell, Twice):
        raise InputError(f"the {column!r} column appears twice")
    raise InputError(
        f"{column!r} must be text; got {json.dumps(cell, default=str, skipkeys=True):.100}"
    )


def tick_of(cell: object) -> bool | None:
    """Whether a cell such as `1`, `0.0` or `True` says yes. None if it says something else."""
    if cell is None or isinstance(cell, bool):
        return bool(cell)
    if not isinstance(cell, str):
        return None
    text = cell.strip().lower()
    if text not in _TICKS and is_number(text):
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    return _TICKS.get(text)


def is_number(cell: object) -> bool:
    return isinstance(cell, str) and bool(
        re.fullmatch(r"\s*-?\d+([.,]\d*)?([eE][-+]?\d+)?\s*", cell)
    )


def printed_list(text: str) -> list[Any] | None:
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


def all_in_brackets(cells: Iterable[object]) -> bool:
    """Whether a column holds lists with no quotes, as `[3, 17]`. Alone, `[a]` may be a label."""
    texts = {cell.strip() for cell in cells if isinstance(cell, str)} - {""}
    return all(re.fullmatch(r"\[[^\[\]]*\]", text) for text in texts) and any(
        len(bare_list(text)) != 1 or printed_list(text) for text in texts
    )


def bare_list(text: str) -> list[str]:
    inner = _NUMPY_SCALAR.sub(r"\1", text[1:-1]).strip()
    words = inner.split()
    is_array = "," not in inner and all(is_number(w) or w in ("True", "False") for w in words)
    return words if is_array else inner.split(",")
