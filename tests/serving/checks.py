"""What every export must satisfy."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from relvit_keras.serving import Client


def assert_same_predictions(actual, expected, tolerance=1e-4):
    """`expected` holds every label. Those within the tolerance of each other may swap places."""
    for served, local in zip(actual, expected, strict=True):
        assert (served["image"], served.get("question")) == (local["image"], local.get("question"))
        scores = {guess["label"]: guess["score"] for guess in local["predictions"]}
        found = {guess["label"]: guess["score"] for guess in served["predictions"]}
        assert found == pytest.approx({label: scores[label] for label in found}, abs=tolerance)
        assert list(found.values()) == pytest.approx(
            list(scores.values())[: len(found)], abs=tolerance
        )


def assert_serves_as_it_predicts(server, run, path, photos, questions=None):
    expected = run.predict(photos, questions, top=len(run.labels))
    best = [result["predictions"][0]["score"] for result in expected]
    assert np.ptp(best) > 1e-3, "scores that ignore their inputs would prove nothing"
    for url, batch_size in ((server.rest, 1), (server.grpc, 7)):
        with Client(url, path.parent.name, batch_size=batch_size) as client:
            assert_same_predictions(client.predict(photos, questions), expected)
    assert_lean(path, run.model)


def assert_lean(path, model):
    """It holds core ops only, and the task model's weights once."""
    graph = SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    for node in nodes:
        assert hasattr(tf.raw_ops, node.op)
        assert not any(mark in node.op for mark in ("PyFunc", "Xla", "Cudnn"))
        assert not ("_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b)
    stored = tf.train.list_variables(str(path / "variables/variables"))
    numbers = sum(np.prod(shape) for _, shape in stored if shape)
    assert 0.9 * model.count_params() <= numbers <= model.count_params()
