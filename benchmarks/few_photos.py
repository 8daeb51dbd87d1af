"""How far a run on a few photos can be trusted: its intervals, its audit and its "none of these".

KERAS_BACKEND=torch python benchmarks/few_photos.py RUN --others other_photos/

RUN is a cross-validated run with one label a photo, and with test rows. The measurements use its
stored features, so they take a few minutes. Only the photos under --others go through the backbone.
"""

import argparse
from dataclasses import replace
from typing import Any

import numpy as np
from keras import ops
from scipy.special import log_softmax

import relvit_keras as rk
from relvit_keras.data.tables.records import multi_hot
from relvit_keras.data.tables.splits import folds_of
from relvit_keras.metrics.bootstrap import Bootstrap
from relvit_keras.metrics.exact import mean_average_precision, summarize
from relvit_keras.runs.audit import judged
from relvit_keras.runs.familiar import fit_familiarity, read_familiarity
from relvit_keras.tasks.probe import held_out_outputs
from relvit_keras.tasks.regression import Regression

DRAWS, PHOTOS, SWAPPED = 20, 150, 0.05


def features_of(run: Any, rows: list[rk.data.Record]) -> Any:
    return run.own_source.inputs(run.model, [row.image for row in rows])["features"]


def cross_validated(run: Any, head: Any, rows: list[rk.data.Record]) -> Any:
    """The rows that a fold held out, and their logits. The head is left fitted to all rows."""
    features, splits = features_of(run, rows), folds_of(rows, 5, seed=0)
    regression = Regression.of(head, features, multi_hot(rows, run.labels), None)
    choice = regression.choose(splits, "")
    held, outputs = held_out_outputs(head, features, splits, choice)
    next(regression.fits(np.arange(len(rows)), [choice.penalty], "")).assign_to(head)
    return held, outputs


def coverage(run: Any, head: Any) -> str:
    train, test, found = run.rows.rows("train"), run.rows.rows("test")[:1000], []
    for seed in range(DRAWS):
        rows = [train[n] for n in np.random.default_rng(seed).permutation(len(train))[:PHOTOS]]
        held, outputs = cross_validated(run, head, rows)
        targets, ranks = multi_hot(rows, run.labels)[held], log_softmax(outputs.astype(float), 1)
        scores = summarize(targets, ranks, run.labels, Bootstrap(range(len(held))))
        logits = ops.convert_to_numpy(head(features_of(run, test))).astype(float)
        truth = mean_average_precision(multi_hot(test, run.labels), log_softmax(logits, axis=1))
        found.append([*scores["interval"], truth])
    low, high, truth = np.transpose(found)
    return (
        f"The interval from {PHOTOS} photos held the test mAP in "
        f"{np.sum((low <= truth) & (truth <= high))} of {DRAWS} draws. On average it was "
        f"{low.mean():.1f} to {high.mean():.1f}, and the test mAP {truth.mean():.1f}."
    )


def audited(run: Any, head: Any) -> str:
    rows, rng = list(run.rows.records), np.random.default_rng(0)
    swapped = rng.permutation(len(rows))[: round(SWAPPED * len(rows))]
    for n in swapped:
        other = rng.choice([label for label in run.labels if label not in rows[n].labels])
        rows[n] = replace(rows[n], labels=(str(other),))
    held, outputs = cross_validated(run, head, rows)
    pairs = zip(multi_hot(rows, run.labels)[held], outputs, strict=True)
    first = held[
        np.argsort([judged(own, logits, True)[0] for own, logits in pairs])[: len(swapped)]
    ]
    share = np.isin(first, swapped).mean()
    return f"With {len(swapped)} labels swapped, {share:.0%} of audit's first that many are those."


def unfamiliar(run: Any, others: str) -> str:
    train, test = run.rows.rows("train"), run.rows.rows("test")
    known, features = read_familiarity(run), features_of(run, test)
    assert known
    own = ops.convert_to_numpy(known.is_unfamiliar(features))
    foreign = [result["unfamiliar"] for result in run.predict(others)]

    labels = run.labels[::2]
    rows = [row for row in train if row.labels[0] in labels]
    words = run.model.scorer.text.numpy()[::2] if run.settings.head == "text" else None
    half, _ = fit_familiarity(features_of(run, rows), rows, labels, words)
    is_new = [row.labels[0] not in labels for row in test]
    new = ops.convert_to_numpy(half.is_unfamiliar(features[is_new]))
    return (
        f"Unfamiliar: {own.mean():.1%} of {len(own):,} test photos, and {np.mean(foreign):.1%} of "
        f"{len(foreign):,} others. Given every second label, {new.mean():.1%} of the rest's photos."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--others", help="A folder of photos of other things.")
    flags = parser.parse_args()
    run = rk.load_run(flags.run)
    head = run.load_model().scorer
    print(coverage(run, head), audited(run, head), sep="\n")
    if flags.others:
        print(unfamiliar(run, flags.others))


if __name__ == "__main__":
    main()
