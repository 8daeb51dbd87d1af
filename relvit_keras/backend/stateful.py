"""The steps of the backends that change variables in place: TensorFlow and PyTorch."""

from typing import Any

import keras
from keras import ops


class StatefulSteps(keras.Model):
    def train_step(self, data: Any) -> dict[str, Any]:
        before = ops.copy(self.optimizer.iterations)
        logs = super().train_step(data)
        self._after_update(ops.not_equal(self.optimizer.iterations, before))
        return logs

    def test_step(self, data: Any) -> dict[str, Any]:
        return self._evaluation_logs(super().test_step(data))
