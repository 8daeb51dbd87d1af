"""DINOv2, with or without registers."""

from typing import Any

from numpy.typing import NDArray

from relvit_keras.backbones.family import Blocks, Config, Resizing
from relvit_keras.backbones.positions import resize_positions
from relvit_keras.backbones.vit import ViT


class DINOv2(ViT):
    name, hub_class = "DINOv2", "DINOV2Backbone"

    def resizing(self, original: Any, config: Config, image_size: int) -> Resizing:
        changes = {
            # The table is resized here, once, and not by each backend at each load.
            "position_embedding_shape": (image_size, image_size),
            "use_mask_token": False,
        }
        return Resizing(changes, 1 + original.num_register_tokens, original.patch_size)

    def positions(self, original: Any, grid_side: int) -> NDArray[Any]:
        table = original.embeddings.position_embeddings.numpy()
        return resize_positions(table, grid_side, antialias=original.antialias_in_interpolation)

    def block_groups(self, extractor: Any) -> Blocks:
        groups = [[block] for block in extractor.encoder.layers]
        groups[-1].append(extractor.layernorm)
        return groups
