"""`--init-from`: a trained model, carried over to another table's labels."""

from collections.abc import Sequence
from typing import Any

import keras

from relvit_keras.data.tables.records import Table
from relvit_keras.tasks.lookup import task_of


def model_for(table: Table, old: Any) -> Any:
    """`old`'s design and weights, with an output for each of the table's labels.

    Labels, verbs, objects and words that it knew keep their weights, and new ones start afresh.
    The two models share one backbone.
    """
    task = task_of(table)
    new = type(old)(**old.get_config() | {"backbone": old.backbone} | task.config_for(old, table))
    old_names, new_names = task.named_units(old), task.named_units(new)
    for source, target in zip(old.weights, new.weights, strict=True):
        if id(target) in new_names:
            axis, names = new_names[id(target)]
            _copy_shared(source, target, axis, old_names[id(source)][1], names)
        elif target is not source:
            target.assign(source.numpy())
    return new


def _copy_shared(
    source: keras.Variable,
    target: keras.Variable,
    axis: int,
    old: Sequence[Any],
    new: Sequence[Any],
) -> None:
    places = {name: place for place, name in enumerate(old)}
    learned, values = source.numpy().swapaxes(0, axis), target.numpy().copy()
    for place, name in enumerate(new):
        if name in places:
            values.swapaxes(0, axis)[place] = learned[places[name]]
    target.assign(values)
