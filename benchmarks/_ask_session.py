"""The server's side of `ask.py`: JSON in and out, with TensorFlow alone."""

import json
import sys
import time
from pathlib import Path
from typing import Any

sys.modules.update(dict.fromkeys(["keras", "relvit_keras", "spacy"]))  # type: ignore[arg-type]

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

BATCH_SIZE = 32

job = json.load(sys.stdin)
session = tf.compat.v1.Session(graph=tf.Graph())
with session.graph.as_default():
    signatures = tf.compat.v1.saved_model.loader.load(session, ["serve"], sys.argv[1]).signature_def


def call(name: str, rows: list[dict[str, Any]]) -> tuple[dict[str, Any], float]:
    """The reply, and the milliseconds that the session took."""
    signature = signatures[name]
    rows = [row | {"image_bytes": Path(row["image"]).read_bytes()} for row in rows]
    feeds = {
        tensor.name: np.array([row[key] for row in rows], np.int32 if key == "layout" else object)
        for key, tensor in signature.inputs.items()
    }
    fetches = {key: tensor.name for key, tensor in signature.outputs.items()}
    start = time.perf_counter()
    reply = session.run(fetches, feeds)
    return reply, 1000 * (time.perf_counter() - start)


def answers(rows: list[dict[str, Any]]) -> list[str]:
    return [label.decode() for label in call("ask", rows)[0]["labels"][:, 0]]


def try_odd(question: str, usual: dict[str, Any]) -> str:
    before = answers([usual])
    try:
        reply = f"answered {answers([usual | {'question': question}])[0]!r}"
    except tf.errors.InvalidArgumentError as error:
        reply = f"refused: {error.message.partition('failed: [')[2].partition(']')[0]}"
    return f"{reply}; the next request {'works' if answers([usual]) == before else 'DIFFERS'}"


asked, timed = job["asked"], job["timed"]
batches = [asked[start : start + BATCH_SIZE] for start in range(0, len(asked), BATCH_SIZE)]
# In turn, so that other load weighs on both alike. The first calls optimise the graphs.
times = [[call(name, [row])[1] for name in ("serving_default", "ask")] for row in timed[:5] + timed]
result = {
    "milliseconds": np.median(times[5:], axis=0).tolist(),
    "answers": [answer for batch in batches for answer in answers(batch)],
    "layouts": [row for batch in batches for row in call("parse", batch)[0]["layout"].tolist()],
    "odd": {name: try_odd(question, timed[0]) for name, question in job["odd"].items()},
}
json.dump(result, sys.stdout)
