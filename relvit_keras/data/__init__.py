"""Tables, images, stored features and batches. Only `batches` needs TensorFlow."""

from typing import TYPE_CHECKING

from relvit_keras._lazy import lazy_exports

if TYPE_CHECKING:
    from relvit_keras.data.checks import require_trainable
    from relvit_keras.data.concepts import with_question_concepts
    from relvit_keras.data.features import store_features
    from relvit_keras.data.images import prepare_image
    from relvit_keras.data.pipeline import batches
    from relvit_keras.data.records import Table
    from relvit_keras.data.shapes import draw_question_scenes
    from relvit_keras.data.table import load_table
    from relvit_keras.data.views import make_views

__all__ = [
    "Table",
    "batches",
    "draw_question_scenes",
    "load_table",
    "make_views",
    "prepare_image",
    "require_trainable",
    "store_features",
    "with_question_concepts",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "Table": "records",
        "batches": "pipeline",
        "draw_question_scenes": "shapes",
        "load_table": "table",
        "make_views": "views",
        "prepare_image": "images",
        "require_trainable": "checks",
        "store_features": "features",
        "with_question_concepts": "concepts",
    },
)
