"""A classifier's head as a logistic regression on frozen features, with an L2 penalty."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from relvit_keras.progress import progress

_Array = NDArray[Any]
# The rows to fit to, and the rows that then judge the fit.
Split = tuple[_Array, _Array]
_PENALTIES = (10_000.0, 3000.0, 1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.01)
_BIAS_PENALTY = 0.01  # Only keeps the bias of a label with no training row finite.
_LEAST_VARIANCE = 0.05  # Of the mean one. A channel may hardly vary in a few rows by chance.
_MOST_TARGETS = 30_000_000  # Rows times labels. A fit holds several arrays of this size.
_MOST_ROWS = 50_000  # And several copies of their features.
_WORTH_THREADS = 10_000_000  # Rows times channels.
MOST_LABELS = 2000  # With more, the rows that a fit can hold are too few for each.


def most_rows(labels: int) -> int:
    return min(_MOST_ROWS, _MOST_TARGETS // labels)


class Weights(NamedTuple):
    kernel: _Array
    bias: _Array

    def assign_to(self, head: Any) -> None:
        head.dense.kernel.assign(self.kernel.astype(np.float32))
        head.dense.bias.assign(self.bias.astype(np.float32))


class Choice(NamedTuple):
    """The best penalty, the held-out rows' mean loss under it, and each split's weights."""

    penalty: float
    loss: float
    weights: list[Weights]


@dataclass(frozen=True)
class Regression:
    """A row's logits are `offsets + (inputs @ kernel + bias) @ members`.

    Attributes:
        members: Which of the head's units make up each target, (units, targets).
        pos_weight: For the sigmoids' loss. With None, the loss is a softmax's.
        standardises: Whether the penalty is as if all channels of the inputs had one spread.
    """

    inputs: _Array
    offsets: _Array
    targets: _Array
    members: Any
    pos_weight: float | None
    standardises: bool
    # By the rows. A copy with other offsets shares them.
    _axes: dict[bytes, tuple[_Array, _Array]] = field(default_factory=dict)

    @classmethod
    def of(cls, head: Any, features: _Array, targets: _Array, pos_weight: float | None) -> Self:
        inputs, offsets = head.linearized(features.astype(float))
        members, targets = _members(head), targets.astype(float)
        if pos_weight is not None:  # Each unit has a sigmoid of its own.
            targets, offsets = np.minimum(targets @ members.T, 1), np.zeros(1)
            members = scipy.sparse.eye_array(members.shape[0], format="csr")
        offsets = np.broadcast_to(offsets, targets.shape)
        return cls(inputs, offsets, targets, members, pos_weight, head.has_uneven_channels)

    def choose(self, splits: Sequence[Split], title: str) -> Choice:
        """The penalty falls for as long as the held-out loss does."""
        paths = [self.fits(fitted, _PENALTIES, title) for fitted, _ in splits]
        best, count = Choice(np.nan, np.inf, []), sum(len(held) for _, held in splits)
        for penalty, *weights in zip(_PENALTIES, *paths, strict=True):
            loss = sum(map(self._held_out_loss, splits, weights)) / count
            if loss > best.loss:
                break
            best = Choice(penalty, loss, weights)
        return best

    def fits(self, rows: _Array, penalties: Sequence[float], title: str) -> Iterator[Weights]:
        """One for each penalty, which starts from the one before.

        It works along the inputs' principal axes, each scaled by the loss's curvature there. That
        has the same minimum, and takes far fewer iterations.
        """
        offsets, targets, members = self._part(rows, competing=rows)
        if (key := rows.tobytes()) not in self._axes:
            self._axes[key] = _principal_axes(self.inputs[rows], self.standardises)
        mean, axes = self._axes[key]
        inputs = np.c_[(self.inputs[rows] - mean) @ axes, np.ones(len(rows))]
        spreads = np.sum(inputs**2, axis=0)[:, None]

        def loss(weights: _Array) -> tuple[float, _Array]:
            return self._loss(offsets + inputs @ weights @ members, targets)

        def objective(flat: _Array, scales: _Array, decay: _Array) -> tuple[float, _Array]:
            value, slope = loss(weights := scales * flat.reshape(len(scales), -1))
            gradient = inputs.T @ (slope @ members.T) + decay * weights
            return value + np.sum(decay * weights**2) / 2, (scales * gradient).ravel()

        weights, minimize = np.zeros((len(spreads), members.shape[0])), scipy.optimize.minimize
        pools = ThreadpoolController()  # It finds only the libraries that are loaded by now.
        for penalty in penalties:
            decay = np.r_[np.full(axes.shape[1], penalty), _BIAS_PENALTY][:, None]
            curvatures = np.mean(np.abs(loss(weights)[1]) @ members.T, axis=0) / 2
            scales = (curvatures * spreads + decay) ** -0.5
            with (
                progress(None, f"{title}, with a penalty of {penalty:g}") as bar,
                # NumPy and SciPy each have threads, which fight over a small problem.
                pools.limit(limits=1 if inputs.size < _WORTH_THREADS else None, user_api="blas"),
            ):
                weights = scales * minimize(
                    objective,
                    (weights / scales).ravel(),
                    (scales, decay),
                    method="L-BFGS-B",
                    jac=True,
                    callback=lambda _, bar=bar: bar.update(),
                    options={"maxiter": 200, "ftol": 1e-6, "maxcor": 5},
                ).x.reshape(weights.shape)
            kernel = axes @ weights[:-1]
            yield Weights(kernel, weights[-1] - mean @ kernel)

    def _held_out_loss(self, split: Split, weights: Weights) -> float:
        fitted, held = split
        has_words = self.offsets[0].any()  # They can score a label that no fitted row has.
        offsets, targets, members = self._part(held, np.r_[fitted, held] if has_words else fitted)
        units = self.inputs[held] @ weights.kernel + weights.bias
        return self._loss(offsets + units @ members, targets)[0]

    def _part(self, rows: _Array, competing: _Array) -> tuple[_Array, _Array, Any]:
        """A softmax is only over the labels of the `competing` rows, so no other is pushed down."""
        columns = self.targets[competing].any(axis=0) | (self.pos_weight is not None)
        cells = np.ix_(rows, columns)
        return self.offsets[cells], self.targets[cells], self.members[:, columns]

    def _loss(self, logits: _Array, targets: _Array) -> tuple[float, _Array]:
        """Summed over the rows, and its gradient."""
        if self.pos_weight is None:
            shares = targets / np.maximum(targets.sum(axis=1, keepdims=True), 1)
            logs = scipy.special.log_softmax(logits, axis=1)
            return -np.sum(shares * logs), np.exp(logs) * shares.sum(axis=1, keepdims=True) - shares
        weights, signs = 1 + (self.pos_weight - 1) * targets, 2 * targets - 1
        value = -np.sum(weights * scipy.special.log_expit(signs * logits))
        return value, weights * (scipy.special.expit(logits) - targets)


def _principal_axes(inputs: _Array, standardise: bool) -> tuple[_Array, _Array]:
    """The mean, and as columns the directions in which the rows differ from it."""
    centred = inputs - (mean := inputs.mean(axis=0))
    products, scales = centred.T @ centred, np.ones((len(mean), 1))
    if standardise and products.any():
        shares = products.diagonal() / products.diagonal().mean()
        scales = np.maximum(shares, _LEAST_VARIANCE)[:, None] ** -0.5
    variances, axes = np.linalg.eigh(scales * products * scales.T)
    return mean, scales * axes[:, variances > 1e-10 * variances[-1]]


def _members(head: Any) -> Any:
    place = {unit: index for index, unit in enumerate(head.units)}
    members = scipy.sparse.lil_array((len(place), len(head.labels)))
    for column, label in enumerate(head.labels):
        members[[place[unit] for unit in head.units_of(label)], column] = 1
    return members.tocsr()
