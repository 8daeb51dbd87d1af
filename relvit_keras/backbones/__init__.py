"""Backbones: models that map pixels to tokens."""

from typing import TYPE_CHECKING

from relvit_keras._lazy import lazy_exports

if TYPE_CHECKING:
    from relvit_keras.backbones.adapter import Backbone
    from relvit_keras.backbones.presets import from_preset

__all__ = ["Backbone", "from_preset"]
__getattr__ = lazy_exports(__name__, {"Backbone": "adapter", "from_preset": "presets"})
