"""The package's side of the benchmarks: a model that trains through `fit`."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from _reference import (
    CLASSES,
    DROP_PATH,
    EPSILON,
    LEARNING_RATE,
    QUEUE_SIZE,
    RATES,
    SIZE,
    VIT_TINY,
    Job,
)

import relvit_keras as rk
from relvit_keras.backend.internals import all_layers


class _Clock(keras.callbacks.Callback):
    """From the first step's start to the last one's end: `fit` sets up only once in a real run."""

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not batch:
            self.start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.loss = float(logs["loss"])  # Waits for the device.
        self.seconds = time.perf_counter() - self.start


class Fitting:
    """`rows(steps, done)` gives the arrays for so many steps."""

    def __init__(
        self, model: keras.Model, rows: Callable[[int, int], Any], batch_size: int
    ) -> None:
        self.model, self.rows, self.batch_size, self.done = model, rows, batch_size, 0

    def train(self, steps: int) -> tuple[float, float]:
        inputs, targets = self.rows(steps, self.done)
        self.done += steps
        clock = _Clock()
        self.model.fit(
            inputs, targets, self.batch_size, callbacks=[clock], shuffle=False, verbose=0
        )
        return clock.seconds, clock.loss

    def facts(self) -> dict[str, Any]:
        found: dict[str, Any] = {"compiled": bool(self.model.jit_compile)}
        if auxiliary := getattr(self.model, "auxiliary", None):
            slots = auxiliary.dictionary.slots
            found["dictionary_bytes"] = int(np.prod(slots.shape)) * (
                2 if "16" in slots.dtype else 4
            )
        return found | _gpu_facts()


def reference(job: Job, jit: bool | str) -> Fitting:
    backbone = rk.backbones.from_preset(job.folder, SIZE, dtype=_policy(job))
    for layer in all_layers(backbone):
        if isinstance(layer, keras.layers.Dropout) and layer.rate:
            layer.rate = DROP_PATH
    classifier = rk.models.InteractionClassifier(backbone, [f"class{n}" for n in range(CLASSES)])
    model = rk.models.RelViT(
        classifier, job.concepts, mode="relvit+esvit", symmetric=True, queue_size=QUEUE_SIZE
    )
    _start_as_the_baseline(model, job)
    optimizer = keras.optimizers.Adam(LEARNING_RATE, epsilon=EPSILON)  # AdamW with no decay.
    model.compile(optimizer, loss=rk.losses.InteractionLoss(), jit_compile=jit)
    return Fitting(model, job.rows, job.batch_size)


def vit_tiny(job: Job) -> Fitting:
    """The step of `relvit train --aux relvit`, where the whole backbone trains."""
    backbone = rk.backbones.from_preset(VIT_TINY, SIZE, dtype=_policy(job))
    labels = [f"class{n}" for n in range(job.classes)]
    classifier = rk.models.InteractionClassifier(backbone, labels, exclusive=True)
    model = rk.models.RelViT(classifier, job.concepts, projection="dictionary")
    _start_as_the_baseline(model, job)
    model.compile(
        rk.training.fine_tuning_optimizer(*RATES, steps=9),  # So few that it has no warm-up.
        loss=rk.losses.SoftmaxLoss(),
        metrics=[rk.metrics.MeanAveragePrecision(job.classes, activation="softmax")],
    )
    warnings.filterwarnings("ignore", "fine_tuning_optimizer's schedule ended")
    return Fitting(model, job.rows, job.batch_size)


def _policy(job: Job) -> str:
    if keras.backend.backend() == "torch" and _gpu_facts():
        import torch

        torch.set_float32_matmul_precision("high")  # As the baseline has it.
    return "mixed_bfloat16" if job.bfloat16 else "float32"


def _start_as_the_baseline(model: Any, job: Job) -> None:
    model.build({key: array.shape for key, array in job.rows(1, 0)[0].items()})
    classifier, auxiliary = model.task_model, model.auxiliary
    heads = [classifier.scorer, *(auxiliary.heads.values() if auxiliary else ())]
    weights = [weight for head in heads for weight in head.weights]
    for weight, value in zip(weights, np.load(job.folder / "heads.npz").values(), strict=True):
        weight.assign(value)
    if auxiliary:
        student = auxiliary.student_weights(classifier.backbone)
        for weight, average in auxiliary.teacher.pairs(student):
            average.assign(weight.numpy())


def _gpu_facts() -> dict[str, Any]:
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        if not (cards := tf.config.get_visible_devices("GPU")):
            return {}
        name = tf.config.experimental.get_device_details(cards[0]).get("device_name", "GPU")
        return {"gpu": name, "peak_bytes": tf.config.experimental.get_memory_info("GPU:0")["peak"]}
    if keras.backend.backend() == "jax":
        import jax

        if (device := jax.local_devices()[0]).platform != "gpu":
            return {}
        return {"gpu": device.device_kind, "peak_bytes": device.memory_stats()["peak_bytes_in_use"]}
    import torch

    if not torch.cuda.is_available():
        return {}
    return {"gpu": torch.cuda.get_device_name(), "peak_bytes": torch.cuda.max_memory_allocated()}
