"""Does routing along a parse tree help with swapped colours, or with new structures of question?

    KERAS_BACKEND=jax python recipes/study_cogent.py

The grids, questions and trees are generated. Each run trains until it passes 99.5% on validation
questions, or to the limit, so that the variants are compared once they have learned the task.

The contrasts were fixed before seeds 3 to 18 ran. They are `parser` against `none`, `parser`
against `scrambled`, and `unary` against `none`, each on B, on `exists-2-hops`, on `and-1-hop`, and
in steps to reach 99%. A run that never reaches 99% counts as taking the limit. Each is a mean
over paired seeds. The main one is `parser` against `none` on B, with a 95% interval. The other
eleven have wider intervals, which hold together at 95%. The study holds only if `none` passes
99% on A.

`docs/results.md` has the result.
"""

from functools import cache, partial
from typing import Any

import keras
import numpy as np

import relvit_keras as rk

VARIANTS = {"none": "none", "unary": "unary", "parser": "parser", "scrambled": "parser"}
CONTRASTS = [("parser", "none"), ("parser", "scrambled"), ("unary", "none")]
MEASURES = ["B", "exists-2-hops", "and-1-hop", "steps to 99%"]
RATES = [2e-3, 4e-3]  # `--tune --seeds 1` tries each for every variant.
CHOSEN_RATES = {"none": 4e-3, "unary": 4e-3, "parser": 2e-3, "scrambled": 2e-3}
PLAN: dict[str, Any] = {
    "questions": {"train": 128_000, "val": 2400, "test": 6000},
    "batch_size": 32,
    "check_every": 500,
    "step_limit": 20_000,
    "decay_steps": 20_000,
    "target": 0.995,
}
TUNING_PLAN = PLAN | {"step_limit": 5000, "decay_steps": 32_000}  # The rate stays near its peak.
TESTS: dict[str, Any] = {
    "A": {},
    "B": {"condition": "B"},
    "exists-2-hops": {"structures": ["exists-2-hops"]},
    "and-1-hop": {"structures": ["and-1-hop"]},
}


@cache
def drawn(split: str) -> rk.data.GridQuestions:
    part = "test" if split in TESTS else split
    seed = list(PLAN["questions"]).index(part)
    return rk.data.draw_grid_questions(PLAN["questions"][part], seed=seed, **TESTS.get(split, {}))


@cache
def arrays(split: str, encoder: rk.language.QuestionEncoder, scrambled: bool) -> tuple[Any, Any]:
    grids = drawn(split).scrambled() if scrambled else drawn(split)
    # At 1, the features would drown among the model's coordinate channels.
    inputs = {"features": 4 * grids.features, **encoder.encode(grids.questions, grids.heads)}
    return inputs, grids.answers


def new_model(routing: str) -> rk.models.LRCapsule:
    grids = drawn("train")
    model = rk.models.LRCapsule.from_preset(
        "small",
        None,
        rk.language.build_vocabulary(grids.questions),
        grids.ANSWERS,
        max_words=grids.MAX_WORDS,
        num_layers=4,
        num_capsules=6,
        routing=routing,
    )
    model.build({"features": (None, *grids.features.shape[1:])})
    # A 3 x 3 window spans the grid. The first two start on their own cell, to keep things apart.
    window = np.full((3, 3, 1, 1), 0.3, "float32")
    window[1, 1] = 10
    for kernel in (model.stem.kernel, model.capsule_layers[0].kernel):
        kernel.assign(kernel.numpy() * window)
    return model


class StopAtTarget(keras.callbacks.Callback):
    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.stop_training = logs["val_accuracy"] > PLAN["target"]


def train(variant: str, seed: int, plan: dict[str, Any], tests: list[str]) -> dict[str, Any]:
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    model = new_model(VARIANTS[variant])
    data = partial(arrays, encoder=model.encoder, scrambled=variant == "scrambled")
    rates = keras.optimizers.schedules.CosineDecay(
        0.0, plan["decay_steps"], warmup_target=plan["rate"], warmup_steps=200
    )
    model.compile(
        keras.optimizers.Adam(rates),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    every = plan["check_every"]
    curve = model.fit(
        *data("train"),
        plan["batch_size"],
        epochs=plan["step_limit"] // every,
        steps_per_epoch=every,
        validation_data=data("val"),
        validation_batch_size=200,
        callbacks=[StopAtTarget()],
        verbose=0,
    ).history["val_accuracy"]

    scores = {"val": 100 * curve[-1]}
    for split in tests:
        logs = model.evaluate(*data(split), 200, verbose=0, return_dict=True)
        scores[split] = 100 * logs["accuracy"]
    reached = [every * check for check, score in enumerate(curve, 1) if score >= 0.99]
    steps = {"steps to 99%": min(reached, default=None), "steps trained": every * len(curve)}
    scores["steps to 99%"] = min(reached, default=plan["step_limit"])
    return {"scores": scores, "counts": steps, "validation": curve}


study = rk.recipes.Study("cogent", seeds=16, first_seed=3)  # Seeds 0 to 2 were a pilot.
if study.flags.tune:
    trials = {f"{name}-{rate}": (name, rate) for name in VARIANTS for rate in RATES}
    first_seed, common, tests, contrasts = 100, TUNING_PLAN, [], []
else:
    trials = {name: (name, CHOSEN_RATES[name]) for name in VARIANTS}
    first_seed, common, tests, contrasts = study.flags.first_seed, PLAN, list(TESTS), CONTRASTS

results: dict[str, list[Any]] = {name: [] for name in trials}
for seed in range(first_seed, first_seed + study.flags.seeds):
    for name, (variant, rate) in trials.items():
        plan = common | {"rate": rate}
        run = partial(train, variant, seed, plan, tests)
        results[name].append(study.once(name, seed, plan, run))
study.print_results(results, contrasts, MEASURES, costs=["steps to 99%"])
