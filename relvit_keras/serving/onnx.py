"""ONNX: written by tf2onnx, and run by ONNX Runtime."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx

from relvit_keras.errors import InputError
from relvit_keras.serving.checking import refusal
from relvit_keras.serving.protocol import Tensors
from relvit_keras.serving.tracing import GraphTensors, trace

NAME = "ONNX Runtime"
BATCH_SIZE = None
_OPSET = 18
_IN_INT8 = 4  # ONNX Runtime's level of accuracy.
# Not `TransposeOptimizer`, which scrambles a map of 1 x 1. ONNX Runtime has its own.
_OPTIMIZERS = {
    "constants": optimizer.ConstFoldOptimizer,
    "loops": optimizer.LoopOptimizer,
    "duplicates": optimizer.MergeDuplicatedNodesOptimizer,
    "reshapes": optimizer.ReshapeOptimizer,
    "identities": optimizer.IdentityOptimizer,
    "pairs": optimizer.BackToBackOptimizer,
    "einsums": optimizer.EinsumOptimizer,
}


def convert(
    function: Callable[[GraphTensors], GraphTensors], tensor_specs: list[tf.TensorSpec], file: Path
) -> None:
    traced = trace(function, tensor_specs)
    try:
        model = _convert(traced, [x.name for x in tensor_specs])
    except Exception as error:
        raise refusal(NAME, (), error) from error
    # tf2onnx passes on what it can't convert.
    if lacking := [op for op in _ops_in(model.graph) if not onnx.defs.has(op, _OPSET)]:
        raise refusal(NAME, lacking)
    for tensor in (*model.graph.input, *model.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, file)


def quantize(file: Path) -> None:
    """In place: the dense layers get int8 weights, and scale their inputs to int8 as they run.

    An MLP's second product has outliers in its input, so that gets a scale for each block of
    channels, which is slower. Any other layer that narrows, such as a head, stays as it is.
    """
    from onnxruntime.quantization import matmul_nbits_quantizer, quantize_dynamic

    model = onnx.load(file)
    matrices = {x.name: tuple(x.dims) for x in model.graph.initializer if len(x.dims) == 2}
    products = (node for node in model.graph.node if node.op_type == "MatMul")
    shapes = {x.name: matrices[x.input[1]] for x in products if x.input[1] in matrices}
    first = [name for name, (inputs, outputs) in shapes.items() if inputs <= outputs]
    second = [x for x in shapes.keys() - first if shapes[x][::-1] in shapes.values()]
    if not first:
        raise InputError("nothing was exported: this model has no dense layer to quantise")
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # They log each node, and advise steps that gain nothing here.
    try:
        # With the full range, sums saturate on an x86 CPU that lacks VNNI, wherever it was checked.
        quantize_dynamic(
            model, file, ["MatMul"], per_channel=True, reduce_range=True, nodes_to_quantize=first
        )
        blockwise = matmul_nbits_quantizer.MatMulNBitsQuantizer(
            model := onnx.load(file),
            bits=8,
            block_size=128,
            is_symmetric=True,
            accuracy_level=_IN_INT8,
            nodes_to_exclude=[x.name for x in model.graph.node if x.name not in second],
        )
        blockwise.process()
    finally:
        logging.disable(disabled)
    onnx.save(blockwise.model.model, file)


def load(file: Path, threads: int | None = None) -> Callable[[Tensors], Tensors]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda batch: dict(zip(names, session.run(names, batch), strict=True))


def _convert(traced: Any, names: list[str]) -> Any:
    """The steps of tf2onnx's `from_function`, which would make inputs of a layer's constants."""
    inputs = {x.name: name for x, name in zip(traced.inputs, sorted(names), strict=False)}
    outputs = {x.name: name for name, x in traced.structured_outputs.items()}
    frozen = tf_loader.from_function(traced, list(inputs), list(outputs))
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(frozen, name="")
        graph = tfonnx.process_tf_graph(
            imported,
            opset=_OPSET,
            custom_op_handlers={"Erfc": (_erfc, []), "Log1p": (_log1p, [])},
            input_names=list(inputs),
            output_names=list(outputs),
            tensors_to_rename=inputs | outputs,
        )
    graph = optimizer.optimize_graph(graph, catch_errors=False, optimizers=_OPTIMIZERS)
    return graph.make_model("Exported by relvit-keras")


def _erfc(graph: Any, node: Any, *_: Any) -> None:
    """As `1 - erf(x)`, since ONNX has no such op. Keras's exact GELU holds one."""
    erf = graph.make_node("Erf", node.input[:1], op_name_scope=node.name)
    node.type = "Sub"
    graph.replace_inputs(node, [_one(graph, node), erf.output[0]])


def _log1p(graph: Any, node: Any, *_: Any) -> None:
    total = graph.make_node("Add", [_one(graph, node), node.input[0]], op_name_scope=node.name)
    node.type = "Log"
    graph.replace_inputs(node, total.output)


def _one(graph: Any, node: Any) -> str:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(graph.get_dtype(node.output[0]))
    return graph.make_const(f"{node.name}/one", np.ones((), dtype)).output[0]


def _ops_in(graph: Any) -> Iterator[str]:
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:  # A loop's body, or a branch.
            yield from _ops_in(attribute.g)
