"""Training on several devices."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import keras

from relvit_keras import backend
from relvit_keras.choices import HOST_COUNT
from relvit_keras.errors import InputError

_log = logging.getLogger(__name__)


@contextmanager
def distribute() -> Iterator[bool]:
    """Split each batch across all devices. Use it in a `with` block.

    Build the model, make its batches and call `fit` inside the block.

    It is `MirroredStrategy` on TensorFlow, and `DataParallel` on JAX, which can also span hosts:
    see `docs/performance.md`.

    Yields:
        Whether this is the first process, the only one that should write results.
    """
    if int(os.environ.get(HOST_COUNT) or 1) > 1 and keras.backend.backend() == "tensorflow":
        raise InputError(
            f"{HOST_COUNT} asks for several hosts, and Keras's fit can't span them on TensorFlow. "
            "Use JAX"
        )
    with backend.devices.distribute():
        count = backend.devices.count()
        _log.info(f"Training on {count} device{'s' * (count > 1)}.")
        yield backend.devices.process() == 0
