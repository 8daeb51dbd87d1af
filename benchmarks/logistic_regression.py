"""Set a run's test score beside scikit-learn's logistic regression on its frozen backbone.

python benchmarks/logistic_regression.py RUN

Both are scored on the labels that training has. The regression's form and penalty are those that do
best on the run's validation rows.
"""

import argparse
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from keras import ops
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import relvit_keras as rk

parser = argparse.ArgumentParser(description="Compare a run with a logistic regression.")
parser.add_argument(
    "run", type=Path, help="a finished run of the classifier, with val and test rows"
)
folder = parser.parse_args().run
run, table = rk.load_run(folder), rk.data.load_table(folder / "rows.jsonl")
settings: Any = run.settings
backbone = rk.backbones.from_preset(settings.backbone, settings.image_size, trainable_blocks=0)
frozen = rk.models.InteractionClassifier(backbone, table.labels, pooling=run.model.pooling)


def features_and_labels(split: str) -> tuple[np.ndarray, np.ndarray]:
    dataset = rk.data.batches(
        table, split, settings.image_size, 50, training=False, framing=settings.framing
    )
    parts = [
        (ops.convert_to_numpy(frozen.embed(inputs["image"])), labels)
        for inputs, labels in dataset.as_numpy_iterator()
    ]
    features, labels = map(np.concatenate, zip(*parts, strict=True))
    return features, labels


train, val, test = map(features_and_labels, ("train", "val", "test"))
seen = train[1].any(axis=0)


def fitted(form: str, strength: float) -> Any:
    linear = LogisticRegression(C=strength, max_iter=1000)
    if form == "softmax":
        return make_pipeline(StandardScaler(), linear).fit(train[0], train[1].argmax(axis=1))
    pipeline = make_pipeline(StandardScaler(), OneVsRestClassifier(linear))
    return pipeline.fit(train[0], train[1][:, seen])


def seen_map(model: Any, features: np.ndarray, labels: np.ndarray) -> float:
    present = labels[:, seen].any(axis=0)
    scores = model.predict_proba(features)[:, present]
    return 100 * average_precision_score(labels[:, seen][:, present], scores)


forms = ["sigmoids", "softmax"] if np.all(train[1].sum(axis=1) == 1) else ["sigmoids"]
strengths = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
models = {trial: fitted(*trial) for trial in product(forms, strengths)}
best = max(models, key=lambda trial: seen_map(models[trial], *val))
scores = run.evaluate()["test"]
print(f"logistic regression ({best[0]}, C={best[1]}): {seen_map(models[best], *test):.1f}")
print(f"the run: {scores.get('seen', scores)['map']:.1f}")
