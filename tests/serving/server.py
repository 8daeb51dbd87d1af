"""A stand-in for TF Serving on loopback: `python server.py REPOSITORY`.

It prints its two ports and its version of TensorFlow.

It loads each version through a session and replays its warm-up records, as TF Serving does. It can
import neither Keras nor this package, and it ends when its standard input closes.
"""

import json
import sys
import threading
import time
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

sys.modules.update(keras=None, relvit_keras=None)

import grpc  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from tensorflow_serving.apis import (  # noqa: E402
    predict_pb2,
    prediction_log_pb2,
    prediction_service_pb2_grpc,
)

REPOSITORY = Path(sys.argv[1])
REFUSALS = (tf.errors.OpError, LookupError, ValueError)


@cache
def load(path):
    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        graph = tf.compat.v1.saved_model.loader.load(session, ["serve"], str(path))

    def run(name, inputs):
        signature = graph.signature_def[name or "serving_default"]
        if inputs.keys() != set(signature.inputs):
            raise ValueError(f"the inputs must be {sorted(signature.inputs)}")
        if not all(map(len, inputs.values())):
            raise ValueError("TF Serving never answers a request with no rows")
        feeds = {signature.inputs[key].name: value for key, value in inputs.items()}
        outputs = session.run({key: out.name for key, out in signature.outputs.items()}, feeds)
        if len({len(value) for value in [*inputs.values(), *outputs.values()]}) > 1:
            raise ValueError("every tensor must lead with the batch")
        return outputs

    for record in tf.data.TFRecordDataset(str(path / "assets.extra/tf_serving_warmup_requests")):
        request = prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request
        run(request.model_spec.signature_name, arrays_of(request))
    return run


def servable(name, version):
    if name == "stalled":
        time.sleep(3)
    versions = [int(path.name) for path in (REPOSITORY / name).glob("[0-9]*")]
    if not versions or (version and version not in versions):
        raise LookupError(f"Servable not found for request: {name}")
    return load(REPOSITORY / name / str(version or max(versions)))


def arrays_of(request):
    return {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}


class Rest(BaseHTTPRequestHandler):
    def do_POST(self):
        name, _, version = self.path.removeprefix("/v1/models/")[:-8].partition("/versions/")
        body = json.loads(
            self.rfile.read(int(self.headers["Content-Length"])),
            object_hook=lambda item: b64decode(item["b64"]) if "b64" in item else item,
        )
        try:
            status, reply = 200, self.predict(servable(name, int(version or 0)), body)
        except REFUSALS as error:
            status, reply = 400, {"error": str(error)}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply, default=bytes.decode).encode())

    def predict(self, run, body):
        rows = body.get("instances")
        columns = {key: [row[key] for row in rows] for key in rows[0]} if rows else body["inputs"]
        inputs = {key: np.array(values, object) for key, values in columns.items()}
        outputs = {key: x.tolist() for key, x in run(body.get("signature_name"), inputs).items()}
        key = "predictions" if rows else "outputs"
        if len(outputs) == 1:
            return {key: next(iter(outputs.values()))}
        by_row = [
            dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)
        ]
        return {key: by_row if rows else outputs}

    def log_message(self, *_):
        pass


class Grpc(prediction_service_pb2_grpc.PredictionServiceServicer):
    def Predict(self, request, context):
        spec = request.model_spec
        try:
            outputs = servable(spec.name, spec.version.value)(
                spec.signature_name, arrays_of(request)
            )
        except REFUSALS as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1024])
        tensors = {name: tf.make_tensor_proto(array) for name, array in outputs.items()}
        return predict_pb2.PredictResponse(outputs=tensors)


rest = ThreadingHTTPServer(("127.0.0.1", 0), Rest)
threading.Thread(target=rest.serve_forever, daemon=True).start()
rpc = grpc.server(ThreadPoolExecutor(4), options=[("grpc.max_receive_message_length", -1)])
prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Grpc(), rpc)
print(rest.server_port, rpc.add_insecure_port("127.0.0.1:0"), tf.__version__, flush=True)
rpc.start()
sys.stdin.read()
rpc.stop(0)
