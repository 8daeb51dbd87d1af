"""RelViT on GQA, under MCAN-Small: Tables 2 and 11 of Ma et al. (2022).

    python recipes/gqa.py gqa --glove glove.840B.300d.txt

The paper reports 57.87% for that command. It needs a GPU, and has not been run in full here.
`docs/reproducing.md` has the flags for each cell of the tables.
"""

from pathlib import Path

import keras

import relvit_keras as rk

PAPER = {"epochs": 12, "batch_size": 64, "learning_rate": 3e-5, "epsilon": 1e-5}
DECAY, CLIP_NORM = {0: 1, 8: 0.1, 10: 0.01}, 0.5
DESIGN = {"model": "mcan", "preset": "paper", "max_words": 29, "framing": "pad"}
# Their alpha is 1, on losses that are each halved.
AUTHORS = {
    "aux_weight": 0.5,
    "global_temperature": 0.04,
    "epsilon": 1e-8,
    "learning_rate": 1e-4,
    "symmetric": True,
}

parser = rk.recipes.Flags(
    "gqa", __doc__, **PAPER, sampling="uniform", max_concepts=1615, image_size=512, val_share=0.0
)
SPLITS = ("original", "systematic")
parser.option(
    "--split", "systematic trains on short questions, and tests on longer ones.", SPLITS, "original"
)
parser.option("--max-steps", "The most reasoning steps that systematic trains on.", int, 4)
parser.switch("--submit", "Also answer submission_all_questions.json, for the evaluation server.")
rk.recipes.add_settings(parser, "concepts", "max_concepts", "parser", "glove")
parser.add_relvit()
flags = parser.read(AUTHORS)
recipe = rk.recipes.Recipe(flags)

max_steps = flags.max_steps if flags.split == "systematic" else None
table = rk.data.load_gqa(flags.data, max_steps, val_share=flags.val_share, seed=flags.seed)
table = recipe.checked(table)
if "relvit" in flags.aux or flags.aux_projection == "dictionary":
    allowed = Path(flags.concepts).read_text("utf-8-sig").split() if flags.concepts else None
    table = rk.data.with_question_concepts(
        table, allowed, max_concepts=flags.max_concepts, parser=flags.parser
    )
    print(f"{len(table.concepts):,} concepts; the paper has 1,615.")

with recipe.experiment(table, **DESIGN) as experiment:
    if not experiment.finished:
        mcan = recipe.question_model(table, recipe.backbone())
        model = rk.models.RelViT(mcan, len(table.concepts), **recipe.relvit_arguments())
        model.compile(
            keras.optimizers.AdamW(
                weight_decay=0,
                epsilon=flags.epsilon,
                global_clipnorm=CLIP_NORM,
                **recipe.optimizer_arguments(DECAY),
            ),
            loss=rk.losses.AnswerLoss(),
            metrics=[rk.metrics.AnswerAccuracy()],
            **recipe.compile_arguments(),
        )
        train, val = experiment.batches(model)
        model.fit(train, validation_data=val, **experiment.fit_arguments())

recipe.finish(table)
