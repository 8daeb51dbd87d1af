"""Changes to a written SavedModel's graph, so that any TF Serving can run it."""

from pathlib import Path
from typing import Any

from tensorflow import TensorShape
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel


def keep_grouped_convolutions_unfused(path: Path) -> None:
    """A server fuses a convolution with its bias, and without oneDNN can't run a grouped one so."""
    file = path / "saved_model.pb"
    saved = SavedModel.FromString(file.read_bytes())
    grouped = [
        (function, node)
        for function in saved.meta_graphs[0].graph_def.library.function
        for node in _grouped_convolutions(function)
    ]
    for function, node in grouped:
        # The op that stands between takes the convolution's name, and with it all its readers.
        between = function.node_def.add(name=node.name, op="EnsureShape")
        node.name += "/grouped"
        between.input.append(f"{node.name}:output:0")
        between.attr["T"].CopyFrom(node.attr["T"])
        between.attr["shape"].shape.CopyFrom(TensorShape([None] * 4).as_proto())
    if grouped:
        file.write_bytes(saved.SerializeToString())
        (path / "fingerprint.pb").unlink(missing_ok=True)  # Optional, and now of another graph.


def _grouped_convolutions(function: Any) -> list[Any]:
    """Those whose kernel is narrower than their input. Where a shape is unknown, it may be."""
    nodes = {node.name: node for node in function.node_def}

    def size(tensor: str, axis: int) -> int | None:
        name, *_, index = tensor.split(":") if ":" in tensor else ("", "0")
        is_known = name and "_output_shapes" in nodes[name].attr
        shapes = nodes[name].attr["_output_shapes"].list.shape if is_known else []
        dimensions = shapes[int(index)].dim if int(index) < len(shapes) else []
        return dimensions[axis].size if dimensions else None

    def is_grouped(node: Any) -> bool:
        channels = size(node.input[0], -1)  # A CPU's convolutions have their channels last.
        return channels is None or channels != size(node.input[1], -2)

    return [node for node in nodes.values() if node.op == "Conv2D" and is_grouped(node)]
