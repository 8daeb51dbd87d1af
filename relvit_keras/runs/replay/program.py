"""A traced forward pass for one image, as steps and the arrays that they read."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relvit_keras.runs.replay.operations import OPERATIONS

_IMAGE = "image:0"


class Step(NamedTuple):
    name: str
    operation: str
    attributes: dict[str, Any]
    inputs: list[str]


@dataclass(frozen=True)
class Program:
    """The last step gives the model's outputs."""

    steps: list[Step]
    arrays: dict[str, NDArray[Any]]

    def __call__(self, images: NDArray[np.float32]) -> NDArray[Any]:
        return np.concatenate([self._run(image[None]) for image in images])

    def _run(self, image: NDArray[np.float32]) -> NDArray[Any]:
        values = self.arrays | {_IMAGE: image}
        last_reader = {name: step for step in self.steps for name in step.inputs}
        for step in self.steps:
            found = OPERATIONS[step.operation](step.attributes, *map(values.get, step.inputs))
            for index, output in enumerate(found if isinstance(found, list) else [found]):
                values[f"{step.name}:{index}"] = np.asarray(output)
            for name in {name for name in step.inputs if last_reader[name] is step}:
                del values[name]
        return np.asarray(found)


def trace(model: Any, size: int) -> Program | None:
    """On the TensorFlow backend. None if the model needs an operation that the table lacks."""
    import tensorflow as tf

    function = tf.function(lambda image: model(image, training=False), autograph=False)
    graph = function.get_concrete_function(tf.TensorSpec((1, size, size, 3), name="image")).graph
    weights = {id(weight.handle): weight for weight in graph.variables}
    captured = {inner.name: weights.get(id(outer), outer) for outer, inner in graph.captures}
    steps: list[Step] = []
    arrays: dict[str, NDArray[Any]] = {}
    needed = {graph.outputs[0].name}
    for op in reversed(graph.get_operations()):
        if needed.isdisjoint(one.name for one in op.outputs) or op.name == "image":
            continue
        name, inputs = op.outputs[0].name, [one.name for one in op.inputs]
        if name in captured:
            arrays[name] = np.asarray(captured[name].numpy())
        elif (
            op.type in ("Const", "Shape")
            and (known := tf.get_static_value(op.outputs[0])) is not None
        ):
            arrays[name] = np.asarray(known)
        else:
            operation = "Identity" if op.type == "ReadVariableOp" else op.type
            if operation not in OPERATIONS:
                return None
            attributes = {
                key: _plain(op.get_attr(key)) for key in op.node_def.attr if key[0] != "_"
            }
            steps.append(Step(op.name, operation, attributes, inputs))
            needed.update(inputs)
    return Program(steps[::-1], arrays)


def _plain(attribute: Any) -> Any:
    """As JSON can hold it. A dtype becomes its name."""
    return (
        attribute.decode()
        if isinstance(attribute, bytes)
        else getattr(attribute, "name", attribute)
    )
