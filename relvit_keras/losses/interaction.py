"""The loss for multi-label recognition."""

from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Tensor
from relvit_keras.choices import POS_WEIGHT
from relvit_keras.errors import require_positive
from relvit_keras.losses.answers import require_scores


@keras.saving.register_keras_serializable(package="relvit_keras")
class InteractionLoss(keras.losses.Loss):
    """Binary cross-entropy on logits, averaged over the classes, with weighted positives.

    `-mean(pos_weight * y * log(sigmoid(z)) + (1 - y) * log(1 - sigmoid(z)))`

    Targets have a column for each class, as the logits do.

    Args:
        pos_weight: The weight of a positive target, where a negative one weighs 1.
    """

    def __init__(
        self, pos_weight: float = POS_WEIGHT, name: str = "interaction_loss", **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        require_positive(pos_weight=pos_weight)
        self.pos_weight = pos_weight

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if len(y_true.shape) == 1 and y_pred.shape[-1] == 1:
            y_true = y_true[:, None]
        require_scores(y_true, y_pred)
        missed = self.pos_weight * y_true * ops.softplus(-y_pred)
        return ops.mean(missed + (1 - y_true) * ops.softplus(y_pred), axis=-1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"pos_weight": self.pos_weight}
