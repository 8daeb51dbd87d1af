"""Loopy belief propagation over capsules that choose their parents."""

from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Shape, Tensor
from relvit_keras.errors import InputError

# Stands for log(0): finite, yet further down than any sum of messages can lift.
_NEVER = -1e9


@keras.saving.register_keras_serializable(package="relvit_keras")
class LoopyBeliefPropagation(keras.layers.Layer):
    """The marginals of a fully connected CRF in which K capsules each choose one of K' parents.

    Two capsules that choose the same parent gain the factor `exp(pairwise[i, j])`. With `q` the
    belief of i without j's message, equation 5 of the paper collapses to

        message(i -> j) = 1 + (exp(pairwise[i, j]) - 1) * q

    All messages start uniform and are updated together. It has no weights, is differentiable, and
    works in logs and in float32 under mixed precision too.

    From Cao et al., "Linguistically Routing Capsule Network", ICCV 2021.

    Args:
        iterations: How many times the messages are updated. With 0 the unary is just normalised.

    Call arguments:
        unary: (..., K, K'), each capsule's own preference, 0 or more.
        pairwise: (..., K, K). Its diagonal is ignored, and a row of zeros sends no message.

    Returns:
        The routing, (..., K, K'), whose rows sum to 1.

    Example:

    >>> unary = ops.array([[[0.9, 0.1], [0.5, 0.5]]])
    >>> routing = LoopyBeliefPropagation()(unary, ops.full((1, 2, 2), 5.0))
    >>> round(float(routing[0, 1, 0]), 2)  # The undecided capsule follows the other.
    0.89
    """

    def __init__(self, iterations: int = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})
        require_iterations(iterations)
        self.iterations = iterations

    def call(self, unary: Tensor, pairwise: Tensor) -> Tensor:
        dtype = "float64" if self.compute_dtype == "float64" else "float32"
        unary, pairwise = ops.cast(unary, dtype), ops.cast(pairwise, dtype)
        log_unary = ops.where(unary > 0, ops.log(ops.maximum(unary, 1e-30)), _NEVER)
        return propagate(log_unary, pairwise, self.iterations)

    def compute_output_spec(self, unary: Tensor, pairwise: Tensor) -> keras.KerasTensor:
        dtype = "float64" if self.compute_dtype == "float64" else "float32"
        return keras.KerasTensor(unary.shape, dtype)

    def compute_output_shape(self, unary_shape: Shape, pairwise_shape: Shape) -> Shape:
        return unary_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"iterations": self.iterations}


def require_iterations(iterations: int) -> None:
    if iterations < 0:
        raise InputError(f"iterations must be 0 or more; got {iterations}")


def propagate(log_unary: Tensor, pairwise: Tensor, iterations: int) -> Tensor:
    """`LoopyBeliefPropagation`, from the unary's logits."""
    # A score of 0 makes a message of log(1), so a capsule tells itself nothing.
    others = 1 - ops.eye(ops.shape(pairwise)[-1], dtype=pairwise.dtype)
    # The samples go last: a CPU's vector instructions are wasted on a few parents.
    rank = max(len(log_unary.shape), len(pairwise.shape))
    log_unary = _reversed(log_unary, rank)  # (K', i, ...)
    scores = _reversed(pairwise * others, rank)[None]  # (1, j, i, ...)
    belief = log_unary
    cavity = log_unary[:, None]  # (K', j, i, ...): i's belief without j's message.
    for _ in range(iterations):
        messages = _log_add(*_split_choice(cavity, scores))
        belief = log_unary + ops.sum(messages, axis=2)
        cavity = belief[:, None] - ops.swapaxes(messages, 1, 2)
    return ops.softmax(_reversed(belief, rank), axis=-1)


def _reversed(matrices: Tensor, rank: int) -> Tensor:
    """With `rank` axes, in the opposite order."""
    padded = matrices[(None,) * (rank - len(matrices.shape)) + (...,)]
    return ops.transpose(padded, list(reversed(range(rank))))


def _split_choice(logits: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """`log(1 - q)` and `score + log(q)`, where `q = softmax(logits, axis=0)`."""
    shifted = logits - ops.stop_gradient(ops.max(logits, axis=0, keepdims=True))
    log_q = shifted - ops.log(ops.sum(ops.exp(shifted), axis=0, keepdims=True))
    # Only the likeliest parent's q can round to 1. Its 1 - q is summed from the others instead.
    parents = ops.arange(logits.shape[0], dtype="int32")
    parents = ops.reshape(parents, (-1,) + (1,) * (len(logits.shape) - 1))
    likeliest = ops.argmax(logits, axis=0)[None] == parents
    rest = ops.where(likeliest, _NEVER, log_q)
    log_not_q = ops.where(
        likeliest, ops.logsumexp(rest, axis=0, keepdims=True), ops.log1p(-ops.exp(rest))
    )
    return log_not_q, scores + log_q


def _log_add(left: Tensor, right: Tensor) -> Tensor:
    """`ops.logaddexp` has a wrong gradient on TensorFlow where the two are equal."""
    larger = ops.stop_gradient(ops.maximum(left, right))
    return larger + ops.log(ops.exp(left - larger) + ops.exp(right - larger))
