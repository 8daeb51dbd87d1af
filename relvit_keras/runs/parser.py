"""`parser.safetensors`: the parser of an export's `ask`, and how often it agrees with the run."""

import hashlib
import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from relvit_keras import limits
from relvit_keras.data.tables.records import TRAIN, VAL, Record
from relvit_keras.errors import InputError
from relvit_keras.files import replacing
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.language.parser import parser_version
from relvit_keras.language.treebank import Question, treebank
from relvit_keras.serving.parser import RECIPE_VERSION, FittedParser, fit_parser
from relvit_keras.tasks.questions import encoded, whole_rows
from relvit_keras.tasks.sources import image_batches

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run


_log = logging.getLogger(__name__)
_MOST_QUESTIONS = 5000


class _Description(msgspec.Struct):
    vocabulary: list[str]
    max_words: int
    fitted_to: dict[str, Any]


def parser_of(run: "Run", encoder: QuestionEncoder) -> FittedParser:
    """The stored one if it is whole and current. Else a new one, stored where that is possible."""
    path, fitted_to = run.folder.parser, _fitted_to(run, encoder)
    if path.exists():
        try:
            parser, stored = _read(path)
            if fitted_to.items() <= stored.items() and parser.max_words >= encoder.max_words:
                parser.network()  # Raises unless the weights fit it.
                return parser
            _log.info(f"{path} is out of date.")
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            _log.info(f"{path} is damaged ({error}).")

    questions = _training_questions(run)
    _log.info(f"Fitting a parser to the trees of {len(questions):,} training questions.")
    parser = fit_parser(*treebank(questions, encoder.parser), encoder.max_words)
    try:
        _write(path, parser, fitted_to)
    except InputError as error:
        warnings.warn(f"the next export will fit its parser again: {error}", stacklevel=5)
    return parser


def parser_if_possible(run: "Run") -> FittedParser | None:
    """A run that has lost its rows or its spaCy model still exports `serving_default`."""
    assert run.encoder
    try:
        return parser_of(run, run.encoder)
    except (InputError, ImportError) as error:
        warnings.warn(f"the export has no `ask`, as no parser can be fitted: {error}", stacklevel=5)
        return None


def _training_questions(run: "Run") -> list[Question]:
    rows = run.rows.rows(TRAIN)
    return list(dict.fromkeys((row.question or "", row.heads) for row in rows))


def _fitted_to(run: "Run", encoder: QuestionEncoder) -> dict[str, Any]:
    """What a parser depends on, less what is missing: a stored one needs no rows or spaCy."""
    found: dict[str, Any] = {"recipe": RECIPE_VERSION}
    if run.folder.rows.exists():
        questions = _training_questions(run)
        found["questions"] = hashlib.sha256(json.dumps(questions).encode()).hexdigest()
        if any(heads is None for _, heads in questions):
            with suppress(InputError):
                found["parser"] = parser_version(encoder.parser)
    return found


def _write(path: Path, parser: FittedParser, fitted_to: Mapping[str, Any]) -> None:
    description = _Description(parser.vocabulary, parser.max_words, dict(fitted_to))
    text = msgspec.json.encode(description).decode()
    metadata = {"description": text, "sha256": _checksum(text, parser.weights)}
    with replacing(path) as partial:
        save_file({str(i): weight for i, weight in enumerate(parser.weights)}, partial, metadata)


def _read(path: Path) -> tuple[FittedParser, dict[str, Any]]:
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        weights = [file.get_tensor(str(index)) for index in range(len(file.keys()))]
    if metadata["sha256"] != _checksum(metadata["description"], weights):
        raise ValueError("its checksum is wrong")
    found = msgspec.json.decode(metadata["description"], type=_Description)
    limits.require_at_most("max_words", found.max_words, limits.MAX_WORDS)
    return FittedParser(found.vocabulary, found.max_words, weights), found.fitted_to


def _checksum(description: str, weights: Sequence[NDArray[Any]]) -> str:
    shapes = repr([(weight.dtype.name, weight.shape) for weight in weights])
    parts = [description.encode(), shapes.encode(), *(weight.tobytes() for weight in weights)]
    return hashlib.sha256(b"".join(parts)).hexdigest()


def measure_agreement(run: "Run", parser: FittedParser) -> dict[str, Any]:
    """On the validation rows that `ask` takes, in percent. A share that is unknown is None."""
    found: dict[str, Any] = {"questions": 0, "layouts": None, "answers": None}
    assert run.encoder
    if run.manifest.packed:
        return found
    try:
        if not (rows := run.rows.val_split and whole_rows(run.encoder, run.rows.rows(VAL))):
            return found
        rows = rows[:: -(-len(rows) // _MOST_QUESTIONS)]
        queries = run.task.queries(rows)
        text = encoded(run, queries)
        layouts = parser.layouts(queries.questions or (), run.encoder)
        # The same layout gives the same answer, so only the others' images are looked at.
        others = np.flatnonzero((layouts != text["layout"]).any(axis=(1, 2)))
        found |= {"questions": len(rows), "layouts": 100 * (1 - len(others) / len(rows))}
        changes = _changed_answers(
            run,
            [rows[index] for index in others],
            {name: values[others] for name, values in text.items()},
            layouts[others],
        )
        found["answers"] = 100 * (1 - changes / len(rows))
    except (InputError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        warnings.warn(f"the agreement of `ask` was not measured in full: {cause}", stacklevel=5)
    return found


def _changed_answers(
    run: "Run",
    rows: Sequence[Record],
    text: Mapping[str, NDArray[Any]],
    layouts: NDArray[np.int32],
) -> int:
    changes = 0
    run.require_unchanged(rows)
    for part in image_batches(len(rows), "Comparing answers"):
        batch = {name: values[part] for name, values in text.items()}
        batch |= run.own_source.inputs(run.model, [row.image for row in rows[part]])
        own, asked = run.forward(batch), run.forward(batch | {"layout": layouts[part]})
        changes += int(np.sum(own.argmax(axis=1) != asked.argmax(axis=1)))
    return changes
