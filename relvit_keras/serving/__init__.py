"""SavedModels for TF Serving, and a client for the server."""

from typing import TYPE_CHECKING

from relvit_keras._lazy import lazy_exports

if TYPE_CHECKING:
    from relvit_keras.serving.client import Client
    from relvit_keras.serving.exporting import export
    from relvit_keras.serving.protocol import ServingError

__all__ = ["Client", "ServingError", "export"]
__getattr__ = lazy_exports(
    __name__, {"Client": "client", "ServingError": "protocol", "export": "exporting"}
)
