"""One SavedModel version's signatures, files and check. This runs on TensorFlow, on the CPU."""

import json
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog, PredictLog

from relvit_keras.errors import InputError, some_of
from relvit_keras.models.wrapping import in_policy
from relvit_keras.serving.checking import keras_reply, make_sample, require_close
from relvit_keras.serving.grpc import predict_request
from relvit_keras.serving.images import decode_images
from relvit_keras.serving.protocol import ASK, CARD, EMBED, PARSE, PREDICT, Tensors
from relvit_keras.serving.questions import (
    GraphParser,
    PieceEncoder,
    in_range,
    short_enough,
    split_questions,
    word_ids,
    word_table,
)
from relvit_keras.serving.spec import ExportSpec
from relvit_keras.serving.tracing import GraphTensors, keep_grouped_convolutions_unfused, trace

_TOLERANCE = 1e-4
_NOT_SERVED = ("PyFunc", "EagerPyFunc", "Xla", "Cudnn")


def write_version(model: keras.Model, spec: ExportSpec, path: Path) -> Tensors:
    """Write and check a SavedModel. Returns the model's reply to the sample."""
    sample = make_sample(spec)
    with in_policy(model, "float32"):
        expected = keras_reply(model, spec, sample)
        _save_graph(model, spec, path)

    extra = path / "assets.extra"
    extra.mkdir()
    card = json.dumps(spec.card, indent=1, ensure_ascii=False)
    (extra / "card.json").write_text(card + "\n", encoding="utf-8")
    with tf.io.TFRecordWriter(str(extra / "tf_serving_warmup_requests")) as records:
        for signature, names in _warmed_up(spec).items():
            tensors = {name: sample.request[name] for name in names}
            log = PredictLog(request=predict_request(signature, tensors))
            records.write(PredictionLog(predict_log=log).SerializeToString())

    _check(path, spec, sample.request, expected)
    return expected


def _save_graph(model: keras.Model, spec: ExportSpec, path: Path) -> None:
    root = tf.Module()
    if spec.encoder:
        root.word_table = word_table(spec.encoder.vocabulary)
    if pieces := spec.encoder and spec.encoder.pieces:
        root.encode_pieces = PieceEncoder(pieces)
    if spec.encoder and spec.parser:
        lay_out = GraphParser(spec.parser, spec.encoder)
        root.parser_table = lay_out.table

    def as_batch(request: GraphTensors) -> GraphTensors:
        batch = dict(request)
        if spec.image_size:
            batch["image"] = decode_images(batch.pop("image_bytes"), spec.image_size, spec.framing)
        if spec.encoder and "question" in batch:
            batch |= read(batch.pop("question"))
        if "words" in batch:
            words = batch.pop("words")  # (B, max_words), for every signature.
            batch["question"] = word_ids(words, root.word_table)
            if pieces:
                batch["pieces"] = root.encode_pieces(words)
        return batch

    def read(questions: tf.Tensor) -> GraphTensors:
        """Their `"words"`, and for a routed model their `"layout"`."""
        assert spec.encoder
        words = split_questions(questions, spec.encoder.max_words)
        return {"words": words, "layout": lay_out(words)} if spec.parser else {"words": words}

    def predict(request: GraphTensors) -> GraphTensors:
        if "layout" in request:  # Only a caller's: `ask` makes its own later.
            request = request | {"layout": in_range(request["layout"])}
        return _reply(spec.outputs(model, as_batch(request)), spec)

    def ask(request: GraphTensors) -> GraphTensors:
        return predict(request | {"question": short_enough(request["question"])})

    def parse(request: GraphTensors) -> GraphTensors:
        return read(short_enough(request["question"]))

    def embed(request: GraphTensors) -> GraphTensors:
        return {"embedding": spec.embedding(model, as_batch(request))}

    def card(request: GraphTensors) -> GraphTensors:
        # TF Serving runs nothing without an input, and batches only what leads with the batch.
        return {"card": tf.fill(tf.shape(request["ignored"]), json.dumps(spec.card))}

    tensor_specs = {
        name: tf.TensorSpec(shape, dtype, name) for name, (dtype, shape) in spec.inputs.items()
    }
    signatures = {
        PREDICT: trace(predict, tensor_specs.values()),
        CARD: trace(card, [tf.TensorSpec([None], tf.string, "ignored")]),
    }
    tensor_specs["question"] = tf.TensorSpec([None], tf.string, "question")
    if spec.ask_inputs:
        signatures[ASK] = trace(ask, [tensor_specs[name] for name in spec.ask_inputs])
    if spec.parser:
        signatures[PARSE] = trace(parse, [tensor_specs["question"]])
    if spec.embedded_input:
        signatures[EMBED] = trace(embed, [tensor_specs[spec.embedded_input]])
    # Only what the signatures read, and each once. Tracking the model would write each twice.
    used = {id(weight): weight for traced in signatures.values() for weight in traced.variables}
    root.weights = list(used.values())
    with TemporaryDirectory() as scratch:
        labels = Path(scratch, "labels.json")
        labels.write_text(json.dumps(spec.labels, indent=0, ensure_ascii=False), encoding="utf-8")
        root.labels = tf.saved_model.Asset(str(labels))
        tf.saved_model.save(root, str(path), signatures)
    keep_grouped_convolutions_unfused(path)


