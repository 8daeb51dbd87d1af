"""The small LR-Capsule on easy-VQA, Victor Zhou's questions about drawn shapes.

    pip install easy-vqa
    python recipes/easy_vqa.py --out runs/easy-vqa

`docs/results.md` has that run's score and time. `KERAS_BACKEND` picks the backend.
"""

import argparse
import csv
import json
from importlib import metadata
from pathlib import Path

import keras

import relvit_keras as rk

parser = argparse.ArgumentParser(description="Train the small LR-Capsule on easy-VQA.")
parser.add_argument("--out", type=Path, default="runs/easy-vqa", help="the run folder")
parser.add_argument("--resume", action="store_true")
parser.add_argument("--epochs", type=int, default=13)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
SIZE, BATCH_SIZE, LEARNING_RATE, MAX_WORDS = 64, 64, 2e-3, 10

# `import easy_vqa` would find this script, so its files are read directly.
data = Path(str(metadata.distribution("easy-vqa").locate_file("easy_vqa/data")))
path = arguments.out / "data" / "easy_vqa.csv"
path.parent.mkdir(parents=True, exist_ok=True)
with path.open("w", newline="", encoding="utf-8") as file:
    rows = csv.writer(file)
    rows.writerow(["image", "question", "answer", "split"])
    for split in ("train", "test"):
        for question, answer, image in json.loads((data / split / "questions.json").read_bytes()):
            rows.writerow([data / split / "images" / f"{image}.png", question, answer, split])

table = rk.data.load_table(path, seed=arguments.seed)
settings = rk.training.Settings(
    model="lr-capsule",
    backbone="tiny_cnn",
    image_size=SIZE,
    max_words=MAX_WORDS,
    aux="none",
    epochs=arguments.epochs,
    batch_size=BATCH_SIZE,
    learning_rate=LEARNING_RATE,
    jit="on",
    seed=arguments.seed,
)
recorder = rk.training.RunRecorder(arguments.out, table, settings, arguments.resume)
keras.utils.set_random_seed(arguments.seed)

if recorder.epochs:  # None are left of a finished run.
    backbone = rk.backbones.from_preset(settings.backbone, SIZE)
    vocabulary = rk.language.build_vocabulary(table.questions("train"))
    model = rk.models.LRCapsule.from_preset(
        "small", backbone, vocabulary, table.labels, max_words=MAX_WORDS
    )
    val = rk.data.batches(table, "val", SIZE, BATCH_SIZE, encoder=model.encoder)
    train = rk.data.batches(
        table,
        "train",
        SIZE,
        BATCH_SIZE,
        encoder=model.encoder,
        views=False,
        seed=arguments.seed,
        epochs=recorder.epochs,
    )
    steps = len(train) // len(recorder.epochs)
    schedule = keras.optimizers.schedules.CosineDecay(LEARNING_RATE, steps * arguments.epochs)
    model.compile(
        keras.optimizers.Adam(schedule),
        loss=rk.losses.AnswerLoss(),
        metrics=[rk.metrics.AnswerAccuracy()],
        jit_compile=keras.backend.backend() != "torch",
    )
    model.fit(
        train,
        validation_data=val,
        initial_epoch=recorder.epochs.start,
        epochs=arguments.epochs,
        steps_per_epoch=steps,
        shuffle=False,
        callbacks=[recorder],
        verbose=0,
    )

for split, scores in rk.load_run(arguments.out).record_metrics().items():
    print(
        f"{split}: accuracy {scores['accuracy']:.2f}, question only {scores['question_only']:.2f}"
    )
