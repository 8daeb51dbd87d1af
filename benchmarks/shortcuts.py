"""Time the recipes' step with and without each shortcut that the package takes on a CPU.

python benchmarks/shortcuts.py [SHORTCUT ...] [--rounds N] [--tiny]

The step is RelViT on an untrained PVTv2-b1 at 384 px, with a batch of 2.
"""

import argparse
from functools import partial
from typing import Any

import numpy as np
from _timing import Runner, alternate, processor, require_same_losses
from tabulate import tabulate

import relvit_keras as rk
from relvit_keras.cli.startup import keep_freed_memory

BACKEND_OF = {"arithmetic": "tensorflow", "malloc": "torch"}
BATCH_SIZE, CLASSES = 2, 60


def switch_off(shortcut: str | None) -> None:
    from keras import ops

    from relvit_keras.models import pvt

    if shortcut == "arithmetic":
        pvt._project, pvt._gelu = ops.matmul, partial(ops.gelu, approximate=False)
        del pvt.LayerNorm.call
    if shortcut != "malloc":
        keep_freed_memory()


def recipe(without: str | None, tiny: bool) -> Any:
    import keras
    from _keras_step import Fitting

    switch_off(without)
    keras.utils.set_random_seed(0)
    name, size = ("tiny", 128) if tiny else ("pvt_v2_b1", 384)
    backbone = rk.backbones.from_preset(name, size, load_weights=False)
    labels = [f"class{n}" for n in range(CLASSES)]
    model = rk.models.RelViT(rk.models.InteractionClassifier(backbone, labels), CLASSES)
    optimizer = keras.optimizers.AdamW(1.5e-4, weight_decay=0, epsilon=1e-8)
    model.compile(optimizer, loss=rk.losses.InteractionLoss())

    def rows(steps: int, done: int) -> Any:
        rng, count = np.random.default_rng(done), steps * BATCH_SIZE
        pixels = 255 * rng.random((count, 3, size, size, 3), np.float32)
        ids = rng.integers(0, CLASSES, count)
        inputs = {"image": pixels[:, 0], "views": pixels[:, 1:], "concepts": ids[:, None]}
        return inputs, np.eye(CLASSES, dtype=np.float32)[ids]

    return Fitting(model, rows, BATCH_SIZE)


def race(shortcut: str, rounds: int, tiny: bool) -> dict[str, Any]:
    backend = BACKEND_OF[shortcut]
    with (
        Runner(backend, "shortcuts.recipe", None, tiny) as on,
        Runner(backend, "shortcuts.recipe", shortcut, tiny) as off,
    ):
        require_same_losses(off, on, 1e-3)
        fast, slow = alternate([on, off], rounds, 1)
        return {
            "shortcut": shortcut,
            "backend": backend,
            "s with": fast,
            "s without": slow,
            "speed-up": slow / fast,
            "GB with": on.facts()["peak_bytes"] / 1e9,
            "GB without": off.facts()["peak_bytes"] / 1e9,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a step with and without each shortcut.")
    parser.add_argument("shortcuts", nargs="*", default=BACKEND_OF, help=", ".join(BACKEND_OF))
    parser.add_argument("--rounds", type=int, default=9, help="turns that each side takes")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try the script")
    arguments = parser.parse_args()
    results = [race(name, arguments.rounds, arguments.tiny) for name in arguments.shortcuts]
    print(processor(), tabulate(results, "keys", floatfmt=".2f"), sep="\n")


if __name__ == "__main__":
    main()
