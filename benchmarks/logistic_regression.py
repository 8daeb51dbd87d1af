"""Set a run's test score beside scikit-learn's logistic regression on each frozen backbone.

python benchmarks/logistic_regression.py RUN

The regression has a softmax or a sigmoid for each label, or for pairs the product of a verb's and
an object's, which alone can score unseen ones. A fifth of the training rows choose its form and
penalty, and it is then fitted to them all.
"""

import argparse
from itertools import product
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import relvit_keras as rk
from relvit_keras.backbones.sources import DINOV2, SIGLIP
from relvit_keras.choices import is_pair, parts_of
from relvit_keras.data.tables.records import multi_hot
from relvit_keras.data.tables.splits import folds_of
from relvit_keras.models.pooling import Embedder

STRENGTHS = (0.001, 0.01, 0.1, 1.0)

parser = argparse.ArgumentParser(description="Compare a run with a logistic regression.")
parser.add_argument("run", help="a finished run of the classifier, with test rows")
run = rk.load_run(parser.parse_args().run)
train = [row for row in run.rows.records if row.split in ("train", run.rows.val_split)]
test, labels = run.rows.rows("test"), run.labels
seen = multi_hot(train, labels).any(axis=0)
is_exclusive = all(len(row.labels) == 1 for row in train)
has_pairs = all(map(is_pair, labels))


def frozen_features(name: str, pooling: str, policy: str | None) -> Any:
    backbone = rk.backbones.from_preset(name, run.settings.image_size, trainable_blocks=0)
    embedder = Embedder(
        rk.models.InteractionClassifier(backbone, labels, None, pooling), (), policy
    )
    size, framing = run.settings.image_side, str(run.settings.framing)
    return rk.data.store_features(embedder, run.rows, size, run.rows.splits, framing=framing)


def scores(trial: Any, store: Any, fitted: Any, scored: Any) -> Any:
    """(scored rows, labels). A label that the form can't score gets 0."""
    by_parts, softmax, strength = trial
    x, new = (np.stack([store[row.image] for row in rows]) for rows in (fitted, scored))
    found = np.ones((len(scored), len(labels)))
    for side in (0, 1) if by_parts else (None,):
        name = {label: label if side is None else parts_of(label)[side] for label in labels}
        units = sorted({name[label] for row in fitted for label in row.labels})
        y = np.array([[unit in map(name.get, row.labels) for unit in units] for row in fitted])
        linear = LogisticRegression(C=strength, max_iter=300)
        model = make_pipeline(StandardScaler(), linear if softmax else OneVsRestClassifier(linear))
        chances = model.fit(x, y.argmax(axis=1) if softmax else y).predict_proba(new)
        found *= chances @ np.equal.outer(units, [name[label] for label in labels])
    return found


def mean_ap(rows: Any, found: Any, columns: Any) -> float:
    truth = multi_hot(rows, labels)
    columns = columns & truth.any(axis=0)
    return 100 * average_precision_score(truth[:, columns], found[:, columns])


fitted, held = ([train[n] for n in part] for part in folds_of(train, 5, seed=0)[0])
trials = list(product({False, has_pairs}, {False, is_exclusive}, STRENGTHS))
for name, pooling in {SIGLIP: "class", DINOV2: "class+mean"}.items():
    policy = run.settings.features_dtype if name == run.settings.backbone else None
    store = frozen_features(name, pooling, policy)
    tried = {trial: mean_ap(held, scores(trial, store, fitted, held), seen) for trial in trials}
    for title, columns in {"seen": seen, "unseen": ~seen}.items():
        able = [trial for trial in trials if trial[0] or title == "seen"]
        if able and columns.any():
            best = max(able, key=tried.__getitem__)
            score = mean_ap(test, scores(best, store, train, test), columns)
            print(f"{name}, {title}: {score:.1f} (by parts, softmax, C: {best})")
found = run.evaluate()["test"]
print(f"the run, seen: {found.get('seen', found)['map']:.1f}")
if "unseen" in found:
    print(f"the run, unseen: {found['unseen']['map']:.1f}")
