"""Backbones: models that map pixels to tokens."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relvit_keras.backbones.presets import from_preset
    from relvit_keras.models.backbone import Backbone

__all__ = ["Backbone", "from_preset"]


# Without lazy-loader, since PVTv2 must work where only Keras is installed.
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import relvit_keras.backbones.presets as presets

    return getattr(presets, name)


def __dir__() -> list[str]:
    return list(__all__)
