"""All that differs between TensorFlow, JAX and PyTorch. Not public.

Each backend's module has the same three names:

- `Steps`, a `keras.Model` whose train step calls `_after_update(updated)` once the optimizer
  has run, where `updated` says whether it moved the weights.
- `write_rows(variable, indices, rows)`, which overwrites rows without copying the others.
- `compiling_for_cpu()`, true while XLA is tracing for a CPU.
"""

import keras

if keras.backend.backend() == "tensorflow":
    from relvit_keras.backend.tensorflow import Steps, compiling_for_cpu, write_rows
elif keras.backend.backend() == "jax":
    from relvit_keras.backend.jax import (  # type: ignore[assignment]
        Steps,
        compiling_for_cpu,
        write_rows,
    )
elif keras.backend.backend() == "torch":
    from relvit_keras.backend.torch import (  # type: ignore[assignment]
        Steps,
        compiling_for_cpu,
        write_rows,
    )
else:
    raise ImportError(
        f"relvit_keras runs on tensorflow, jax or torch; KERAS_BACKEND is {keras.backend.backend()}"
    )

__all__ = ["Steps", "compiling_for_cpu", "write_rows"]
