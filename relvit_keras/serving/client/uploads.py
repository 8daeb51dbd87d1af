"""Images and questions as the tensors of requests."""

import io
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from relvit_keras.data.images.decoding import ImageLike, open_image
from relvit_keras.data.images.pixel_limit import opened
from relvit_keras.language.encoder import QuestionEncoder, padded_words
from relvit_keras.language.words import normalize
from relvit_keras.serving.protocol import Tensors

_REQUEST_BYTES = 2**25  # A photo that had to be turned can take 20 MB as a PNG.
_ORIENTATION_ENTRY = re.compile(rb"\x01\x12\x00[\x03\x04]|\x12\x01[\x03\x04]\x00")


def image_batches(
    images: Sequence[ImageLike], batch_size: int, reads_exif: bool = False
) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    for image in images:
        batch.append(_encode(image, reads_exif))
        if len(batch) == batch_size or sum(map(len, batch)) > _REQUEST_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch


def _encode(image: ImageLike, reads_exif: bool) -> bytes:
    """The file as it is, if the graph would see what training saw; else that, with no loss."""
    if isinstance(image, str | os.PathLike):
        # `open_image` names any fault.
        with suppress(Exception), open(image, "rb") as stream, opened(stream) as picture:
            is_plain = picture.mode in ("RGB", "RGBA", "L") and "transparency" not in picture.info
            is_read = picture.format in ("JPEG", "MPO", "PNG") and is_plain
            if is_read and _ends_upright(picture, reads_exif and picture.format != "PNG"):
                return Path(image).read_bytes()
    file = io.BytesIO()
    open_image(image).save(file, "PNG", compress_level=1, icc_profile=None, exif=b"")
    return file.getvalue()


def _ends_upright(picture: Image.Image, graph_turns_it: bool) -> bool:
    has_entry = bool(_ORIENTATION_ENTRY.search(picture.info.get("exif", b"")))
    if (orientation := picture.getexif().get(ExifTags.Base.Orientation)) is not None:
        return orientation == 1 or (graph_turns_it and has_entry)
    # Pillow gives up at a damaged entry, and the graph may still find the tag behind it.
    return not has_entry


def raw_questions(questions: Sequence[str], card: Mapping[str, Any]) -> Tensors:
    padded_words(questions, card["question"]["max_words"])  # Warns of a cut, which the graph can't.
    return {"question": np.array(list(map(normalize, questions)), object)}


def question_tensors(
    questions: Sequence[str],
    heads: Sequence[Sequence[int] | None] | None,
    card: Mapping[str, Any],
    parser: str | None,
) -> Tensors:
    options = card["question"] | ({"parser": parser} if parser else {})
    encoder = QuestionEncoder((), **options)
    if not encoder.num_layers:
        return raw_questions(questions, card)
    words = padded_words(questions, encoder.max_words)
    if card["source"] and (heads is None or None in heads):
        from relvit_keras.language.parser import parser_version

        trained = card["source"]["parser"] or "its table's own 'heads'"
        if (now := parser_version(encoder.parser)) != trained:
            warnings.warn(f"the run was parsed by {trained}, and this is {now}", stacklevel=3)
    return {"words": words.astype(object), "layout": encoder._layouts(questions, heads)}
