"""LR-Capsule on CLEVR-CoGenT: Tables 1, 4 and 5 of Cao et al. (2021).

    python recipes/clevr_cogent.py CLEVR_CoGenT_v1.0

The paper reports 98.1% on valA and 85.6% on valB for that command. It needs a GPU and 56 GB in the
cache, and has not been run in full here. `docs/reproducing.md` has the flags for each row.
"""

import keras

import relvit_keras as rk

PAPER = {"batch_size": 64, "learning_rate": 3e-4, "image_size": 224}
BACKBONE = "hf://timm/resnet101.tv_in1k"
DESIGN = {"model": "lr-capsule", "preset": "paper", "max_words": 46, "prune": True}
WEIGHT_DECAY = 1e-5

# The paper gives no count of epochs, so held-out images of condition A choose one.
parser = rk.recipes.Flags(
    "clevr_cogent", __doc__, **PAPER, backbone=BACKBONE, epochs=80, val_share=0.02
)
parser.switch("--submit", "Also answer testA and testB, whose answers are not public.")
rk.recipes.add_settings(parser, "patience", "backbone", "image_size")
parser.add_routing()
flags = parser.read()
recipe = rk.recipes.Recipe(flags)

table = rk.data.load_cogent(flags.data, val_share=flags.val_share, seed=flags.seed)
table = recipe.checked(table)

with recipe.experiment(table, **DESIGN, trainable_blocks=0) as experiment:
    if not experiment.finished:
        stages = 3 if "resnet" in flags.backbone.lower() else None  # A ResNet ends at conv4.
        model = recipe.question_model(table, recipe.backbone(trainable_blocks=0, stages=stages))
        for weight in model.trainable_weights:  # As PyTorch's Adam decays: through the gradient.
            weight.regularizer = keras.regularizers.L2(WEIGHT_DECAY / 2)
        model.compile(
            keras.optimizers.Adam(epsilon=1e-8, **recipe.optimizer_arguments()),
            loss=rk.losses.AnswerLoss(),
            metrics=[rk.metrics.AnswerAccuracy()],
            **recipe.compile_arguments(),
        )
        train, val = experiment.batches(model)
        model.fit(train, validation_data=val, **experiment.fit_arguments())

recipe.finish(table)
