"""Loading the backend quickly and quietly, at whatever point a command first needs it."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from tempfile import TemporaryFile
from typing import Any

from relvit_keras.cache import cache_path
from relvit_keras.choices import BACKENDS
from relvit_keras.errors import InputError, require_choice

_LARGE = (*BACKENDS, "keras", "keras_hub")
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000  # Tracing makes millions of objects, and keeps most.
_COMPILED_BYTES = 2**31


def choose_backend(flag: str | None) -> None:
    name = flag or os.environ.get("KERAS_BACKEND") or "tensorflow"
    require_choice("KERAS_BACKEND", name, BACKENDS)
    if find_spec(name) is None:
        raise InputError(f"the {name} backend is not installed: pip install {name}")
    os.environ["KERAS_BACKEND"] = name
    # TensorFlow's notes on start-up, retracing and its session API would bury the command's own.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    if name == "jax" and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_path("compiled"))
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_COMPILED_BYTES))


@contextmanager
def quick_imports() -> Iterator[None]:
    """Python's collector takes a third of a backend's import, and finds nothing to collect."""
    thresholds, finder = gc.get_threshold(), _QuietFinder()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        gc.set_threshold(*thresholds)


class _QuietFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _LARGE else None
        if not (spec and spec.loader):
            return None
        spec.loader.exec_module = _quietly()(spec.loader.exec_module)
        return spec


@contextmanager
def _quietly() -> Iterator[None]:
    """TensorFlow prints some lines before it reads its own setting for them."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "3":  # The user wants to see them.
        yield
        return
    errors = os.dup(2)
    with TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(errors, held.read())  # It may say why.
            raise
        finally:
            os.dup2(errors, 2)
            os.close(errors)
    gc.freeze()
