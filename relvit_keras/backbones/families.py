"""The table of backbone families. Importing this loads no backend."""

from typing import Any

from relvit_keras.backbones import sources
from relvit_keras.backbones.architectures import ARCHITECTURES
from relvit_keras.backbones.cnn import TinyCNN
from relvit_keras.backbones.dinov2 import DINOv2
from relvit_keras.backbones.family import Config, Family
from relvit_keras.backbones.pvt.family import PVT
from relvit_keras.backbones.resnet import ResNet
from relvit_keras.backbones.siglip.family import SigLIP
from relvit_keras.backbones.swin import Swin
from relvit_keras.backbones.vit import ViT
from relvit_keras.jsonfile import read_json

# Swin stands before ViT, whose test of a configuration it would pass too.
FAMILIES: tuple[Family, ...] = (TinyCNN(), PVT(), Swin(), ViT(), DINOv2(), SigLIP(), ResNet())


def family_of(extractor: Any) -> Family | None:
    return next((family for family in FAMILIES if family.holds(extractor)), None)


def token_shape(name: str, image_size: int) -> tuple[int, int] | None:
    """(tokens, channels) for one image, or None where only building the model would tell.

    Raises `InputError` for a size that the backbone can't take.
    """
    config = _config(name)
    shapes = (family.token_shape(name, config, image_size) for family in FAMILIES)
    return next(filter(None, shapes), None)


def separable_blocks(name: str) -> int:
    """How many blocks it has, if the output of its first ones can be stored; else 0."""
    config = _config(name)
    return max(family.separable_blocks(config) for family in FAMILIES)


def _config(name: str) -> Config:
    if name in sources.PVT_SIZES:
        return {"model_type": "pvt_v2", "hidden_sizes": sources.PVT_SIZES[name]["widths"]}
    if name in ARCHITECTURES or name in sources.UNTRAINED:
        return ARCHITECTURES.get(name, {})
    folder = sources.local_copy(name, with_weights=False)
    return read_json(folder / "config.json") if folder.is_dir() else {}