def _reply(outputs: GraphTensors, spec: ExportSpec) -> GraphTensors:
    scores = spec.as_scores(logits := outputs["logits"])
    best = tf.math.top_k(logits, spec.top).indices  # Before the activation, which saturates.
    reply = {
        "labels": tf.gather(spec.labels, best),
        "scores": tf.gather(scores, best, batch_dims=1),
    }
    if spec.thresholds is not None:
        present = scores >= spec.thresholds.values
        if spec.thresholds.top_is_present:
            present |= best[:, :1] == tf.range(len(spec.labels))
        unfamiliar = outputs["unfamiliar"]
        present &= ~unfamiliar[:, None]
        reply |= {"all_scores": scores, "present": present, "unfamiliar": unfamiliar}
    return reply


def _warmed_up(spec: ExportSpec) -> dict[str, list[str]]:
    """The inputs of each signature that computes something."""
    inputs = {
        PREDICT: list(spec.inputs),
        ASK: spec.ask_inputs,
        PARSE: ["question"] if spec.parser else None,
        EMBED: [spec.embedded_input] if spec.embedded_input else None,
    }
    return {signature: names for signature, names in inputs.items() if names}


def _check(path: Path, spec: ExportSpec, request: Tensors, expected: Tensors) -> None:
    """Raise unless the SavedModel in `path` holds core ops only, and replies as `expected`."""
    close = partial(require_close, spec=spec, tolerance=_TOLERANCE)
    # A session, since what `tf.saved_model.load` opens can still fail in one.
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        graph = tf.compat.v1.saved_model.loader.load(session, ["serve"], str(path))
        _require_core_ops(graph.graph_def)

        def run(name: str, rows: slice) -> Tensors:
            signature = graph.signature_def[name]
            feeds = {tensor.name: request[key][rows] for key, tensor in signature.inputs.items()}
            return session.run({key: out.name for key, out in signature.outputs.items()}, feeds)

        if spec.parser:
            close("layouts", run(PARSE, slice(None))["layout"], request["layout"])
        answering = (PREDICT, ASK) if spec.ask_inputs else (PREDICT,)
        for name, rows in product(answering, (slice(None), slice(1))):
            reply, scores = run(name, rows), expected["scores"][rows]
            named = [
                [spec.labels.index(label.decode()) for label in row] for row in reply["labels"]
            ]
            close("scores", reply["scores"], -np.sort(-scores)[:, : spec.top])
            close("labels", reply["scores"], np.take_along_axis(scores, np.array(named), 1))
            close("scores", reply.get("all_scores", scores), scores)
        if spec.embedded_input:
            close("embedding", run(EMBED, slice(None))["embedding"], expected["embedding"])


def _require_core_ops(graph: Any) -> None:
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    ops = {node.op for node in nodes} - {function.signature.name for function in functions}
    if foreign := [op for op in ops if op.startswith(_NOT_SERVED) or not hasattr(tf.raw_ops, op)]:
        raise InputError(f"nothing was exported: TF Serving can't run {some_of(sorted(foreign))}")
