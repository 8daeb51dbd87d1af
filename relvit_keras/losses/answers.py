"""The loss for question answering."""

from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Tensor


@keras.saving.register_keras_serializable(package="relvit_keras")
class AnswerLoss(keras.losses.Loss):
    """The loss of a question model: cross-entropy between logits and target scores.

    Both have the shape (B, answers). A target score is 1 for an accepted answer and 0 for any
    other, or one of VQA's soft scores in between.

    Args:
        binary: With False, this is a softmax cross-entropy against the scores scaled to sum to 1,
            and a row with no accepted answer adds nothing. With True, it is MCAN's loss: the sum of
            a binary cross-entropy for each answer.
    """

    def __init__(self, binary: bool = False, name: str = "answer_loss", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self.binary = binary

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        require_scores(y_true, y_pred)
        if self.binary:
            return ops.sum(ops.softplus(y_pred) - y_true * y_pred, axis=-1)
        shares = y_true / ops.maximum(ops.sum(y_true, axis=-1, keepdims=True), 1e-12)
        return -ops.sum(shares * ops.log_softmax(y_pred, axis=-1), axis=-1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"binary": self.binary}


def require_scores(y_true: Tensor, y_pred: Tensor) -> None:
    """Class ids would broadcast against the logits, and give a wrong number in silence."""
    given, needed = tuple(y_true.shape), tuple(y_pred.shape)
    sizes = zip(given[1:], needed[1:], strict=False)
    if len(given) != len(needed) or any(None not in pair and pair[0] != pair[1] for pair in sizes):
        raise ValueError(
            f"each label or answer needs a target score, {needed}; got {given}. Turn class ids "
            "into such rows with keras.utils.to_categorical"
        )
