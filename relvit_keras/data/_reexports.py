"""Public names of `rk.data` that are defined in the folders above it."""

from relvit_keras.datasets.benchmark import Benchmark
from relvit_keras.datasets.clevr import load_cogent
from relvit_keras.datasets.generated.grids import GridQuestions, draw_grid_questions
from relvit_keras.datasets.generated.scenes import draw_scenes
from relvit_keras.datasets.generated.shapes import draw_question_scenes
from relvit_keras.datasets.gqa import load_gqa
from relvit_keras.datasets.hico import load_hico
from relvit_keras.datasets.vqa import load_vqa, load_vqa_cp
from relvit_keras.tasks.batches import batches
from relvit_keras.tasks.concepts import with_question_concepts
from relvit_keras.tasks.tables import systematic_split

__all__ = [
    "Benchmark",
    "GridQuestions",
    "batches",
    "draw_grid_questions",
    "draw_question_scenes",
    "draw_scenes",
    "load_cogent",
    "load_gqa",
    "load_hico",
    "load_vqa",
    "load_vqa_cp",
    "systematic_split",
    "with_question_concepts",
]
