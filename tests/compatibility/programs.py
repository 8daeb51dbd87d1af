"""Programs written against release 0.1.0. Each trains or resumes the run of its name.

They run in a folder of `stored/`, or a copy of it. Never adapt one to a later release.
"""

from pathlib import Path
from unittest.mock import patch

import keras

import relvit_keras as rk
from relvit_keras.cli.main import main
from tests.standins import write_regions

BLOCKS = {"width": 4, "num_blocks": 1, "heads": 2, "feed_forward_units": 4}
MCAN = BLOCKS | {"embedding_dim": 3, "pooled_units": 4, "dropout": 0.1}
CAPSULES = {"gru_units": 3, "fusion_units": 4, "capsule_dim": 2, "hidden_units": 4}
CAPSULES |= {"embedding_dim": 3, "num_layers": 2, "pooled_units": 4}
CAPSULES |= {"num_capsules": 2, "unary_units": 3}


def prepare():
    """Each run's data, inside it, so that the two move together."""
    for name in ("question", "routed"):
        counts = {"train": 5, "val": 2}
        rk.data.draw_question_scenes(f"{name}/data", counts, 16, question_types=["attribute"])
    rk.data.draw_scenes("own/data", {"train": 12, "val": 4}, size=8)
    write_regions(Path("regions/data/regions.tsv"), range(1, 17))
    rows = [
        f"{image},{'is it red' if image % 2 else 'what is it'},{image % 3},"
        + ("train" if image <= 12 else "val")
        for image in range(1, 17)
    ]
    Path("regions/data/table.csv").write_text("\n".join(["image,question,answer,split", *rows]))


def _command(name, kind, sizes, *flags):
    arguments = ["train", f"{name}/data/table.csv", "--out", name, "--resume", *flags]
    arguments += ["--backbone", "small.keras", "--image-size", "32"]
    with patch.object(kind, "SMALL", sizes):  # The small preset would take megabytes.
        if status := main([*arguments, "--epochs", "2", "--batch-size", "4"]):
            raise KeyboardInterrupt if status == 130 else AssertionError(status)


def question():
    _command("question", rk.models.MCAN, MCAN, "--rubi", "--aux", "relvit")


def routed():
    flags = "--model", "lr-capsule", "--strength", "2", "--trainable-blocks", "0"
    _command("routed", rk.models.LRCapsule, CAPSULES, *flags)


def _fit(model, table, recorder, **options):
    train = rk.data.batches(table, "train", batch_size=4, epochs=recorder.epochs, **options)
    model.fit(
        train,
        validation_data=rk.data.batches(table, "val", batch_size=4, **options),
        initial_epoch=recorder.epochs.start,
        epochs=2,
        steps_per_epoch=len(train) // len(recorder.epochs),
        shuffle=False,
        callbacks=[recorder],
        verbose=0,
    )


def regions():
    table, source = rk.data.load_table("regions/data/table.csv"), "regions/data/regions.tsv"
    settings = rk.training.Settings(
        backbone="none",
        regions=source,
        epochs=2,
        batch_size=4,
        recipe={"recipe": "mine", "queue_size": 3, "sampling": "uniform"},
    )
    recorder = rk.training.RunRecorder("regions", table, settings, resume=True)
    store = rk.data.store_regions(source)
    vocabulary = rk.language.build_vocabulary(table.questions("train"))
    model = rk.models.MCAN(None, vocabulary, table.labels, **MCAN)
    model.build({"features": (None, *store.shape), "question": (None, 14)})
    loss = rk.losses.AnswerLoss(binary=True)
    model.compile(keras.optimizers.Adam(0.01), loss, metrics=[rk.metrics.AnswerAccuracy()])
    _fit(model, table, recorder, encoder=model.encoder, features=store)


def own():
    """A model of Keras's layers, under settings that say nothing of it."""
    table = rk.data.load_table("own/data/table.csv")
    settings = rk.training.Settings(epochs=2, batch_size=4)
    recorder = rk.training.RunRecorder("own", table, settings, resume=True)
    eyes = keras.Sequential([keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(4, 4, 4)])
    images = keras.Input((8, 8, 3))
    logits = keras.layers.Dense(12)(keras.layers.GlobalAveragePooling2D()(eyes(images)))
    model = rk.models.RelViT(keras.Model(images, logits), 12, eyes, queue_size=2, alpha=0.3)
    model.compile(
        rk.training.fine_tuning_optimizer(0.5, 0.05, steps=6),
        rk.losses.InteractionLoss(pos_weight=3),
        metrics=[rk.metrics.MeanAveragePrecision(12)],
    )
    _fit(model, table, recorder, image_size=8)


def tuned():
    """A compiled classifier with its optimizer built, as for `load_weights` to go on training."""
    model = rk.models.InteractionClassifier(rk.load_model("small.keras"), ["cat", "dog"])
    model.compile(rk.training.fine_tuning_optimizer(0.1, 0.01, 9), rk.losses.InteractionLoss())
    model.optimizer.build(model.trainable_variables)
    return model


PROGRAMS = {program.__name__: program for program in (question, routed, regions, own)}


def predictions(name):
    """The scores of the first validation row."""
    row = rk.data.load_table(f"{name}/data/table.csv").rows("val")[0]
    if name == "own":  # Release 0.1.0 could not predict with such a run, only with its model.
        model = rk.load_model("own/model.keras")
        logits = model(rk.data.prepare_image(row.image, 8)[None])
        return {str(i): float(x) for i, x in enumerate(keras.ops.convert_to_numpy(logits)[0])}
    (result,) = rk.load_run(name).predict(row.image, row.question, top=99)
    return {guess["label"]: guess["score"] for guess in result["predictions"]}
