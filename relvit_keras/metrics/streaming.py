"""The scores as Keras metrics."""

from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Tensor
from relvit_keras.choices import ACTIVATIONS
from relvit_keras.errors import require_choice
from relvit_keras.losses.answers import require_scores

_BINS = 2048
_SPAN = 5.0  # The bins are even in asinh(logit), out to this: logits of +-74.


@keras.saving.register_keras_serializable(package="relvit_keras")
class MeanAveragePrecision(keras.metrics.Metric):
    """Mean average precision in percent, as a Keras metric for `compile(metrics=...)`.

    It counts positives and negatives in bins, so its state has a fixed size and compiles under
    XLA. Logits in one bin (0.005 wide at 0, 0.025 at 5) tie, so it can differ slightly from
    `mean_average_precision`. A class with no positive is left out of the mean.

    Args:
        num_classes: The number of the model's outputs.
        activation: The function that turns the outputs into scores: `"sigmoid"`, `"softmax"`, or
            `"none"` if they already are probabilities.
    """

    def __init__(
        self,
        num_classes: int,
        name: str = "map",
        dtype: str = "float32",
        *,
        activation: str = "sigmoid",
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        require_choice("activation", activation, ACTIVATIONS)
        self.activation = activation
        self._direction = "up"  # Tells `EarlyStopping` and `ModelCheckpoint` that more is better.
        self.num_classes = num_classes
        self.counts = self.add_variable((num_classes * _BINS, 2), "zeros", name="counts")

    def update_state(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> None:
        logits = ops.stop_gradient(ops.cast(y_pred, "float32"))
        if self.activation != "sigmoid":
            chances = ops.softmax(logits) if self.activation == "softmax" else logits
            logits = ops.log(ops.maximum(chances, 1e-30) / ops.maximum(1 - chances, 1e-30))
        rank = (1 - ops.arcsinh(logits) / _SPAN) / 2 * _BINS  # The best scores come first.
        bins = ops.clip(ops.cast(ops.clip(rank, 0, _BINS), "int32"), 0, _BINS - 1)
        bins += ops.arange(self.num_classes, dtype="int32") * _BINS

        positive = ops.cast(y_true, self.dtype)
        added = ops.stack([positive, ops.ones_like(positive)], axis=-1)
        if sample_weight is not None:
            added *= ops.reshape(ops.cast(sample_weight, self.dtype), (-1, 1, 1))
        self.counts.assign_add(
            ops.segment_sum(
                ops.reshape(added, (-1, 2)), ops.reshape(bins, (-1,)), self.num_classes * _BINS
            )
        )

    def result(self) -> Tensor:
        counts = ops.reshape(self.counts, (self.num_classes, _BINS, 2))
        found, seen = ops.unstack(ops.cumsum(counts, axis=1), axis=-1)
        area = ops.sum(counts[..., 0] * ops.divide_no_nan(found, seen), axis=1)
        positives = found[:, -1]
        scored = ops.sum(ops.cast(positives > 0, self.dtype))
        return 100 * ops.divide_no_nan(ops.sum(ops.divide_no_nan(area, positives)), scored)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "num_classes": self.num_classes,
            "activation": self.activation,
        }


@keras.saving.register_keras_serializable(package="relvit_keras")
class AnswerAccuracy(keras.metrics.Mean):
    """The accuracy of a question model in percent, as a Keras metric.

    It is the mean target score of the answer with the highest logit. `AnswerLoss` describes the
    targets.
    """

    def __init__(self, name: str = "accuracy", dtype: str = "float32") -> None:
        super().__init__(name=name, dtype=dtype)
        self._direction = "up"

    def update_state(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> None:
        require_scores(y_true, y_pred)
        best = ops.argmax(y_pred, axis=-1)[:, None]
        scores = ops.take_along_axis(ops.cast(y_true, self.dtype), best, axis=-1)[:, 0]
        super().update_state(100 * scores, sample_weight)
