"""The small LR-Capsule on easy-VQA, Victor Zhou's questions about drawn shapes.

    pip install easy-vqa
    python recipes/easy_vqa.py --out runs/easy-vqa

`KERAS_BACKEND` picks the backend.
"""

import argparse
import csv
import json
import logging
from importlib import metadata
from pathlib import Path

import keras

import relvit_keras as rk

parser = argparse.ArgumentParser(description="Train the small LR-Capsule on easy-VQA.")
parser.add_argument("--out", type=Path, default="runs/easy-vqa", help="The run folder to write.")
parser.add_argument("--resume", action="store_true", help="Continue a stopped run.")
rk.recipes.add_settings(parser, "epochs", "seed", epochs=13)
arguments = parser.parse_args()
logging.basicConfig(format="%(message)s")
logging.getLogger("relvit_keras").setLevel(logging.INFO)  # A line for each epoch.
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

with rk.training.Experiment(arguments.out, table, settings, arguments.resume) as experiment:
    if not experiment.finished:
        backbone = rk.backbones.from_preset(settings.backbone, SIZE)
        vocabulary = rk.language.build_vocabulary(table.questions("train"))
        model = rk.models.LRCapsule.from_preset(
            "small", backbone, vocabulary, table.labels, max_words=MAX_WORDS
        )
        steps = experiment.steps_per_epoch * arguments.epochs
        model.compile(
            keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(LEARNING_RATE, steps)),
            loss=rk.losses.AnswerLoss(),
            metrics=[rk.metrics.AnswerAccuracy()],
            jit_compile=keras.backend.backend() != "torch",
        )
        train, val = experiment.batches(model)
        model.fit(train, validation_data=val, **experiment.fit_arguments())

for split, scores in rk.load_run(arguments.out).record_metrics().items():
    print(
        f"{split}: accuracy {scores['accuracy']:.2f}, question only {scores['question_only']:.2f}"
    )
