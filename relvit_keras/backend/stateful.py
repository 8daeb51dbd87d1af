"""The steps of the backends that change variables in place: TensorFlow and PyTorch."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Tensor
from relvit_keras.backend.base import Hooks, count_updates, keeping_apart


class StatefulSteps(Hooks):
    def train_step(self, data: Any) -> dict[str, Any]:
        before = count_updates(self.optimizer)
        step = self._train_apart if self._keeps_losses_apart() else super().train_step
        with self._stepping("train"):
            logs = step(data)
        self._after_update(ops.not_equal(count_updates(self.optimizer), before))
        return logs

    def test_step(self, data: Any) -> dict[str, Any]:
        with self._stepping("test"):
            return self._evaluation_logs(super().test_step(data))

    def _train_apart(self, data: Any) -> dict[str, Any]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)

        def forward() -> tuple[list[Tensor], Tensor]:
            outputs = self(x, training=True)
            with keeping_apart() as apart:
                loss = self.compute_loss(x, y, outputs, sample_weight, training=True)
            self._loss_tracker.update_state(loss, sample_weight=count_rows(data))
            return [self.optimizer.scale_loss(one) for one in (loss, *apart)], outputs

        return self.compute_metrics(x, y, self._descend(forward), sample_weight)

    def _descend(self, forward: Callable[[], tuple[list[Tensor], Tensor]]) -> Tensor:
        """Update by the `_joined` gradients of `forward`'s losses, and return its outputs."""
        raise NotImplementedError


def count_rows(data: Any) -> Tensor:
    return ops.shape(next(part for part in keras.tree.flatten(data) if part is not None))[0]
