"""Which of a backbone's blocks train."""

import keras

from relvit_keras.backbones.families import family_of
from relvit_keras.backend.internals import all_layers
from relvit_keras.errors import InputError
from relvit_keras.models.backbone import Backbone


def freeze(backbone: Backbone, name: str, trainable_blocks: int | None) -> None:
    """All but so many of the last blocks."""
    if trainable_blocks is not None and trainable_blocks < 0:
        raise InputError(f"trainable_blocks must be 0 or more; got {trainable_blocks}")
    if trainable_blocks == 0:
        backbone.trainable = False
    elif trainable_blocks is not None:
        if name.endswith(".keras") or not (blocks := _blocks(backbone)):
            raise InputError(
                f"{name}: its blocks are unknown. Freeze layers before saving it, and leave "
                "trainable_blocks out"
            )
        if trainable_blocks <= len(blocks):
            _train_only(backbone.extractor, set().union(*blocks[-trainable_blocks:]))


def count_trainable_blocks(backbone: keras.Layer, claimed: int | None) -> int | None:
    """The `trainable_blocks` that describes a backbone: `claimed`, unless that is plainly wrong."""
    trainable = set(map(id, backbone.trainable_weights))
    if not trainable:
        return 0
    if not (blocks := _blocks(backbone)):
        is_partly_frozen = any(
            layer.weights and not layer.trainable for layer in all_layers(backbone)
        )
        return (claimed or None) if is_partly_frozen else None
    count = sum(not trainable.isdisjoint(block) for block in blocks)
    if count < len(blocks):
        return count or None
    if claimed and claimed >= count:
        return claimed
    in_blocks = set().union(*blocks)
    stem = set(map(id, backbone.weights)) - in_blocks
    return count if stem and trainable <= in_blocks else None


def _blocks(backbone: keras.Layer) -> list[set[int]]:
    """The ids of each block's weights, if its family is known."""
    extractor = backbone.extractor if isinstance(backbone, Backbone) else backbone
    groups = family.block_groups(extractor) if (family := family_of(extractor)) else []
    return [{id(weight) for layer in group for weight in layer.weights} for group in groups]


def _train_only(extractor: keras.Model, kept: set[int]) -> None:
    # Layers that hold a trainable block stay trainable, or Keras would hide that block's weights.
    for layer in all_layers(extractor):
        if layer.weights and kept.isdisjoint(map(id, layer.weights)):
            layer.trainable = False
