"""Layers in forms that TensorFlow runs far faster on a CPU."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Tensor
from relvit_keras.backend.internals import all_layers

# How many of its input's axes each of attention's projections sums over.
_SUMMED_AXES = {"abc,cde->abde": 1, "abcd,cde->abe": 2}
_WORTH_COMPILING = 10_000  # Numbers in one row of a layer's input.


@contextmanager
def in_cpu_forms(model: keras.Layer | None) -> Iterator[None]:
    """For a trace that is to run here. An export would keep these forms, and not every tool can.

    A dense layer becomes one product. Left to itself, TensorFlow would also pass over the tokens
    ten times for each LayerNorm or GELU.
    """
    layers = all_layers(model) if model is not None and _is_tensorflow_on_a_cpu() else []
    products = [(x, partial(_project, x, axes)) for x in layers if (axes := _axes(x))]
    norms = [(x, partial(_norm, x)) for x in layers if _is_usual(x)]
    attentions = [(x, partial(_attend, x)) for x in layers if _is_plain_attention(x)]
    with _replacing("call", products + norms), _replacing("_compute_attention", attentions):
        yield


@contextmanager
def patches_as_products(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """For convolutions whose stride is their size. oneDNN's gradient of those is very slow."""
    with _replacing("convolution_op", ((layer, _project_patches) for layer in layers)):
        yield


@contextmanager
def _replacing(method: str, replacements: Iterable[tuple[keras.Layer, Any]]) -> Iterator[None]:
    with ExitStack() as replaced:
        for layer, function in replacements if keras.backend.backend() == "tensorflow" else ():
            if method not in vars(layer):
                vars(layer)[method] = function
                replaced.callback(vars(layer).pop, method, None)
        yield


@cache
def cpu_has(instructions: str) -> bool:
    """By Linux's name for them. False on another system."""
    described = Path("/proc/cpuinfo")
    return described.exists() and instructions in described.read_text().split()


def _has_avx2_alone() -> bool:
    return cpu_has("avx2") and not cpu_has("avx512f")


def _is_tensorflow_on_a_cpu() -> bool:
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return not tf.config.get_visible_devices("GPU")


def _axes(layer: Any) -> int:
    if layer.quantization_mode or getattr(layer, "lora_enabled", False):
        return 0
    if type(layer) is keras.layers.EinsumDense:
        is_affine = layer.activation is keras.activations.linear
        adds_to_all = layer.bias_axes in (None, layer.equation.rpartition("ab")[2])
        return _SUMMED_AXES.get(layer.equation, 0) if is_affine and adds_to_all else 0
    if type(layer) is not keras.layers.Dense or not inspect.isfunction(layer.activation):
        return 0
    # A user's activation might tell apart the axes that `_project` joins.
    return int(layer.activation.__module__.split(".")[0] in ("keras", "keras_hub"))


def _project(layer: Any, axes: int, inputs: Tensor, training: bool | None = None) -> Tensor:
    width = math.prod(layer.kernel.shape[:axes])
    rows = ops.matmul(ops.reshape(inputs, (-1, width)), ops.reshape(layer.kernel, (width, -1)))
    bias = None if layer.bias is None else ops.reshape(layer.bias, (-1,))
    # oneDNN fuses a product with what follows it, but with AVX2 alone that halves its speed.
    is_apart = _is_large(inputs) and _has_avx2_alone()
    rows = (_compiled(_activate) if is_apart else _activate)(layer.activation, rows, bias)
    shape = (*ops.shape(inputs)[:-axes], *layer.kernel.shape[axes:-1])
    return ops.reshape(rows, (*shape, rows.shape[-1] // math.prod(layer.kernel.shape[axes:-1])))


def _activate(activation: Any, rows: Tensor, bias: Tensor | None) -> Tensor:
    """A gated activation halves the width. Unlike `+`, `ops.add` gives a BiasAdd."""
    return activation(rows if bias is None else ops.add(rows, bias))


def _is_plain_attention(layer: Any) -> bool:
    is_keras = type(layer) is keras.layers.MultiHeadAttention
    return is_keras and not layer.dropout and _has_avx2_alone()


def _attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, *more: Any, **named: Any) -> Any:
    """Batched products are faster than Keras's einsums."""
    mask, _, wants_scores = more
    if mask is not None or wants_scores or named or query.ndim != 4 or not _is_large(query):
        return type(layer)._compute_attention(layer, query, key, value, *more, **named)
    import tensorflow as tf

    query, key, value = (ops.swapaxes(x, 1, 2) for x in (query * layer.key_dim**-0.5, key, value))
    logits = tf.matmul(query, key, transpose_b=True)
    weights = tf.nn.softmax(tf.cast(logits, keras.backend.result_type(value.dtype, "float32")))
    return ops.swapaxes(tf.cast(weights, value.dtype) @ value, 1, 2), None


def _is_usual(layer: Any) -> bool:
    if type(layer) is not keras.layers.LayerNormalization:
        return False
    is_plain = layer.center and layer.scale and not layer.rms_scaling
    return is_plain and layer.axis in (-1, [-1]) and layer.compute_dtype != "float64"


def _norm(layer: Any, inputs: Tensor) -> Tensor:
    if not _is_large(inputs):
        return type(layer).call(layer, inputs)
    gamma, beta = (ops.cast(weight, "float32") for weight in (layer.gamma, layer.beta))
    return _compiled(_normalize)(inputs, gamma, beta, layer.epsilon, layer.compute_dtype)


def _normalize(inputs: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, dtype: str) -> Tensor:
    import tensorflow as tf

    mean, variance = tf.nn.moments(x := tf.cast(inputs, "float32"), -1, keepdims=True)
    return tf.cast((x - mean) * tf.math.rsqrt(variance + epsilon) * gamma + beta, dtype)


def _is_large(inputs: Tensor) -> bool:
    return (inputs.shape[1:].num_elements() or 0) >= _WORTH_COMPILING


@cache
def _compiled(function: Callable[..., Tensor]) -> Any:
    import tensorflow as tf

    return tf.function(function, jit_compile=True, autograph=False)


def _project_patches(images: Tensor, kernel: Tensor) -> Tensor:
    tall, wide, channels, width = kernel.shape
    rows, columns = images.shape[1] // tall, images.shape[2] // wide
    whole = images[:, : rows * tall, : columns * wide]
    patches = ops.swapaxes(ops.reshape(whole, (-1, tall, columns, wide * channels)), 1, 2)
    flat = ops.reshape(patches, (-1, tall * wide * channels))
    return ops.reshape(
        ops.matmul(flat, ops.reshape(kernel, (-1, width))), (-1, rows, columns, width)
    )
