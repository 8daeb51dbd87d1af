"""The table of backbone families, and those too short for a file. This loads no backend."""

import re
from collections import defaultdict
from typing import Any

from relvit_keras.backbones.family import Blocks, Config, Family, HubFamily, Resizing
from relvit_keras.backbones.siglip import SigLIP
from relvit_keras.backbones.sources import (
    ARCHITECTURES,
    PVT_SIZES,
    UNTRAINED,
    USUAL_SIZE,
    local_copy,
    require_multiple,
    strided,
)
from relvit_keras.backbones.timm_vit import translated_config
from relvit_keras.backbones.vit import DINOv2, ViT
from relvit_keras.errors import InputError
from relvit_keras.files import read_json

_TINY_CNN_WIDTHS = (16, 32, 64)


class TinyCNN(Family):
    name = "tiny_cnn"

    def token_shape(self, name: str, config: Config, image_size: int) -> tuple[int, int] | None:
        shape = strided(image_size, 2 ** len(_TINY_CNN_WIDTHS)) ** 2, _TINY_CNN_WIDTHS[-1]
        return shape if name == self.name else None

    def holds(self, extractor: Any) -> bool:
        return bool(extractor.name == self.name)

    def block_groups(self, extractor: Any) -> Blocks:
        return [
            [extractor.get_layer(f"{kind}_{index}") for kind in ("conv", "norm")]
            for index in range(len(_TINY_CNN_WIDTHS))
        ]


def tiny_cnn(dtype: Any = None) -> Any:
    """Three blocks of a stride-2 convolution, batch norm and ReLU."""
    import keras
    from keras import layers

    x = images = keras.Input((None, None, 3))
    for index, width in enumerate(_TINY_CNN_WIDTHS):
        x = layers.Conv2D(width, 3, 2, "same", use_bias=False, dtype=dtype, name=f"conv_{index}")(x)
        x = layers.BatchNormalization(momentum=0.9, dtype=dtype, name=f"norm_{index}")(x)
        x = layers.ReLU(dtype=dtype, name=f"relu_{index}")(x)
    model = keras.Model(images, x, name="tiny_cnn")
    model.dtype_policy = model.layers[-1].dtype_policy
    return model


class PVT(Family):
    name = "PVTv2"

    def token_shape(self, name: str, config: Config, image_size: int) -> tuple[int, int] | None:
        match config:
            case {"model_type": "pvt_v2", "hidden_sizes": [*widths]}:
                require_pvt_size(image_size)
                return strided(image_size, 2 ** (len(widths) + 1)) ** 2, widths[-1]
        return None

    def holds(self, extractor: Any) -> bool:
        from relvit_keras.models.pvt import PVTv2

        return isinstance(extractor, PVTv2)

    def block_groups(self, extractor: Any) -> Blocks:
        return extractor.block_groups()


def require_pvt_size(image_size: int) -> None:
    if image_size < 32:
        raise InputError(f"PVTv2 needs an image size of at least 32; got {image_size}")


class Swin(HubFamily):
    name, hub_class = "Swin", "SwinTransformerBackbone"

    def token_shape(self, name: str, config: Config, image_size: int) -> tuple[int, int] | None:
        match config:
            case {"model_type": "swin", "embed_dim": int(width), "depths": [*depths]}:
                growth = 2 ** (len(depths) - 1)
                stride = config["patch_size"] * growth
                require_multiple(name, image_size, stride * config["window_size"])
                return (image_size // stride) ** 2, width * growth
        return None

    def own_size(self, config: Config) -> int | None:
        return config.get("image_size") if config.get("model_type") == "swin" else None

    def resizing(self, original: Any, config: Config, image_size: int) -> Resizing:
        # KerasHub shifts a grid before padding it, which is only right if it needs no padding.
        stride = original.patch_size * 2 ** (len(original.depths) - 1)
        return Resizing({}, multiple=stride * original.window_size)

    def block_groups(self, extractor: Any) -> Blocks:
        groups: Blocks = []
        entry: list[Any] = []
        for stage in extractor.stages:
            first, *rest = stage.blocks
            groups += [[*entry, first], *([block] for block in rest)]
            entry = [stage.downsample]
        groups[-1].append(extractor.norm)
        return groups


class ResNet(HubFamily):
    name, hub_class = "ResNet", "ResNetBackbone"

    def token_shape(self, name: str, config: Config, image_size: int) -> tuple[int, int] | None:
        match config:
            case {"architecture": str(kind), "num_features": int(width)}:
                return (strided(image_size, 32) ** 2, width) if kind.startswith("resnet") else None
        return None

    def resizing(self, original: Any, config: Config, image_size: int) -> Resizing:
        return Resizing({"image_shape": (None, None, 3)})

    def block_groups(self, extractor: Any) -> Blocks:
        by_block = defaultdict(list)
        for layer in extractor.layers:
            if match := re.match(r"stack\d+_block\d+", layer.name):
                by_block[match[0]].append(layer)
        groups = list(by_block.values())
        groups[-1] += [layer for layer in extractor.layers if layer.name == "post_bn"]
        return groups


def first_stages(name: str, whole: Any, count: int) -> Any:
    """A ResNet that ends after so many stages, with the same weights."""
    if not ResNet().holds(whole) or count > len(whole.stackwise_num_blocks):
        raise InputError(f"only a ResNet is cut to its stages, and {name} has no stage {count}")
    if whole.use_pre_activation:
        raise InputError(f"{name} normalises after its last stage, so it can't be cut short")
    config = whole.get_config() | {"dtype": whole.dtype_policy}
    config |= {key: sizes[:count] for key, sizes in config.items() if key.startswith("stackwise")}
    extractor = type(whole).from_config(config)
    for layer in extractor.layers:
        if layer.weights:
            layer.set_weights(whole.get_layer(layer.name).get_weights())
    return extractor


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


def own_image_size(name: str) -> int | None:
    """The one that a checkpoint trained at, if it is made for that size alone."""
    config = _config(name)
    return next(filter(None, (family.own_size(config) for family in FAMILIES)), None)


def default_image_size(name: str) -> int:
    return own_image_size(name) or USUAL_SIZE


def separable_blocks(name: str) -> int:
    """How many blocks it has, if the output of its first ones can be stored; else 0."""
    config = _config(name)
    return max(family.separable_blocks(config) for family in FAMILIES)


def _config(name: str) -> Config:
    if name in PVT_SIZES:
        return {"model_type": "pvt_v2", "hidden_sizes": PVT_SIZES[name]["widths"]}
    if name in ARCHITECTURES or name in UNTRAINED:
        return ARCHITECTURES.get(name, {})
    folder = local_copy(name, with_weights=False)
    return translated_config(name, read_json(folder / "config.json")) if folder.is_dir() else {}
