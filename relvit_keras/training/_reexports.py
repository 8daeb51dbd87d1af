"""Public names of `rk.training` that are defined in other folders."""

from relvit_keras.runs.run import Run
from relvit_keras.settings import Settings

__all__ = ["Run", "Settings"]
