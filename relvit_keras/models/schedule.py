"""What fits the paper's projection heads to a short run, and what watches their teacher."""

import logging
import math
from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Tensor
from relvit_keras.backend.base import Gradients, accumulated_parts
from relvit_keras.choices import PROJECTIONS, USUAL_UPDATES

_log = logging.getLogger(__name__)
_WARM_UP = 0.15  # Of the run's updates.
_MOST_OF_TASK = 0.1  # Of the norm of the task's gradient.
_TEACHER_MEMORY = 0.1  # Of the run's updates.
_LEAST_MOMENTUM = 0.9
_UNIFORM = 0.97  # Of a uniform target's entropy.


class AdaptiveSchedule(keras.layers.Layer):
    """Counts the updates, and from them decides how far the auxiliary losses reach.

    The projection heads start random, and at first their gradient on the backbone is noise, many
    times the size of the task's.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        options = {"shape": (), "trainable": False, "autocast": False}
        usual = keras.initializers.Constant(USUAL_UPDATES)
        self.planned = self.add_weight(initializer=usual, name="planned_updates", **options)
        self.done = self.add_weight(initializer="zeros", name="updates", **options)
        self.built = True

    def count(self, updated: Tensor) -> None:
        self.done.assign_add(ops.cast(updated, "float32"))

    def momentum(self) -> Tensor:
        fitted = 1 - 1 / ops.multiply(self.planned, _TEACHER_MEMORY)
        return ops.clip(fitted, _LEAST_MOMENTUM, PROJECTIONS["mlp"].momentum)

    def hold_down(self, auxiliary: Gradients, task: Gradients) -> Gradients:
        """What is let through of the auxiliary losses' gradient on the backbone, by the task's."""
        is_warm = ops.greater_equal(self.done, ops.multiply(self.planned, _WARM_UP))
        limit = ops.cast(is_warm, "float32") * _MOST_OF_TASK * _norm(task)
        scale = ops.minimum(1.0, limit / ops.maximum(_norm(auxiliary), 1e-30))
        return [None if g is None else ops.multiply(g, ops.cast(scale, g.dtype)) for g in auxiliary]


class Planner(keras.callbacks.Callback):
    """Tells the schedule how long `fit` will run, if `fit` knows."""

    def __init__(self, schedule: AdaptiveSchedule) -> None:
        super().__init__()
        self._schedule = schedule

    def on_train_begin(self, logs: Any = None) -> None:
        if batches := (self.params["steps"] or 0) * self.params["epochs"]:
            self._schedule.planned.assign(batches / accumulated_parts(self.model.optimizer))


class TeacherWatch(keras.callbacks.Callback):
    """Warns, once, after an epoch whose targets were all but uniform."""

    _has_warned = False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        entropy, channels = logs.get("teacher_entropy", 0), self.model.auxiliary.centers.shape[1]
        if entropy > _UNIFORM * math.log(channels) and not self._has_warned:
            self._has_warned = True
            _log.warning(
                f"The teacher's targets were nearly uniform in epoch {epoch + 1}, so the auxiliary "
                f"losses teach little: teacher_entropy is {entropy:.2f}, of at most "
                f"{math.log(channels):.2f}. If it stays so, lower the teacher's temperature "
                "(--teacher-temperature), or train without them (--aux none)"
            )


def _norm(gradients: Gradients) -> Tensor:
    squares = (ops.sum(ops.square(ops.cast(g, "float32"))) for g in gradients if g is not None)
    return ops.sqrt(sum(squares, ops.zeros((), "float32")))
