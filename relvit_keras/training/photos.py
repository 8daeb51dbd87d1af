"""`relvit train`, for a table of labelled photos. `recipes/photos.py` spells out the same run."""

from pathlib import Path

import keras

from relvit_keras.backbones.presets import from_preset
from relvit_keras.choices import JIT
from relvit_keras.data.pipeline import batches
from relvit_keras.data.records import TRAIN, VAL, Table
from relvit_keras.losses import InteractionLoss
from relvit_keras.metrics.streaming import MeanAveragePrecision
from relvit_keras.models import InteractionClassifier, RelViT
from relvit_keras.training.optimizers import fine_tuning_optimizer
from relvit_keras.training.recorder import RunRecorder
from relvit_keras.training.settings import Settings


def train(table: Table, settings: Settings, out: Path, resume: bool = False) -> None:
    """Train what is left of the run in `out`. `settings` come from `Settings.for_table`."""
    assert settings.aux and settings.epochs and settings.backbone_learning_rate
    recorder = RunRecorder(out, table, settings, resume)
    if not recorder.epochs:
        return
    keras.utils.set_random_seed(settings.seed)

    sizes = settings.image_size, settings.batch_size
    validation = batches(table, VAL, *sizes, framing=settings.framing)
    stream = batches(
        table,
        TRAIN,
        *sizes,
        views=settings.aux != "none",
        framing=settings.framing,
        skip=settings.skip_augmentations,
        balance=settings.balance,
        seed=settings.seed,
        epochs=recorder.epochs,
    )
    steps = len(stream) // len(recorder.epochs)

    backbone = from_preset(
        settings.backbone, settings.image_size, settings.trainable_blocks, dtype=settings.dtype
    )
    model = RelViT(
        InteractionClassifier(backbone, table.labels, settings.head, settings.pooling),
        len(table.concepts),
        mode=settings.aux,
        alpha=settings.aux_weight,
    )
    model.compile(
        fine_tuning_optimizer(
            settings.learning_rate, settings.backbone_learning_rate, steps * settings.epochs
        ),
        loss=InteractionLoss(settings.pos_weight),
        metrics=[MeanAveragePrecision(len(table.labels))],
        jit_compile=JIT[settings.jit],
    )
    model.fit(
        stream,
        validation_data=validation,
        initial_epoch=recorder.epochs.start,
        epochs=settings.epochs,
        steps_per_epoch=steps,
        shuffle=False,  # The stream shuffles itself.
        callbacks=[recorder],
        verbose=0,
    )
