"""The macro F1 of `present` on test rows after training on few photos, beside two simple rules.

python benchmarks/present.py photos.csv [--image-size 112]

Each seed draws its own training photos, and scores the test photos that its run finds familiar.
"Calibrated" is the better, on the test rows, of two ways to get a probability: undoing the loss's
positive weight, and Platt scaling on the validation rows, which may be scored out of fold.
"""

import argparse
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

import relvit_keras as rk
from relvit_keras.data.tables.records import multi_hot
from relvit_keras.data.tables.splits import hold_out


def draw(whole: rk.data.Table, photos: int, tests: int, seed: int) -> rk.data.Table:
    def some(split: str, count: int, seed: int) -> list[rk.data.Record]:
        rows = whole.rows(split)
        return [rows[n] for n in np.random.default_rng(seed).permutation(len(rows))[:count]]

    own = hold_out(some("train", photos, seed), 0.1, seed)
    known = {label for row in own for label in row.labels}
    tested = [row for row in some("test", tests, 0) if known.issuperset(row.labels)]
    return replace(whole, records=(*own, *tested), made_val=True)


def predicted(run: Any, rows: list[rk.data.Record]) -> tuple[Any, Any, Any]:
    """Of the rows that are familiar: the truth, the scores, and what is present."""
    results = run.predict([row.image for row in rows], top=len(run.labels))
    found = [{guess["label"]: guess["score"] for guess in x["predictions"]} for x in results]
    scores = [[row[label] for label in run.labels] for row in found]
    present = [np.isin(run.labels, x["present"]) for x in results]
    kept = [not x["unfamiliar"] for x in results]
    return multi_hot(rows, run.labels)[kept], np.array(scores)[kept], np.array(present)[kept]


def measure(run: Any, rows: list[rk.data.Record]) -> list[float]:
    truth, scores, present = predicted(run, rows)

    def f1(present: Any) -> float:
        scored = np.flatnonzero(truth.any(axis=0))
        return float(100 * f1_score(truth, present, labels=scored, average="macro"))

    def as_column(scores: Any) -> Any:
        return logit(scores.clip(1e-12, 1 - 1e-7)).reshape(-1, 1)

    val = run.scored_rows.rows("val")
    ranks = run.ranks(run.task.all_outputs(run, val, run.own_source, "Scoring"))
    val_scores = np.exp(ranks) if run.activation == "softmax" else expit(ranks)
    weight = 1 if run.settings.exclusive == "on" else run.settings.pos_weight
    platt = LogisticRegression(C=1e4).fit(as_column(val_scores), multi_hot(val, run.labels).ravel())
    calibrated = (
        scores > weight / (1 + weight),
        platt.predict(as_column(scores)).reshape(truth.shape),
    )
    before = run.thresholds()
    run.calibrate()
    again = present if run.thresholds() == before else predicted(run, rows)[2]
    top = scores == scores.max(axis=1, keepdims=True)
    return [f1(present), f1(again), f1(top), max(map(f1, calibrated))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="A table with train and test rows.")
    parser.add_argument("--photos", type=int, default=150, help="To train and validate on.")
    parser.add_argument("--tests", type=int, default=400, help="The most test rows.")
    parser.add_argument("--image-size", type=int, help="Fine-tune DINOv2-small at this size.")
    flags = vars(parser.parse_args())
    whole = rk.data.load_table(flags.pop("table"), val_share=0)
    photos, tests, found = flags.pop("photos"), flags.pop("tests"), []
    for seed in range(3):
        table = draw(whole, photos, tests, seed)
        with TemporaryDirectory() as folder:
            run = rk.train(table, folder, rk.training.Settings(**flags, seed=seed))
            found.append(measure(run, table.rows("test")))
    names = "present", "after calibrate", "top label", "calibrated over 0.5"
    for name, values in zip(names, np.transpose(found), strict=True):
        print(f"{name:20} {values.mean():5.1f}   by seed: {values.round(1)}")


if __name__ == "__main__":
    main()
