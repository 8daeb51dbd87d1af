"""The JAX backend, whose steps take the state and return the next one."""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import wraps
from itertools import chain
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils

from relvit_keras._typing import Tensor
from relvit_keras.backend import base
from relvit_keras.backend.base import (
    PADDING,
    CommonModel,
    Gradients,
    Logs,
    Objective,
    OneDevice,
    Weights,
)
from relvit_keras.choices import HOST_COUNT


def as_train_step(step: Callable[[Any, Any], Logs]) -> Callable[..., Any]:
    """The step reads and assigns variables in a scope that holds the state."""

    @wraps(step)
    def train_step(model: Any, state: Any, data: Any) -> tuple[Logs, Any]:
        variables = (
            model.trainable_variables,
            model.non_trainable_variables,
            model.optimizer.variables,
            model.metrics_variables,
        )
        mapping = zip(chain(*variables), chain(*state), strict=True)
        with keras.StatelessScope(mapping), model._deferring_metrics("train"):
            logs = step(model, data)
            return logs, tuple(map(_values, variables))

    vars(train_step)["__signature__"] = inspect.signature(train_step, follow_wrapped=False)
    return train_step


class BaseModel(CommonModel):
    train_step = as_train_step(CommonModel.train_step)

    def test_step(self, state: Any, data: Any) -> tuple[Logs, Any]:
        with self._deferring_metrics("test"):
            logs, state = super().test_step(state, _without_padding(data))
        return self._evaluation_logs(logs), state

    def predict_step(self, state: Any, data: Any) -> tuple[Any, Any]:
        return super().predict_step(state, _without_padding(data))

    def _gradients(self, objective: Objective, split: Weights) -> tuple[Gradients, Gradients, Any]:
        weights = self.trainable_weights
        changing = [*self.non_trainable_variables, *self.metrics_variables]
        state = [*changing, *self.optimizer.variables]

        def pure(values: list[Tensor], copies: list[Tensor]) -> tuple[Tensor, Any]:
            def apart(part: Callable[[], Tensor]) -> Tensor:
                """It reads copies of the weights, which get their own gradient."""
                with _scope([*weights, *state], zip(split, copies, strict=True)):
                    output, changed = part(), _values(changing)
                _assign(changing, changed)
                return output

            with _scope(state, zip(weights, values, strict=True)):
                loss, more = objective(apart)
                return loss, (more, _values(changing))

        differentiated = jax.grad(pure, argnums=(0, 1), has_aux=True)
        gradients, (more, changed) = differentiated(_values(weights), _values(split))
        _assign(changing, changed)
        return *gradients, more

    def _run_optimizer(self, gradients: Gradients) -> None:
        weights, state = self.trainable_weights, self.optimizer.variables
        values = self.optimizer.stateless_apply(_values(state), gradients, _values(weights))
        _assign([*weights, *state], chain(*values))

    def _call(self, x: Any, **options: Any) -> Any:
        return self.call(x, **options)


def _scope(kept: Weights, replaced: Iterable[tuple[Any, Tensor]]) -> keras.StatelessScope:
    """A scope hides the one around it, so it is told of the variables that stay as they are."""
    mapping = [*zip(kept, _values(kept), strict=True), *replaced]
    return keras.StatelessScope(mapping, collect_losses=True)


def _values(variables: Weights) -> list[Tensor]:
    return [variable.value for variable in variables]


def _assign(variables: Weights, values: Iterable[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


class Devices(OneDevice):
    """The step is written for the whole batch, and XLA shares it out."""

    @contextmanager
    def distribute(self) -> Iterator[None]:
        joins = HOST_COUNT in os.environ and not jax.distributed.is_initialized()
        if joins:
            keras.distribution.initialize()
        with keras.distribution.DataParallel(auto_shard_dataset=False).scope():
            yield
        if joins:  # Now, or the others would time out while the first goes on to score the run.
            jax.distributed.shutdown()

    def count(self) -> int:
        distribution = keras.distribution.distribution()
        return distribution.num_model_replicas if distribution else 1

    def process(self) -> int:
        return jax.process_index() if keras.distribution.distribution() else 0

    def shards(self) -> int:
        distribution = keras.distribution.distribution()
        return jax.process_count() if distribution and not distribution.auto_shard_dataset else 1

    def pads(self) -> bool:
        return self.count() > 1

    def gpu_generation(self) -> int:
        major = str(getattr(jax.local_devices()[0], "compute_capability", 0)).partition(".")[0]
        return int(major) if major.isdigit() else 0

    def is_faster_in_bfloat16(self) -> bool:
        """On a CPU, XLA multiplies in float32 whatever the processor has."""
        return bool(self.gpu_generation()) and super().is_faster_in_bfloat16()

    def from_all_hosts(self, number: int) -> list[int]:
        if keras.distribution.distribution() and jax.process_count() > 1:
            return multihost_utils.process_allgather(np.int32(number)).tolist()
        return [number]

    def local_predictor(self, model: keras.Model) -> Callable[[Any], Any]:
        if self.count() == 1:
            return model.predict_on_batch
        kinds = model.trainable_variables, model.non_trainable_variables
        state = [[variable.value.addressable_data(0) for variable in kind] for kind in kinds]
        call = jax.jit(lambda state, x: model.stateless_call(*state, x, training=False)[0])
        return lambda inputs: call(state, inputs)


outside_trace = nullcontext
values_of = base.values_of
depthwise_conv = base.depthwise_conv
move_towards = base.move_towards
repeatable_draws = base.repeatable_draws


def read_rows(variable: keras.Variable, indices: Tensor) -> Tensor:
    return variable.value[indices]


def read_cells(variable: keras.Variable, rows: Tensor, columns: Tensor) -> Tensor:
    return variable.value[rows, columns]


def write_rows(variable: keras.Variable, indices: Tensor, rows: Tensor) -> None:
    variable.assign(variable.value.at[indices].set(rows))


def add_to_rows(variable: keras.Variable, indices: Tensor, rows: Tensor) -> None:
    variable.assign(variable.value.at[indices].add(rows))


def compiling_for_cpu() -> bool:
    return jax.default_backend() == "cpu"


def free_gpu_memory() -> float:
    stats = jax.local_devices()[0].memory_stats() or {}  # A CPU keeps none.
    return (stats.get("bytes_limit") or math.inf) - stats.get("bytes_in_use", 0)


def _without_padding(data: Any) -> Any:
    inputs, *rest = keras.utils.unpack_x_y_sample_weight(data)
    if not isinstance(inputs, Mapping) or PADDING not in inputs:
        return data
    rows, width = inputs[PADDING].shape
    inputs = {key: value for key, value in inputs.items() if key != PADDING}
    return jax.tree.map(lambda part: part[: rows - (width - 1)], (inputs, *rest))
