"""Backbones: models that map pixels to tokens, and pretrained text encoders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from relvit_keras._lazy import naming_missing_packages

if TYPE_CHECKING:
    from relvit_keras.backbones.presets import from_preset
    from relvit_keras.backbones.siglip.labels import embed_labels
    from relvit_keras.backbones.text import text_encoder
    from relvit_keras.models.backbone import Backbone

__all__ = ["Backbone", "embed_labels", "from_preset", "text_encoder"]
_HOMES = {
    "Backbone": "presets",
    "embed_labels": "siglip.labels",
    "from_preset": "presets",
    "text_encoder": "text",
}


# Without lazy-loader, since PVTv2 must work where only Keras is installed.
@naming_missing_packages()
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
