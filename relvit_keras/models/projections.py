"""The two ways to turn tokens into the distributions that RelViT's losses compare."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import keras
from keras import ops

from relvit_keras import backend
from relvit_keras._typing import Tensor
from relvit_keras.backend.base import accumulated_parts
from relvit_keras.errors import InputError
from relvit_keras.layers.parts import max_pool
from relvit_keras.losses import distillation
from relvit_keras.models.auxiliary import AuxiliaryTasks

_CENTER_MOMENTUM = 0.9
_SAMPLED_TOKENS = 1024
_NO_ENTRY = -1e4  # In place of a cosine, so that a softmax gives it nothing.
# The student's logits, the target's, and the target's centre.
_Compared = tuple[Tensor, Tensor, Tensor]


class Projection(ABC):
    """It lasts for one step, and has no variables of its own.

    Attributes:
        source: Of the targets whose losses are being computed: `"concept"` or `"view"`.
    """

    def __init__(self, auxiliary: AuxiliaryTasks) -> None:
        self._auxiliary = auxiliary
        self.source = auxiliary.terms[0][0]

    def global_loss(self, student_tokens: Tensor, target_tokens: Tensor) -> Tensor:
        logits = self._compared("global", student_tokens, target_tokens)
        return distillation.global_loss(*logits, **self._temperatures("global"))

    def local_loss(self, student_tokens: Tensor, target_tokens: Tensor) -> Tensor:
        tokens = student_tokens, target_tokens
        logits = self._compared("local", *tokens)
        return distillation.local_loss(*logits, *tokens, **self._temperatures("local"))

    @abstractmethod
    def _compared(self, scope: str, student: Tensor, target: Tensor) -> _Compared:
        """The logits are (B, D) in the global scope, and (B, N, D) in the local one."""

    def _temperatures(self, scope: str) -> dict[str, float]:
        known = self._auxiliary.temperatures
        return {"student_temperature": known[scope], "teacher_temperature": known["teacher"]}


class ThroughHeads(Projection):
    """The paper's: the logits come from a learned head, or from the teacher's average of it."""

    def __init__(self, auxiliary: AuxiliaryTasks, backbone: keras.Layer) -> None:
        super().__init__(auxiliary)
        self._backbone = backbone

    def _compared(self, scope: str, student: Tensor, target: Tensor) -> _Compared:
        auxiliary = self._auxiliary
        if scope not in auxiliary.heads:
            raise InputError(f"this model was made without the {scope} loss, and so lacks its head")
        center = auxiliary.centers[auxiliary.terms.index((self.source, scope))]
        return self._logits(scope, student), self._teacher_logits(scope, target), center

    def update_centers(
        self, targets: Mapping[str, Tensor], optimizer: keras.Optimizer | None
    ) -> None:
        """Move each loss's centre toward the mean of its teacher's logits, and log the entropy."""
        auxiliary, centers = self._auxiliary, self._auxiliary.centers
        logits = [self._teacher_logits(scope, targets[source]) for source, scope in auxiliary.terms]
        auxiliary.entropy_tracker.update_state(
            distillation.target_entropy(logits[0], centers[0], auxiliary.temperatures["teacher"])
        )
        # The batches that make one update move the centres as far as one batch would.
        momentum = _CENTER_MOMENTUM ** (1 / accumulated_parts(optimizer))

        def move(by_row: Tensor) -> None:  # (B, terms, C)
            gap = ops.stop_gradient(ops.subtract(ops.mean(by_row, axis=0), centers))
            centers.assign_add((1 - momentum) * gap)

        by_row = [x if x.ndim == 2 else ops.mean(x, axis=1) for x in logits]
        backend.devices.with_whole_batch(move, ops.stack(by_row, axis=1))

    def _logits(self, scope: str, tokens: Tensor) -> Tensor:
        features = max_pool(tokens) if scope == "global" else tokens
        return ops.cast(self._auxiliary.heads[scope](features), "float32")

    def _teacher_logits(self, scope: str, tokens: Tensor) -> Tensor:
        with self._auxiliary.as_teacher(self._backbone, self._auxiliary.heads[scope]):
            return self._logits(scope, tokens)


class ThroughDictionary(Projection):
    """Ours: the logits are cosines with what the dictionary held as the step began.

    Args:
        concepts: Each image's ids, padded with -1: (B, M).
    """

    def __init__(self, auxiliary: AuxiliaryTasks, concepts: Tensor) -> None:
        super().__init__(auxiliary)
        dictionary = auxiliary.dictionary
        is_filled = dictionary.is_filled()
        self._is_filled = ops.reshape(is_filled, (-1,))
        every = ops.arange(dictionary.num_concepts, dtype="int32")
        has = ops.any(ops.equal(ops.cast(concepts, "int32")[:, :, None], every), axis=1)
        self._positives = ops.reshape(has[:, :, None] & is_filled, (-1, self._is_filled.shape[0]))
        self._keys = {
            "global": _Keys(dictionary.pooled[:-1], self._is_filled),
            "local": _Keys(
                dictionary.sample_tokens(_SAMPLED_TOKENS), ops.ones((_SAMPLED_TOKENS,), "bool")
            ),
        }

    def global_loss(self, student_tokens: Tensor, target_tokens: Tensor) -> Tensor:
        if self.source == "view":
            return super().global_loss(student_tokens, target_tokens)
        logits, temperature = self._logits("global", student_tokens), self._auxiliary.temperatures
        return distillation.contrastive_loss(logits, self._positives, temperature["global"])

    def _compared(self, scope: str, student: Tensor, target: Tensor) -> _Compared:
        return self._logits(scope, student), self._logits(scope, target), 0.0

    def _logits(self, scope: str, tokens: Tensor) -> Tensor:
        if scope == "local":
            return self._keys[scope].cosines(tokens)
        return ops.where(self._is_filled, self._keys[scope].cosines(max_pool(tokens)), _NO_ENTRY)


class _Keys:
    """Vectors to compare others with, from the mean of those that count.

    A backbone's tokens share a large common part, which would make all cosines alike.
    """

    def __init__(self, vectors: Tensor, counts: Tensor) -> None:
        vectors, weights = ops.cast(vectors, "float32"), ops.cast(counts, "float32")
        self._mean = ops.matmul(weights, vectors) / ops.maximum(ops.sum(weights), 1.0)
        self._directions = self._centered(vectors)

    def cosines(self, vectors: Tensor) -> Tensor:
        """(..., C) -> (..., keys)."""
        return ops.matmul(self._centered(vectors), ops.transpose(self._directions))

    def _centered(self, vectors: Tensor) -> Tensor:
        centered = ops.cast(vectors, "float32") - self._mean
        # Not `ops.normalize`, whose gradient at 0 is NaN.
        return centered * ops.rsqrt(ops.sum(ops.square(centered), -1, keepdims=True) + 1e-12)
