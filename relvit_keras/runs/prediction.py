"""A run's best labels for images, or answers to questions."""

import os
import warnings
from typing import Any

import numpy as np

from relvit_keras.data.images.queries import Queries
from relvit_keras.data.tables.reading import read_table
from relvit_keras.errors import require_positive
from relvit_keras.runs.contents import Contents


def predict(contents: Contents, queries: Queries, top: int) -> list[dict[str, Any]]:
    """As `Run.predict` returns them."""
    task, labels = contents.task, contents.labels
    if not task.accepts(queries):
        raise contents.refusal()
    require_positive(top=top)
    predictor = contents.predictor
    for message in task.query_warnings(predictor, queries):
        warnings.warn(message, stacklevel=3)
    results, thresholds = queries.blank_results(), contents.thresholds()
    for row, outputs in task.outputs(predictor, queries, "Predicting"):
        scores = predictor.scores(outputs)
        results[row]["predictions"] = [
            {"label": labels[index], "score": float(scores[index])}
            for index in np.argsort(-outputs, kind="stable")[:top]
        ]
        if thresholds:
            pairs = zip(labels, scores, strict=True)
            results[row]["present"] = [name for name, x in pairs if x >= thresholds[name]]
    return results


def predict_table(
    contents: Contents, path: str | os.PathLike[str], top: int
) -> list[dict[str, Any]]:
    table = read_table(path, need_labels=False)
    if not contents.task.accepts_unlabelled(table):
        raise contents.refusal(f", and {table.source} has no such column")
    contents.source.require(table, table.records)
    return predict(contents, contents.task.queries(table.records), top)
