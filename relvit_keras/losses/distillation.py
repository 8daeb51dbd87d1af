"""Equations 1 and 2 of Ma et al., "RelViT", ICLR 2022, and a contrastive form of the first.

All is float32, whatever comes in.
"""

from keras import ops

from relvit_keras._typing import Tensor


def global_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    center: Tensor,
    *,
    student_temperature: float = 0.1,
    teacher_temperature: float = 0.04,
) -> Tensor:
    """The mean cross-entropy between the teacher's sharpened distribution and the student's.

    `-sum(softmax((teacher - center) / t_teacher) * log_softmax(student / t_student))`

    Args:
        student_logits: (B, D).
        teacher_logits: (B, D). No gradient reaches them.
        center: (D,), a running mean of the teacher's logits.
        student_temperature: The temperature that divides the student's logits.
        teacher_temperature: The temperature that divides the teacher's logits.
    """
    target = ops.exp(_log_target(teacher_logits, center, teacher_temperature))
    prediction = ops.log_softmax(_float32(student_logits) / student_temperature)
    return -ops.mean(ops.sum(target * prediction, axis=-1))


def local_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    center: Tensor,
    student_tokens: Tensor,
    teacher_tokens: Tensor,
    *,
    student_temperature: float = 0.1,
    teacher_temperature: float = 0.04,
) -> Tensor:
    """`global_loss` between each student token and the teacher token most like it.

    Args:
        student_logits: (B, N, D).
        teacher_logits: (B, M, D).
        center: (D,).
        student_tokens: (B, N, C), from the backbone. Cosine similarity between these and
            `teacher_tokens` makes the pairs.
        teacher_tokens: (B, M, C).
        student_temperature: The temperature that divides the student's logits.
        teacher_temperature: The temperature that divides the teacher's logits.
    """
    # A student token's own length scales its whole row, so it can't change the winner.
    directions = ops.normalize(_float32(teacher_tokens), axis=-1)
    similarity = ops.einsum("bnc,bmc->bnm", _float32(student_tokens), directions)
    nearest = ops.argmax(ops.stop_gradient(similarity), axis=-1)
    return global_loss(
        student_logits,
        ops.take_along_axis(_float32(teacher_logits), nearest[..., None], axis=1),
        center,
        student_temperature=student_temperature,
        teacher_temperature=teacher_temperature,
    )


def contrastive_loss(logits: Tensor, positives: Tensor, temperature: float) -> Tensor:
    """The mean negative log-softmax of each row's `positives`, or 0 for a row that has none.

    This is the supervised contrastive loss of Khosla et al., NeurIPS 2020.
    """
    positives = ops.cast(positives, "float32")
    target = positives / ops.maximum(ops.sum(positives, axis=-1, keepdims=True), 1.0)
    return -ops.mean(ops.sum(target * ops.log_softmax(_float32(logits) / temperature), axis=-1))


def target_entropy(teacher_logits: Tensor, center: Tensor, temperature: float) -> Tensor:
    """The mean entropy of the teacher's distributions, in nats: from 0 to log(D)."""
    log_target = _log_target(teacher_logits, center, temperature)
    return -ops.mean(ops.sum(ops.exp(log_target) * log_target, axis=-1))


def _log_target(teacher_logits: Tensor, center: Tensor, temperature: float) -> Tensor:
    centered = _float32(teacher_logits) - _float32(center)
    return ops.stop_gradient(ops.log_softmax(centered / temperature))


def _float32(values: Tensor) -> Tensor:
    return ops.cast(ops.convert_to_tensor(values), "float32")
