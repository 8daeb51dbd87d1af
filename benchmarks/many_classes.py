"""Time an epoch of `tiny_cnn` on 5,000 classes, with the mAP metric and without.

python benchmarks/many_classes.py

An epoch has 18,000 training rows and 2,000 validation rows of 32 px, which are already in memory.
"""

import statistics
import time

import numpy as np
from _timing import processor

import relvit_keras as rk

CLASSES, TRAINING_ROWS, VALIDATION_ROWS, SIZE, ROUNDS = 5000, 18_000, 2000, 32, 3


def main() -> None:
    rng, rows = np.random.default_rng(0), TRAINING_ROWS + VALIDATION_ROWS
    images = rng.uniform(0, 255, (rows, SIZE, SIZE, 3)).astype(np.float32)
    targets = np.eye(CLASSES, dtype=np.float32)[rng.permutation(rows) % CLASSES]
    train, val = (
        (images[part], targets[part]) for part in (np.s_[:TRAINING_ROWS], np.s_[TRAINING_ROWS:])
    )

    models = []
    for metrics in ([], [rk.metrics.MeanAveragePrecision(CLASSES, activation="softmax")]):
        backbone = rk.backbones.from_preset("tiny_cnn", SIZE)
        model = rk.models.InteractionClassifier(backbone, [f"class{n}" for n in range(CLASSES)])
        model.compile("adam", loss=rk.losses.SoftmaxLoss(), metrics=metrics)
        models.append(model)

    def seconds(model: rk.models.InteractionClassifier) -> float:
        start = time.perf_counter()
        model.fit(*train, batch_size=16, validation_data=val, verbose=0)
        return time.perf_counter() - start

    turns = [list(map(seconds, models)) for _ in range(1 + ROUNDS)][1:]  # The first compiles.
    plain, scored = map(statistics.median, zip(*turns, strict=True))
    print(processor())
    print(
        f"{plain:.2f} s without the metric, and {scored:.2f} s with it: {scored / plain - 1:+.1%}"
    )


if __name__ == "__main__":
    main()
