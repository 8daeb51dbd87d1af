"""The JAX backend, whose steps take the state and return the next one."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import jax
import keras
from keras import ops

from relvit_keras._typing import Tensor


class Steps(keras.Model):
    def train_step(self, state: Any, data: Any) -> tuple[dict[str, Any], Any]:
        before = self._count_updates(state[2])
        logs, (trainable, non_trainable, optimizer, metrics) = super().train_step(state, data)
        updated = self._count_updates(optimizer) != before

        mapping = [
            *zip(self.trainable_variables, trainable, strict=True),
            *zip(self.non_trainable_variables, non_trainable, strict=True),
        ]
        with keras.StatelessScope(mapping) as scope:
            self._after_update(updated)
        non_trainable = [scope.get_current_value(v) for v in self.non_trainable_variables]
        return logs, (trainable, non_trainable, optimizer, metrics)

    def test_step(self, state: Any, data: Any) -> tuple[dict[str, Any], Any]:
        logs, state = super().test_step(state, data)
        return self._evaluation_logs(logs), state

    def _count_updates(self, optimizer_state: Sequence[Tensor]) -> Tensor:
        with keras.StatelessScope(zip(self.optimizer.variables, optimizer_state, strict=True)):
            return ops.convert_to_tensor(self.optimizer.iterations)


outside_trace = nullcontext


def read_rows(variable: keras.Variable, indices: Tensor) -> Tensor:
    return variable.value[indices]


def write_rows(variable: keras.Variable, indices: Tensor, rows: Tensor) -> None:
    variable.assign(variable.value.at[indices].set(rows))


def compiling_for_cpu() -> bool:
    return jax.default_backend() == "cpu"
