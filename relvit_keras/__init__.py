"""Visual reasoning for Keras 3. Importing this loads no backend: names load on first use."""

import os
import platform
from importlib import import_module
from typing import TYPE_CHECKING, Any

from relvit_keras._lazy import naming_missing_packages
from relvit_keras._version import __version__ as __version__
from relvit_keras.errors import InputError

if TYPE_CHECKING:
    from relvit_keras import (
        backbones,
        data,
        language,
        layers,
        losses,
        metrics,
        models,
        recipes,
        report,
        serving,
        training,
    )
    from relvit_keras.runs.run import load_run
    from relvit_keras.saving import load_model
    from relvit_keras.training.launch import train

# TensorFlow reads this as it loads. Unasked, it leaves oneDNN off on older CPUs, where PVTv2's step
# then takes half as long again.
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

__all__ = [
    "InputError",
    "backbones",
    "data",
    "language",
    "layers",
    "load_model",
    "load_run",
    "losses",
    "metrics",
    "models",
    "recipes",
    "report",
    "serving",
    "train",
    "training",
]
_FUNCTIONS = {"load_model": "saving", "load_run": "runs.run", "train": "training.launch"}


# Without lazy-loader, since the layers and models must work where only Keras is installed.
@naming_missing_packages()
def __getattr__(name: str) -> Any:
    if name in _FUNCTIONS:
        return getattr(import_module(f"{__name__}.{_FUNCTIONS[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
