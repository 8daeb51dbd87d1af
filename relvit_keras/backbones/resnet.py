"""ResNet."""

import re
from collections import defaultdict
from typing import Any

from relvit_keras.backbones.family import Blocks, Config, HubFamily, Resizing
from relvit_keras.backbones.sources import strided
from relvit_keras.errors import InputError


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
