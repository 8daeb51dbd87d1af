"""Does routing help with pairs of a colour and a shape that training never shows?

    python recipes/study_cogent.py

The scenes and questions are generated. `docs/results.md` has the result and its time.
"""

from dataclasses import replace

import relvit_keras as rk

study = rk.recipes.Study("cogent", seeds=5)
flags = study.flags

counts = {"train": 5000, "val": 400} | ({} if flags.tune else {"test": 600, "test_b": 600})
# Questions about attributes only: counts and relations take several times as long to learn.
table = study.drawn(
    lambda folder: rk.data.draw_question_scenes(folder, counts, 32, question_types=["attribute"]),
)

common = rk.training.Settings(
    model="lr-capsule",
    backbone="tiny_cnn",
    image_size=32,
    max_words=7,
    aux="none",
    epochs=7,
    learning_rate=4e-3,  # It gave each routing its best validation accuracy: --tune --seeds 1.
)
routings = {name: replace(common, routing=name) for name in ("none", "unary", "parser")}
guided = replace(
    routings["parser"],
    aux="relvit",
    aux_schedule="paper",
    skip_augmentations=("hue", "grey", "crop"),  # Each could change a view's concepts.
    # Two scenes that share a concept have little else in common. At 0.02 the targets turn uniform.
    teacher_momentum=0.99,
    teacher_temperature=0.005,
)

if flags.tune:
    study.tune(table, routings, [4e-3, 7e-3])
else:
    study.compare(table, routings | {"parser+relvit": guided})
