"""Short trainings that leave nothing to chance, each saved for comparison.

python -m tests.distribution.trainings FOLDER TABLE one|two NAME...
"""

import sys
from contextlib import nullcontext
from pathlib import Path

import keras
import numpy as np

import relvit_keras as rk


def photos(table, optimizer, batch_size=8, accumulate=1, method=(), **compiling):
    from tests.helpers import small_backbone

    classifier = rk.models.InteractionClassifier(small_backbone(), table.labels)
    # A queue of one leaves no draw, and a fast teacher shows any difference.
    options = {"mode": "relvit+esvit", "symmetric": True, "queue_size": 1, "momentum": 0.5}
    model = rk.models.RelViT(classifier, len(table.concepts), **options | dict(method))
    metrics = [rk.metrics.MeanAveragePrecision(len(table.labels))]
    model.compile(optimizer, rk.losses.InteractionLoss(), metrics=metrics, **compiling)
    train, val = (
        rk.data.batches(table, split, 8, batch_size, accumulate=accumulate)
        for split in ("train", "test")
    )
    return model, model.fit(train, validation_data=val, shuffle=False, verbose=0).history


def clipped(table):
    optimizer = keras.optimizers.SGD(0.5, 0.9, weight_decay=0.1, global_clipnorm=0.05)
    return photos(table, optimizer, jit_compile=keras.backend.backend() == "jax")


def accumulated(table):
    optimizer = rk.training.fine_tuning_optimizer(1e-3, 1e-3, 12, accumulate=2)
    return photos(table, keras.optimizers.LossScaleOptimizer(optimizer), 8, 2, jit_compile=True)


def adaptive(table):
    return photos(table, keras.optimizers.SGD(0.1), method={"schedule": "adaptive"})


def dictionary(table):
    method = {"projection": "dictionary", "symmetric": False, "view_loss": True}
    return photos(table, keras.optimizers.SGD(0.01), method=method, jit_compile=True)


def uneven(_):
    """The replicas get 2 and 1 rows, or on the last batch 1 and none."""
    from tests.helpers import CLASSES, functional_model, random_batch, small_backbone

    model = rk.models.RelViT(functional_model(small_backbone()), CLASSES, "backbone", queue_size=1)
    model.unused = keras.Variable(1.0, name="unused")  # It gets no gradient.
    optimizer = keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.1))
    )
    model.compile(optimizer, rk.losses.InteractionLoss(), jit_compile=True)
    model.fit(*random_batch(rows=7), batch_size=3, shuffle=False, verbose=0)
    return model, {}


def main(folder, table, devices, *names):
    if devices == "two" and keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        tf.config.set_visible_devices([], "GPU")
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
    with rk.training.distribute() if devices == "two" else nullcontext(True) as is_first:
        for name in names:
            keras.utils.set_random_seed(0)
            model, history = globals()[name](rk.data.load_table(table))
            for copy, values in enumerate(zip(*map(copies, model.weights), strict=True)):
                state = {f"{i} {w.name}": x for i, (w, x) in enumerate(zip(model.weights, values))}  # noqa: B905
                replica = copy + (not is_first)
                np.savez(Path(folder, f"{name} {devices} {replica}"), **state, **history)


def copies(variable):
    return [np.array(copy) for copy in getattr(variable.value, "values", [variable.value])]


if __name__ == "__main__":
    main(*sys.argv[1:])
