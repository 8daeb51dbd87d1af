"""Images and questions as the tensors of requests."""

import io
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags

from relvit_keras.data.images.decoding import ImageLike, open_image
from relvit_keras.data.images.pixel_limit import opened
from relvit_keras.language.encoder import QuestionEncoder, padded_words
from relvit_keras.language.words import normalize
from relvit_keras.serving.protocol import Tensors

_REQUEST_BYTES = 2**25  # A photo that had to be turned can take 20 MB as a PNG.


def image_batches(images: Sequence[ImageLike], batch_size: int) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    for image in images:
        batch.append(_encode(image))
        if len(batch) == batch_size or sum(map(len, batch)) > _REQUEST_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch


def _encode(image: ImageLike) -> bytes:
    """The file as it is, if the graph would see what training saw; else that, with no loss."""
    if isinstance(image, str | os.PathLike):
        # `open_image` names any fault.
        with suppress(Exception), open(image, "rb") as stream, opened(stream) as picture:
            is_upright = picture.getexif().get(ExifTags.Base.Orientation, 1) == 1
            is_plain = picture.mode in ("RGB", "RGBA", "L") and "transparency" not in picture.info
            if picture.format in ("JPEG", "MPO", "PNG") and is_upright and is_plain:
                return Path(image).read_bytes()
    file = io.BytesIO()
    open_image(image).save(file, "PNG", compress_level=1, icc_profile=None, exif=b"")
    return file.getvalue()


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
