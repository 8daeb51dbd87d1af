"""One ONNX or LiteRT version's files. This runs on the TensorFlow backend, on the CPU."""

from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import keras
import tensorflow as tf

from relvit_keras.errors import InputError
from relvit_keras.files import write_json
from relvit_keras.models.wrapping import in_policy
from relvit_keras.serving.checking import keras_reply, make_sample, refusal, require_close
from relvit_keras.serving.protocol import FORMATS, Tensors
from relvit_keras.serving.spec import ExportSpec
from relvit_keras.serving.tracing import GraphTensors

_TOLERANCE = 1e-3
_MOST_BYTES = 2**31  # Of a protocol buffer, through which both converters pass the weights.


def runtime_of(format: str) -> Any:
    """Its module, which has `NAME`, `BATCH_SIZE`, `convert` and `load`."""
    return import_module(f"{__package__}.{format}")


def write_version(model: keras.Model, spec: ExportSpec, path: Path) -> Tensors:
    """Convert the model, and check it in its own runtime. Returns its reply to the sample."""
    runtime, described = runtime_of(spec.format), FORMATS[spec.format]
    if (size := 4 * model.count_params()) >= _MOST_BYTES:
        raise InputError(
            f"nothing was exported: {model.name} has {size / 1e9:.1f} GB of weights, and the "
            f"{described.title} export takes at most 2 GB. Export a SavedModel"
        )
    sample = make_sample(spec)
    tensor_specs = [
        tf.TensorSpec((runtime.BATCH_SIZE, *array.shape[1:]), array.dtype, name)
        for name, array in sorted(sample.batch.items())
    ]

    def predict(batch: GraphTensors) -> GraphTensors:
        argmax, argmin = partial(_plain, tf.argmax), partial(_plain, tf.argmin)
        with patch.multiple(keras.ops, argmax=argmax, argmin=argmin):
            found = spec.outputs(model, batch)
        return found | {"scores": tf.identity(spec.as_scores(found["logits"]))}

    path.mkdir()
    with in_policy(model, "float32"):
        expected = keras_reply(model, spec, sample)
        runtime.convert(predict, tensor_specs, path / described.file)
    _check(runtime, path / described.file, spec, sample.batch, expected)
    write_json(path / "labels.json", spec.labels)
    write_json(path / described.card, _card(spec, tensor_specs))
    return expected


def _plain(find: Any, x: Any, axis: int | None = None, keepdims: bool = False) -> tf.Tensor:
    """Keras's `argmax` and `argmin` read the sign bit of zeros, which neither runtime can."""
    x = keras.ops.convert_to_tensor(x)
    if axis is None:
        return tf.reshape(find(tf.reshape(x, [-1]), 0, tf.int32), [1] * len(x.shape) * keepdims)
    found = find(x, axis, tf.int32)
    return tf.expand_dims(found, axis) if keepdims else found


def _check(runtime: Any, file: Path, spec: ExportSpec, batch: Tensors, expected: Tensors) -> None:
    """On each row alone, and on all at once if the file takes any number."""
    count = len(expected["scores"])
    parts = [slice(row, row + 1) for row in range(count)]
    parts += [] if runtime.BATCH_SIZE else [slice(0, count)]
    try:
        run = runtime.load(file)
        replies = [run({name: array[rows] for name, array in batch.items()}) for rows in parts]
    except Exception as error:  # Each runtime has classes of its own.
        raise refusal(runtime.NAME, (), error) from error
    for rows, reply in zip(parts, replies, strict=True):
        require_close("scores", reply["scores"], expected["scores"][rows], spec, _TOLERANCE)
        require_close("logits", reply["logits"], expected["outputs"][rows], spec, _TOLERANCE)


def _card(spec: ExportSpec, tensor_specs: list[tf.TensorSpec]) -> dict[str, Any]:
    """A SavedModel's, but with all that it takes to prepare the inputs outside the graph."""
    card = {key: value for key, value in spec.card.items() if key not in ("ask", "top")}
    card["inputs"] = {
        x.name: {"dtype": x.dtype.name, "shape": x.shape.as_list()} for x in tensor_specs
    }
    if spec.image_size:
        card["image"] = {"size": spec.image_size, "framing": spec.framing}
    if encoder := spec.encoder:
        card["question"] |= {"vocabulary": encoder.vocabulary}
        if pieces := encoder.pieces:
            card["pieces"] = {"vocabulary": pieces.vocabulary, "max_length": pieces.max_length}
    return card
