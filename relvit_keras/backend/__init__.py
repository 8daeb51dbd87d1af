"""All that differs between TensorFlow, JAX and PyTorch. Not public.

Each backend's module has the same names:

- `BaseModel`, the base of this package's models: see `base.CommonModel`.
- `as_train_step`, a decorator that gives a `train_step(self, data)` which assigns variables in
  place the form that Keras calls on this backend.
- `values_of(variable)`, as an array that is only to be read, and so need not be a copy.
- `read_rows(variable, indices)` and `write_rows(variable, indices, rows)`, which copy
  no other rows; and likewise `read_cells(variable, rows, columns)` and, within a step of
  `BaseModel`, `add_to_rows`.
- `free_gpu_memory()`, the bytes that new variables can still take. With no GPU there is no limit.
- `outside_trace()`, a context in which new variables get their values at once.
- `compiling_for_cpu()`, true while XLA is tracing for a CPU.
- `depthwise_conv(x, kernel)`, channels last, with "same" padding.
- `move_towards(averages, weights, rate)`, a step of a moving average.
- `repeatable_draws(seed, batches_done)`, the callbacks that let a resumed `fit` draw as an
  unbroken one would.
- `Devices`: see `base.OneDevice`.
"""

from importlib import import_module
from typing import Any

import keras

from relvit_keras.backend.base import OneDevice
from relvit_keras.choices import BACKENDS
from relvit_keras.errors import require_choice

require_choice("KERAS_BACKEND", keras.backend.backend(), BACKENDS)
_module = import_module(f"{__name__}.{keras.backend.backend()}")

BaseModel: Any = _module.BaseModel
as_train_step = _module.as_train_step
values_of = _module.values_of
read_rows = _module.read_rows
read_cells = _module.read_cells
write_rows = _module.write_rows
add_to_rows = _module.add_to_rows
free_gpu_memory = _module.free_gpu_memory
outside_trace = _module.outside_trace
compiling_for_cpu = _module.compiling_for_cpu
depthwise_conv = _module.depthwise_conv
move_towards = _module.move_towards
repeatable_draws = _module.repeatable_draws
devices: OneDevice = _module.Devices()
