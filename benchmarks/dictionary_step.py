"""Time RelViT's losses with each projection, for few concepts and for HICO's and GQA's.

python benchmarks/dictionary_step.py

The backbone only cuts an image into 49 tokens of 512 channels, as PVTv2-b2 gives at 224 px, so
the time is that of the losses and the dictionary.
"""

import time

import keras
import numpy as np
from _timing import processor

import relvit_keras as rk

ROWS, QUEUE_SIZE, STEPS = 16, 10, 20


def seconds(projection: str, concepts: int) -> float:
    """The median of a step, with every queue full."""
    keras.backend.clear_session()
    backbone = keras.Sequential([keras.Input((14, 14, 3)), keras.layers.Conv2D(512, 2, 2)])
    classifier = rk.models.InteractionClassifier(backbone, ["a", "b"])
    model = rk.models.RelViT(classifier, concepts, projection=projection, queue_size=QUEUE_SIZE)
    model.compile("adam", rk.losses.InteractionLoss())
    rng, times = np.random.default_rng(0), []
    for step in range(-2, STEPS):
        views = rng.uniform(0, 255, (ROWS, 2, 14, 14, 3)).astype("float32")
        ids = rng.integers(0, concepts, (ROWS, 4), "int32")
        start = time.perf_counter()
        model.train_on_batch(
            {"image": views[:, 0], "views": views, "concepts": ids}, ids[:, :2] % 2
        )
        times.append(time.perf_counter() - start)
        if step < 0:
            model.auxiliary.dictionary.writes.assign(np.full(concepts, QUEUE_SIZE))
    return float(np.median(times[2:]))


print(processor(), keras.backend.backend())
print("concepts", "mlp, ms", "dictionary, ms", sep="\t")
for count in (40, 600, 1615):
    found = (1000 * seconds(projection, count) for projection in ("mlp", "dictionary"))
    print(count, *(f"{value:.0f}" for value in found), sep="\t", flush=True)
