"""LR-Capsule on VQA v2, with bottom-up features: Table 3 of Cao et al. (2021).

    python recipes/vqa.py vqa --glove glove.840B.300d.txt

The paper reports 67.04% for that command. It needs a GPU and 36 GB in the cache, and has not been
run in full here. `docs/reproducing.md` has the flags for each cell of the table.
"""

import keras

import relvit_keras as rk

PAPER = {"batch_size": 256, "learning_rate": 1e-4}
WEIGHT_DECAY = 1e-5
DESIGN = {"backbone": "none", "preset": "paper", "max_words": 14}
# MCAN's: three epochs of warm-up, and a fifth of the rate after epochs 10 and 12.
SCHEDULE = {0: 0.25, 1: 0.5, 2: 0.75, 3: 1, 10: 0.2, 12: 0.04}

parser = rk.recipes.Flags("vqa", __doc__, **PAPER, epochs=13, val_share=0.0)
parser.switch("--submit", "Also answer test2015, for the evaluation server.")
parser.add_regions()
parser.add_routing()
flags = parser.read()
recipe = rk.recipes.Recipe(flags)

regions = rk.data.store_regions(flags.features or flags.data)
table = rk.data.load_vqa(flags.data, val_share=flags.val_share, seed=flags.seed)
table = recipe.checked(table, regions)

with recipe.experiment(table, **DESIGN, regions=str(regions.source)) as experiment:
    if not experiment.finished:
        model = recipe.question_model(table, regions)
        for weight in model.trainable_weights:  # As PyTorch's Adam decays: through the gradient.
            weight.regularizer = keras.regularizers.L2(WEIGHT_DECAY / 2)
        model.compile(
            keras.optimizers.Adam(epsilon=1e-8, **recipe.optimizer_arguments(SCHEDULE)),
            loss=rk.losses.AnswerLoss(binary=True),
            metrics=[rk.metrics.AnswerAccuracy()],
            **recipe.compile_arguments(),
        )
        train, val = experiment.batches(model)
        model.fit(train, validation_data=val, **experiment.fit_arguments())

recipe.finish(table)
