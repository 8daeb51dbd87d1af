"""Public names of `rk.metrics` that are defined beside their benchmarks."""

from relvit_keras.datasets.clevr import score_clevr
from relvit_keras.datasets.gqa import score_gqa
from relvit_keras.datasets.hico import score_hico
from relvit_keras.datasets.vqa import score_vqa

__all__ = ["score_clevr", "score_gqa", "score_hico", "score_vqa"]
