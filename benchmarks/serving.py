"""Time a served model through the client: latency at batch 1, and throughput at batch 32.

python benchmarks/serving.py URL NAME TABLE
"""

import argparse
import time
from collections.abc import Sequence

import numpy as np

import relvit_keras as rk
from relvit_keras.data.tables.records import Record

parser = argparse.ArgumentParser(description="Time a served model through the client.")
parser.add_argument("url", help="http://HOST:8501 or grpc://HOST:8500")
parser.add_argument("name", help="the model's name on the server")
parser.add_argument("table", help="its first 320 test rows are sent")
arguments = parser.parse_args()

rows = rk.data.load_table(arguments.table).rows("test")[:320]
client = rk.serving.Client(arguments.url, arguments.name, batch_size=32)


def seconds(batch: Sequence[Record]) -> float:
    questions = [row.question for row in batch if row.question is not None] or None
    start = time.perf_counter()
    client.predict([row.image for row in batch], questions)
    return time.perf_counter() - start


seconds(rows[:1]), seconds(rows[:32])  # The first request of each shape is slower.
median, slow = np.percentile([1000 * seconds([row]) for row in rows[:100]], [50, 95])
print(f"batch 1: median {median:.0f} ms, 95th percentile {slow:.0f} ms")
print(f"batch 32: {len(rows) / seconds(rows):.0f} rows a second")
