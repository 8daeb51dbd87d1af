"""The labels of a dataset's target columns, so that a model can notice another table's."""

import hashlib
import json
import warnings
from collections.abc import Sequence
from typing import Any

from relvit_keras.errors import InputError, some_of

_labels_by_name: dict[str, list[str]] = {}


def with_labels(dataset: Any, labels: Sequence[str]) -> Any:
    """They are kept under the dataset's name, which `map`, `take` and the like pass on."""
    options = type(dataset.options())()
    options.dataset_name = f"labels_{hashlib.sha256(json.dumps(labels).encode()).hexdigest()}"
    _labels_by_name[options.dataset_name] = list(labels)
    return dataset.with_options(options)


def require_aligned(dataset: Any, labels: Sequence[str] | None) -> None:
    """Raise if a model with these outputs would be scored against other labels' columns."""
    name = dataset.options().dataset_name if hasattr(dataset, "element_spec") else None
    columns = _labels_by_name.get(name or "")
    if labels is None or columns is None or columns == list(labels):
        return
    message = (
        f"the model's labels are {some_of(list(labels))}, and the batches' are {some_of(columns)}. "
        "Make them with batches(..., labels=model.labels)"
    )
    if len(columns) != len(labels) or not set(columns).isdisjoint(labels):
        raise InputError(message)
    warnings.warn(message, stacklevel=3)  # These may be other names for the same classes.
