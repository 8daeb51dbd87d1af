"""Does RelViT help when a whole ImageNet-trained ViT is fine-tuned, as in the paper?

    KERAS_BACKEND=torch python recipes/study_relvit.py stanford40.csv

The parts `actions`, `long` and `dinov2` take Stanford 40 Actions. `pairs` takes a table with
`verb:object` labels, some of which only its test rows have. With `--tune`, training rows stand in
for the test rows. `docs/results.md` describes the tables, and has the results.
"""

from dataclasses import replace
from typing import Any

import relvit_keras as rk

VARIANTS: dict[str, dict[str, Any]] = {
    "none": {"aux": "none"},
    "control": {"aux": "none", "view_loss": True},
    "dictionary": {"aux": "relvit", "aux_projection": "dictionary"},
    "no-concepts": {"aux": "esvit", "aux_projection": "dictionary"},
    "adaptive": {"aux": "relvit", "aux_projection": "mlp", "aux_schedule": "adaptive"},
    "paper": {"aux": "relvit", "aux_projection": "mlp", "aux_schedule": "paper"},
}
PARTS = {
    "actions": ["none", "control", "dictionary", "no-concepts", "adaptive"],
    "pairs": ["none", "control", "dictionary"],
    "long": ["none", "paper"],
    "dinov2": ["none", "dictionary"],
}
RATES = [5e-5, 1.5e-4]  # The backbone's. `--tune --seeds 1` tries each for every variant.
VIT = rk.training.Settings(
    backbone="hf://timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    image_size=96,
    trainable_blocks=13,  # One more than it has, so that the embeddings train too.
    epochs=6,
    backbone_learning_rate=5e-5,  # The better one for each variant, under --tune.
    framing="crop",
    mirror=True,
    view_loss=False,
    skip_augmentations=("hue", "grey"),  # As the view loss does, so that all see the same views.
)
COMMON = {
    "actions": VIT,
    "pairs": replace(VIT, epochs=4),
    "long": replace(VIT, epochs=11, batch_size=8),
    "dinov2": replace(
        VIT,
        backbone="hf://facebook/dinov2-small",
        image_size=84,
        trainable_blocks=2,
        epochs=8,
        backbone_learning_rate=None,
    ),
}
TRAINING_PHOTOS = {"actions": 25, "long": 95, "dinov2": 10}


def actions(whole: rk.data.Table, count: int, tune: bool) -> rk.data.Table:
    """Of each class, by file name: `count` photos to train on, 5 for validation and 25 to test."""
    if any(len(row.labels) != 1 or row.group for row in whole.records):
        raise rk.InputError(f"{whole.source}: this part takes one label a photo, and no groups")
    rows, needed = [], count + 5 + 25 * tune
    for label in whole.labels:
        own = sorted((row for row in whole.records if label in row.labels), key=lambda x: x.image)
        train, test = ([row for row in own if row.split == split] for split in ("train", "test"))
        if len(train) < needed:
            raise rk.InputError(
                f"{whole.source}: {label!r} has {len(train)} train rows, and needs {needed}"
            )
        rows += train[:count] + [replace(row, split="val") for row in train[count : count + 5]]
        rows += [replace(row, split="test") for row in (train[count + 5 :] if tune else test)[:25]]
    return replace(whole, records=tuple(rows))


def pairs(table: rk.data.Table, tune: bool) -> rk.data.Table:
    kept = tuple(row for row in table.records if row.split in ("train", "val"))
    return rk.data.systematic_split(replace(table, records=kept)) if tune else table


study = rk.recipes.Study("relvit", 5, "the part's table", first_seed=0, parts=list(PARTS))
flags = study.flags
if flags.part == "pairs":
    table = pairs(rk.data.load_table(flags.table), flags.tune)
else:
    whole = rk.data.load_table(flags.table, val_share=0)
    table = actions(whole, TRAINING_PHOTOS[flags.part], flags.tune)

names = PARTS[flags.part]
trials = {name: replace(COMMON[flags.part], **VARIANTS[name]) for name in names}
contrasts = [(name, "none") for name in names[1:]]
contrasts += [("dictionary", name) for name in ("control", "no-concepts") if name in names]
if flags.tune:
    flags.first_seed, contrasts = 100, []
    trials = {
        f"{name}-{rate}": replace(settings, backbone_learning_rate=rate)
        for name, settings in trials.items()
        for rate in RATES
    }

results: dict[str, list[Any]] = {name: [] for name in trials}
for seed in range(flags.first_seed, flags.first_seed + flags.seeds):
    for name, settings in trials.items():
        results[name].append(study.scored(name, seed, table, settings))
study.print_results(results, contrasts)
