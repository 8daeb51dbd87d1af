"""The table of benchmarks: each name of `relvit score`, and the module that has its `SCORER`."""

from importlib import import_module

from relvit_keras.datasets.scorer import Scorer
from relvit_keras.errors import require_choice

BENCHMARKS = {
    "hico": "relvit_keras.datasets.hico",
    "gqa": "relvit_keras.datasets.gqa",
    "vqa": "relvit_keras.datasets.vqa",
    "clevr": "relvit_keras.datasets.clevr",
}
SCORERS = tuple(BENCHMARKS)


def scorer_of(name: str) -> Scorer:
    require_choice("the benchmark", name, SCORERS)
    return import_module(BENCHMARKS[name]).SCORER
