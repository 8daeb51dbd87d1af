"""The loss for labels that exclude each other."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Tensor
from relvit_keras.losses.answers import require_scores


@keras.saving.register_keras_serializable(package="relvit_keras")
class SoftmaxLoss(keras.losses.Loss):
    """Softmax cross-entropy from logits, which can leave out labels that training never has.

    Targets have a column for each label. A row's labels share its weight equally, and a row with
    none adds nothing.

    Args:
        unseen: The columns of labels that no training row has. They are left out of the softmax,
            which would otherwise teach the model never to choose them.
    """

    def __init__(
        self, unseen: Sequence[int] = (), name: str = "softmax_loss", **kwargs: Any
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.unseen = list(map(int, unseen))

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        require_scores(y_true, y_pred)
        if self.unseen:
            seen = ops.array(sorted(set(range(y_pred.shape[-1])) - set(self.unseen)), "int32")
            y_true, y_pred = (ops.take(x, seen, axis=-1) for x in (y_true, y_pred))
        shares = y_true / ops.maximum(ops.sum(y_true, axis=-1, keepdims=True), 1e-12)
        return -ops.sum(shares * ops.log_softmax(y_pred, axis=-1), axis=-1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"unseen": self.unseen}
