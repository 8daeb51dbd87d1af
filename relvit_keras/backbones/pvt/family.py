"""PVTv2's row in the table of families. Importing this loads no backend."""

from typing import Any

from relvit_keras.backbones.family import Blocks, Config, Family
from relvit_keras.backbones.sources import strided
from relvit_keras.errors import InputError


class PVT(Family):
    name = "PVTv2"

    def token_shape(self, name: str, config: Config, image_size: int) -> tuple[int, int] | None:
        match config:
            case {"model_type": "pvt_v2", "hidden_sizes": [*widths]}:
                require_size(image_size)
                return strided(image_size, 2 ** (len(widths) + 1)) ** 2, widths[-1]
        return None

    def holds(self, extractor: Any) -> bool:
        from relvit_keras.backbones.pvt.model import PVTv2

        return isinstance(extractor, PVTv2)

    def block_groups(self, extractor: Any) -> Blocks:
        return extractor.block_groups()


def require_size(image_size: int) -> None:
    if image_size < 32:
        raise InputError(f"PVTv2 needs an image size of at least 32; got {image_size}")
