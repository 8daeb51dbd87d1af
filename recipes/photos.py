"""Fine-tune a backbone on labelled photos, as `relvit train` can, in a script to copy and change.

    python recipes/photos.py photos.csv --out runs/photos --image-size 112

Add `--aux relvit` to train with RelViT. `KERAS_BACKEND` picks the backend.
"""

import argparse
import logging

import keras

import relvit_keras as rk

parser = argparse.ArgumentParser(description="Train a classifier on a table of labelled photos.")
parser.add_argument("table", help="A table of labelled images, or a folder of class folders.")
parser.add_argument("--out", required=True, help="The run folder to write.")
parser.add_argument("--resume", action="store_true", help="Continue a stopped run.")
rk.recipes.add_settings(parser, "backbone", "image_size", "trainable_blocks", "aux")
rk.recipes.add_settings(parser, "epochs", "batch_size", "exclusive", "jit", "seed")
flags = vars(parser.parse_args())
path, out, resume = (flags.pop(name) for name in ("table", "out", "resume"))
logging.basicConfig(format="%(message)s")
logging.getLogger("relvit_keras").setLevel(logging.INFO)  # A line for each epoch.

given = rk.training.Settings(**flags)
table = rk.data.require_trainable(rk.data.load_table(path, seed=given.seed))

with rk.training.Experiment(out, table, given, resume) as experiment:
    if not experiment.finished:
        settings = experiment.settings  # With the defaults filled in.
        backbone = rk.backbones.from_preset(
            settings.backbone, settings.image_size, settings.trainable_blocks
        )
        exclusive = settings.exclusive == "on"  # Every row has one label.
        classifier = rk.models.InteractionClassifier(backbone, table.labels, exclusive=exclusive)
        model = rk.models.RelViT(
            classifier,
            len(table.concepts),
            mode=settings.aux,
            projection=settings.aux_projection or "mlp",
            schedule=settings.aux_schedule or "paper",
        )
        loss: keras.Loss = rk.losses.InteractionLoss()
        activation = "softmax" if exclusive else "sigmoid"
        if exclusive:
            seen = {label for row in table.rows("train") for label in row.labels}
            loss = rk.losses.SoftmaxLoss([i for i, x in enumerate(table.labels) if x not in seen])
        steps = experiment.steps_per_epoch * settings.epochs
        model.compile(
            rk.training.fine_tuning_optimizer(
                settings.learning_rate, settings.backbone_learning_rate, steps
            ),
            loss=loss,
            metrics=[rk.metrics.MeanAveragePrecision(len(table.labels), activation=activation)],
            jit_compile={"on": True, "off": False, "auto": "auto"}[settings.jit],
        )
        # The frozen blocks run only once, where that pays. `fit` will begin with a linear probe.
        train, val = experiment.batches(model, store_views=True)
        model.fit(train, validation_data=val, **experiment.fit_arguments())

for split, scores in rk.load_run(out).record_metrics().items():
    print(f"{split}: mAP ({scores['protocol']}) {scores['map']}")
