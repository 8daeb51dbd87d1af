"""Frozen SigLIP 2 beside DINOv2, each with its own defaults, scored on set-aside training rows.

python benchmarks/default_backbone.py TABLE [--numbers] [--only siglip|dinov2]

No test row is read. If every label is a pair, a fifth of the training photos are set aside, and a
quarter of the pairs are kept out of the rest. Otherwise 30% of the photos are set aside.
"""

import argparse
from dataclasses import replace
from tempfile import TemporaryDirectory

import relvit_keras as rk
from relvit_keras.backbones.sources import DINOV2, SIGLIP
from relvit_keras.choices import is_pair
from relvit_keras.cli.text import scores
from relvit_keras.data.tables.splits import hold_out

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table")
parser.add_argument("--numbers", action="store_true", help="Replace each label by a number.")
parser.add_argument("--only", choices=("siglip", "dinov2"))
flags = parser.parse_args()

table = rk.data.load_table(flags.table, val_share=0)
rows = tuple(table.rows("train"))
if flags.numbers:
    numbers = {label: str(number) for number, label in enumerate(table.labels)}
    rows = tuple(replace(row, labels=tuple(numbers[x] for x in row.labels)) for row in rows)
by_class = not table.has_questions
if all(map(is_pair, (table := replace(table, records=rows)).labels)):
    rows = rk.data.systematic_split(table).records
else:
    rows = hold_out(rows, 0.3, 0, "test", by_class)
table = replace(table, records=hold_out(rows, 0.1, 0, "val", by_class), made_val=True)

trials = {
    "siglip": rk.training.Settings(backbone=SIGLIP, pooling=None if by_class else "class"),
    "dinov2": rk.training.Settings(backbone=DINOV2),
}
for name in [flags.only] if flags.only else trials:
    with TemporaryDirectory() as folder:
        found = rk.train(table, folder, trials[name]).evaluate()["test"]
    print(name, scores({"set aside": {key: found[key] for key in found if "per_" not in key}}))
