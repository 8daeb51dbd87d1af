"""What does RelViT do to unseen pairs, when the backbone starts from random weights?

    python recipes/study_relations.py

The scenes are generated. `docs/results.md` has the result.
"""

from dataclasses import replace

import relvit_keras as rk

study = rk.recipes.Study("relations", seeds=20)
flags = study.flags

# Tuning has scenes of its own, and holds out other pairs, so it learns nothing of the test.
if flags.tune:
    seed, unseen = 1, ["above:box", "below:cone", "beside:ball", "on:box"]
else:
    seed, unseen = 0, ["above:cone", "below:ball", "beside:box", "on:ball"]
counts = {"train": 960, "val": 240, "test": 960}
scenes = study.drawn(lambda folder: rk.data.draw_scenes(folder, counts, seed=seed))
table = rk.data.systematic_split(scenes, pairs=unseen)

common = rk.training.Settings(
    backbone="tiny_cnn",
    image_size=32,
    exclusive="off",  # The paper's sigmoids.
    epochs=8,
    framing="crop",
    mirror=True,
    skip_augmentations=("hue", "grey", "crop"),  # Each could change the label.
    learning_rate=1e-2,  # The best for each variant, under --tune.
)
variants = {aux: replace(common, aux=aux) for aux in ("none", "relvit")}

if flags.tune:
    study.tune(table, variants, [3e-3, 1e-2, 3e-2])
else:
    study.compare(table, variants)
