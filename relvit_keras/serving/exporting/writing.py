"""One SavedModel version's files. This runs on the TensorFlow backend, on the CPU."""

import json
from pathlib import Path

import keras
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog, PredictLog

from relvit_keras.models.precision import in_float32
from relvit_keras.serving.client.grpc import predict_request
from relvit_keras.serving.exporting.checking import check_export
from relvit_keras.serving.exporting.forward import embedded_input
from relvit_keras.serving.exporting.graph import save_graph
from relvit_keras.serving.exporting.plan import Plan
from relvit_keras.serving.exporting.samples import keras_reply, make_sample
from relvit_keras.serving.protocol import ASK, EMBED, PARSE, PREDICT, Tensors


def write_version(model: keras.Model, plan: Plan, path: Path) -> Tensors:
    """Write and check a SavedModel. Returns the model's reply to the sample."""
    sample = make_sample(plan)
    with in_float32(model):
        expected = keras_reply(model, plan, sample)
        save_graph(model, plan, path)

    extra = path / "assets.extra"
    extra.mkdir()
    card = json.dumps(plan.card, indent=1, ensure_ascii=False)
    (extra / "card.json").write_text(card + "\n", encoding="utf-8")
    with tf.io.TFRecordWriter(str(extra / "tf_serving_warmup_requests")) as records:
        for signature, names in _warmed_up(plan).items():
            tensors = {name: sample.request[name] for name in names}
            log = PredictLog(request=predict_request(signature, tensors))
            records.write(PredictionLog(predict_log=log).SerializeToString())

    check_export(path, plan, sample.request, expected)
    return expected


def _warmed_up(plan: Plan) -> dict[str, list[str]]:
    """The inputs of each signature that computes something."""
    embedded = embedded_input(plan)
    inputs = {
        PREDICT: list(plan.inputs),
        ASK: plan.ask_inputs,
        PARSE: ["question"] if plan.parser else None,
        EMBED: [embedded] if embedded else None,
    }
    return {signature: names for signature, names in inputs.items() if names}
