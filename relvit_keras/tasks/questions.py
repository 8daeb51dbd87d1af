"""Questions and their images as a model's inputs. Many questions share an image."""

import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.data.examples import Example, Examples, Reader
from relvit_keras.data.images import prepare_image
from relvit_keras.data.queries import Queries
from relvit_keras.data.tables.records import Record, locate
from relvit_keras.data.word_vectors import WordVectors
from relvit_keras.errors import InputError
from relvit_keras.language.encoder import TOO_LONG, QuestionEncoder
from relvit_keras.language.parser import parser_version
from relvit_keras.language.words import split_words
from relvit_keras.tasks.sources import IMAGES_IN_A_BATCH, Source, image_batches

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run


_IMAGE_CACHE_BYTES = 2**29
_QUESTIONS_IN_A_BATCH = 64


def words_of(row: Record) -> list[str]:
    return split_words(row.question or "")


def whole_rows(encoder: QuestionEncoder | None, rows: Sequence[Record]) -> list[Record]:
    """Those that a prediction takes."""
    return [row for row in rows if not (encoder and encoder._excess(row.question or ""))]


def require_whole_rows(
    encoder: QuestionEncoder | None, source: Path, rows: Sequence[Record], hint: str = TOO_LONG
) -> None:
    excesses = ((row, encoder and encoder._excess(row.question or "")) for row in rows)
    if problems := [f"{locate(source, row.line)}: {excess}" for row, excess in excesses if excess]:
        raise InputError(*problems, hint=hint)


def require_scorable(run: "Run", source: Path, rows: Sequence[Record]) -> None:
    """Another table's questions are cut only for a run that was told to cut, or cut its own."""
    if not run.encoder or "max_words" in run.manifest.given:
        return
    if run.manifest.packed or len(whole_rows(run.encoder, run.rows.records)) == len(run.rows):
        require_whole_rows(run.encoder, source, rows)


def reader(examples: Examples, encoder: QuestionEncoder, text_encoder: Any) -> Reader:
    rows, shared = examples.rows, examples.shared()
    text = encoder.encode([row.question or "" for row in rows], [row.heads for row in rows])
    text = _with_word_vectors(text, text_encoder)
    first_row = {row.image: index for index, row in reversed(list(enumerate(rows)))}

    # An image never changes: that would change its questions' answers.
    @lru_cache(_IMAGE_CACHE_BYTES // (examples.image_size**2 * 12))
    def pixels(path: str) -> NDArray[np.float32]:
        with examples.open(first_row[path]) as picture:
            return prepare_image(picture, examples.image_size, examples.framing)

    def read(epoch: int, place: int, index: int) -> Example:
        visual = examples.stored(epoch, index) or {"image": pixels(rows[index].image)}
        words = {key: values[index] for key, values in text.items()}
        return visual | words | shared(epoch, place, index, None)

    return read


def trees(run: "Run", queries: Queries) -> Sequence[Sequence[int] | None]:
    """Each question's tree from its table, or from the run's own; else None, to be parsed."""
    assert run.encoder and queries.questions is not None
    given = queries.heads or [None] * len(queries.questions)
    if not run.encoder.num_layers or None not in given:
        return given
    if (trained := run.manifest.versions.get("parser")) is not None:
        if (now := parser_version(run.encoder.parser)) != trained:
            warnings.warn(f"the run was parsed by {trained}, and this is {now}", stacklevel=2)
        return given
    if run.manifest.packed:
        raise InputError(
            f"{run.folder.name} trained on its table's own trees, which a packed run doesn't hold. "
            "Give each question's tree, in a table with the column 'heads'"
        )
    known = {tuple(words_of(row)): row.heads for row in run.rows.records}
    return [
        known.get(tuple(split_words(question))) if tree is None else tree
        for question, tree in zip(queries.questions, given, strict=True)
    ]


def encoded(run: "Run", queries: Queries) -> dict[str, NDArray[np.int32]]:
    assert run.encoder and queries.questions is not None
    return run.encoder.encode(queries.questions, trees(run, queries))


def outputs(
    run: "Run", queries: Queries, source: Source, title: str
) -> Iterator[tuple[int, NDArray[Any]]]:
    """(row, its outputs), in any order. Each distinct image is looked at once."""
    from relvit_keras.models.wrapping import text_encoder_of

    text = _with_word_vectors(encoded(run, queries), text_encoder_of(run.model))
    images = queries.images
    keys = [image if isinstance(image, str) else id(image) for image in images]
    by_key = dict(zip(keys, images, strict=True))
    place = {key: index for index, key in enumerate(by_key)}
    distinct, places = list(by_key.values()), np.array([place[key] for key in keys], int)
    in_order = np.argsort(places, kind="stable")
    by_batch = groupby(in_order, lambda row: places[row] // IMAGES_IN_A_BATCH)
    size = min(_QUESTIONS_IN_A_BATCH, len(images))

    for part, (_, group) in zip(image_batches(len(distinct), title), by_batch, strict=True):
        visual = source.inputs(run.model, distinct[part])
        waiting = list(group)
        for start in range(0, len(waiting), size):
            rows = waiting[start : start + size]
            padded = np.resize(rows, size)  # One shape, so one compilation.
            batch = {key: values[padded] for key, values in text.items()}
            batch |= {key: values[places[padded] - part.start] for key, values in visual.items()}
            yield from zip(rows, run.forward(batch), strict=False)


def _with_word_vectors(text: dict[str, Any], text_encoder: Any) -> dict[str, Any]:
    if text_encoder is None or not len(text["question"]):
        return text
    if "pieces" not in text:
        raise InputError("a text encoder needs word pieces: pass encoder=, its own model's encoder")
    text = dict(text)
    vectors = WordVectors(text_encoder, text.pop("pieces"), text["question"].shape[1])
    return text | {"word_vectors": vectors}
