"""The Swin transformer."""

from typing import Any

from relvit_keras.backbones.family import Blocks, Config, HubFamily, Resizing
from relvit_keras.backbones.sources import require_multiple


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
