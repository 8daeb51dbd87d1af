"""The PyTorch backend."""

import math
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np
import torch
from keras import ops

from relvit_keras._typing import Tensor
from relvit_keras.backend import base
from relvit_keras.backend.base import (
    CommonModel,
    Gradients,
    Logs,
    Objective,
    Weights,
    as_train_step,
)


class BaseModel(CommonModel):
    train_step = as_train_step(CommonModel.train_step)

    def test_step(self, data: Any) -> Logs:
        with self._deferring_metrics("test"):
            return self._evaluation_logs(super().test_step(data))

    def make_train_function(self, force: bool = False) -> None:
        self._make_looped("train_function", super().make_train_function, force, _last)

    def make_test_function(self, force: bool = False) -> None:
        self._make_looped("test_function", super().make_test_function, force, _last)

    def make_predict_function(self, force: bool = False) -> None:
        self._make_looped("predict_function", super().make_predict_function, force, _joined)

    def _gradients(self, objective: Objective, split: Weights) -> tuple[Gradients, Gradients, Any]:
        outputs, cuts = [], []

        def apart(part: Callable[[], Tensor]) -> Tensor:
            """The gradient stops at its output, and is taken on from there afterwards."""
            if torch.compiler.is_compiling():  # A compiled graph can be gone back through once.
                torch._dynamo.graph_break()
            outputs.append(part())
            cuts.append(outputs[-1].detach().requires_grad_())
            return cuts[-1]

        loss, more = objective(apart)
        values = [weight.value for weight in self.trainable_weights]
        for value in values:
            value.grad = None
        if values:
            loss.backward()
        gradients = [value.grad for value in values]
        pairs = zip(outputs, cuts, strict=True)
        if not (reached := [(x, cut.grad) for x, cut in pairs if cut.grad is not None]):
            return gradients, [None] * len(split), more
        ends, upstream = zip(*reached, strict=True)
        sources = [weight.value for weight in split]
        return gradients, torch.autograd.grad(ends, sources, upstream, allow_unused=True), more

    def _on_each_replica(self, change: Callable[..., Any], *tensors: Any) -> None:
        with torch.no_grad():
            change(*tensors)

    def _make_looped(
        self, name: str, make: Callable[[bool], Any], force: bool, merge: Callable[[list[Any]], Any]
    ) -> None:
        """Keras refuses `steps_per_execution` on PyTorch. Looping keeps recipes portable."""
        if getattr(self, name) is not None and not force:
            return
        steps: int = self.steps_per_execution
        self.steps_per_execution: int = 1
        make(force)
        self.steps_per_execution = steps
        step = getattr(self, name)
        if steps > 1:
            setattr(self, name, lambda batches: merge([step([batch]) for batch in batches]))


def _last(results: list[Any]) -> Any:
    return results[-1]


def _joined(results: list[Any]) -> Any:
    return keras.tree.map_structure(lambda *parts: ops.concatenate(parts), *results)


class _StepSeeds(keras.callbacks.Callback):
    """Keras's dropout draws from PyTorch's own generator, which no checkpoint holds."""

    def __init__(self, seed: int, batches_done: int) -> None:
        super().__init__()
        self._seed, self._batches_done = seed, batches_done

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._first, self._batches_done = epoch * self.params["steps"] + self._batches_done, 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        step = self._first + batch
        torch.manual_seed(int(np.random.SeedSequence((self._seed, step)).generate_state(1)[0]))


def repeatable_draws(seed: int, batches_done: int) -> list[keras.callbacks.Callback]:
    return [_StepSeeds(seed, batches_done)]


class Devices(base.OneDevice):
    def gpu_generation(self) -> int:
        return torch.cuda.get_device_capability(device)[0] if (device := _gpu()) else 0


values_of = base.values_of
outside_trace = nullcontext


def depthwise_conv(x: Tensor, kernel: Tensor) -> Tensor:
    """On a view of the maps, which Keras's own would copy twice."""
    maps, filters = x.permute(0, 3, 1, 2), kernel.permute(2, 3, 0, 1)
    mixed = torch.nn.functional.conv2d(maps, filters, padding=1, groups=len(filters))
    return mixed.permute(0, 2, 3, 1)


def read_rows(variable: keras.Variable, indices: Tensor) -> Tensor:
    return variable.value.index_select(0, indices.long())


def read_cells(variable: keras.Variable, rows: Tensor, columns: Tensor) -> Tensor:
    return variable.value[rows.long(), columns.long()]


def write_rows(variable: keras.Variable, indices: Tensor, rows: Tensor) -> None:
    if isinstance(variable.value, torch.nn.Parameter):
        with torch.no_grad():
            variable.value.index_copy_(0, indices.long(), rows)
    else:  # In a stateless scope the value is the caller's tensor.
        variable.assign(variable.value.index_copy(0, indices.long(), rows))


def add_to_rows(variable: keras.Variable, indices: Tensor, rows: Tensor) -> None:
    with torch.no_grad():
        variable.value.index_add_(0, indices.long(), rows)


def move_towards(averages: Weights, weights: Weights, rate: Tensor) -> None:
    """In a few kernels, however many weights there are."""
    with torch.no_grad():
        own = [average.value for average in averages]
        gaps = torch._foreach_sub([weight.value for weight in weights], own)
        torch._foreach_mul_(gaps, rate)
        torch._foreach_add_(own, gaps)


def compiling_for_cpu() -> bool:
    return False


def _gpu() -> str | None:
    device = os.environ.get("KERAS_TORCH_DEVICE", "cuda")
    return device if device.startswith("cuda") and torch.cuda.is_available() else None


def free_gpu_memory() -> float:
    if not (device := _gpu()):
        return math.inf
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
