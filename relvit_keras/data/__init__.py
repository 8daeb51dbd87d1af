"""Tables, images and batches. Only `batches` needs TensorFlow."""

from typing import TYPE_CHECKING

from relvit_keras._lazy import lazy_exports

if TYPE_CHECKING:
    from relvit_keras.data.checks import require_trainable
    from relvit_keras.data.images import prepare_image
    from relvit_keras.data.pipeline import batches
    from relvit_keras.data.records import Table
    from relvit_keras.data.table import load_table
    from relvit_keras.data.views import make_views

__all__ = ["Table", "batches", "load_table", "make_views", "prepare_image", "require_trainable"]
__getattr__ = lazy_exports(
    __name__,
    {
        "Table": "records",
        "batches": "pipeline",
        "load_table": "table",
        "make_views": "views",
        "prepare_image": "images",
        "require_trainable": "checks",
    },
)
