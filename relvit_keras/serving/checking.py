"""Checking an export of any format on made-up requests, and saying why it is refused."""

import io
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from relvit_keras.data.images import prepare_image
from relvit_keras.errors import InputError, some_of
from relvit_keras.language.encoder import padded_words
from relvit_keras.language.words import split_words
from relvit_keras.serving.protocol import FORMATS, Tensors
from relvit_keras.serving.spec import ExportSpec

_IMAGES = (("JPEG", "RGB", (320, 240)), ("PNG", "RGBA", (90, 131)), ("JPEG", "L", (24, 17)))
_MOST_CHARACTERS = 300  # Of a converter's own message.


class Sample(NamedTuple):
    """The same rows as a server takes them, and as the Keras model does.

    `request` holds the tensors of every signature.
    """

    request: Tensors
    batch: Tensors


def make_sample(spec: ExportSpec) -> Sample:
    rng, rows = np.random.default_rng(0), len(_IMAGES)
    request = {
        # Whole numbers may be ids, which only the example knows the range of.
        name: rng.random((rows, *row.shape[1:]), np.float32)
        if row.dtype.kind == "f"
        else row.repeat(rows, axis=0)
        for name, row in spec.example.items()
    }
    batch = dict(request)
    if spec.image_size:
        files = [_draw(rng, *kind) for kind in _IMAGES]
        request["image_bytes"] = np.array([file.getvalue() for file in files], object)
        batch["image"] = np.stack(
            [prepare_image(Image.open(file), spec.image_size, spec.framing) for file in files]
        )
    if encoder := spec.encoder:
        known = [*encoder.vocabulary, "unheard"]
        texts = [" ".join(rng.choice(known, 1 + 3 * row)) for row in range(rows)]
        words = [split_words(text) for text in texts]
        for row in words:
            while encoder._excess(" ".join(row)):
                row.pop()
        questions = [" ".join(row) + "?" for row in words]
        trees = [[place // 2 for place in range(len(row))] for row in words]  # So, no parser.
        batch |= replace(encoder, prune=False).encode(questions, trees)
        if encoder.num_layers:
            request["words"] = padded_words(questions, encoder.max_words).astype(object)
            request["layout"] = batch["layout"]
        if spec.parser:  # So that `ask` and `serving_default` have the same reply.
            request["layout"] = batch["layout"] = spec.parser.layouts(questions, encoder)
        request["question"] = np.array(questions, object)
    return Sample(request, batch)


def keras_reply(model: keras.Model, spec: ExportSpec, sample: Sample) -> Tensors:
    """The model's own `"outputs"` and `"scores"`, and its `"embedding"` if it has one."""
    batch = {name: keras.ops.convert_to_tensor(array) for name, array in sample.batch.items()}
    outputs = spec.outputs(model, batch)["logits"]
    reply = {"outputs": outputs, "scores": spec.as_scores(outputs)}
    if spec.embedded_input:
        reply["embedding"] = spec.embedding(model, batch)
    return {name: keras.ops.convert_to_numpy(tensor) for name, tensor in reply.items()}


def require_close(
    name: str, actual: NDArray[Any], expected: NDArray[Any], spec: ExportSpec, tolerance: float
) -> None:
    gap = np.abs(actual - expected).max() / max(1, np.abs(expected).max())
    if not gap <= tolerance:  # NaN fails too.
        raise InputError(
            f"nothing was exported: the {FORMATS[spec.format].title} export and the Keras model "
            f"are {gap:.2g} apart in their {name}. A model must give finite scores that depend on "
            "nothing but its own row"
        )


class Refusal(InputError):
    """`lacking` holds the TensorFlow ops that the runtime has nothing for, if that is the cause."""

    def __init__(self, message: str, lacking: Collection[str] = ()) -> None:
        super().__init__(message)
        self.lacking = set(lacking)


def refusal(runtime: str, lacking: Collection[str], error: Exception | None = None) -> Refusal:
    if lacking:
        reason = f"it has no counterpart of the TensorFlow op {some_of(sorted(set(lacking)))}"
    else:
        reason = str(error).strip().partition("\n")[0][:_MOST_CHARACTERS]
    return Refusal(
        f"nothing was exported: {runtime} can't run this model: {reason}. Export a SavedModel",
        lacking,
    )


def _draw(rng: np.random.Generator, format: str, mode: str, size: tuple[int, int]) -> io.BytesIO:
    blotches = Image.fromarray(rng.integers(0, 256, (6, 6, 4), np.uint8))
    file = io.BytesIO()
    blotches.convert(mode).resize(size).save(file, format)
    return file
