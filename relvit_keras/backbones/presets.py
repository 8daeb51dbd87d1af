"""A backbone from its name, with the blocks that are not to train frozen."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import keras

from relvit_keras._lazy import naming_missing_packages
from relvit_keras.backbones import families, pvt_weights, siglip_vision, sources
from relvit_keras.backbones.siglip import is_siglip
from relvit_keras.backend.internals import all_layers
from relvit_keras.errors import InputError, require_boolean, require_positive
from relvit_keras.files import read_json
from relvit_keras.models.backbone import Backbone
from relvit_keras.models.pvt import PVTv2
from relvit_keras.models.wrapping import open_model

_PVT_FILES = (".pth", ".safetensors")


@naming_missing_packages()
def from_preset(
    name: str | os.PathLike[str],
    image_size: int | None = None,
    trainable_blocks: int | None = None,
    *,
    load_weights: bool = True,
    stages: int | None = None,
    dtype: Any = None,
) -> Backbone:
    """Build a backbone that takes pixels from 0 to 255 and returns patch tokens, (B, N, C).

    Args:
        name: One of
            - `"hf://ORG/MODEL"` or a local folder, with a PVTv2, ViT, DINOv2, Swin or SigLIP in
              the `transformers` format, or a ViT, DeiT or ResNet in timm's;
            - a KerasHub preset of a ViT, DINOv2, Swin or ResNet;
            - `"pvt_v2_b0"` to `"pvt_v2_b5"`, short for `"hf://OpenGVLab/pvt_v2_b0"` and so on;
            - one of the PVTv2 authors' `.pth` files, which needs PyTorch to read;
            - a `.keras` file of any feature extractor that takes pixels from 0 to 255;
            - `"tiny"`, a small untrained PVTv2, or `"tiny_cnn"`, three untrained convolutions.
        image_size: The side of the square images, in pixels. By default, the size that a SigLIP,
            ViT or Swin trained at, and 224 for KerasHub's presets and any other backbone.
            PVTv2 and ResNet also accept other sizes once they are built.
        trainable_blocks: How many of the last blocks to train. The rest are frozen, so 0 freezes
            the whole backbone. With None, or more than there are blocks, everything trains.
        load_weights: Whether to load the pretrained weights. With False they stay random, and the
            names that `docs/backbones.md` lists need no download. Any other checkpoint still needs
            its configuration.
        stages: Keep only this many of a ResNet's four stages. 3 ends at "conv4".
        dtype: A Keras dtype policy. By default, the global one.

    Example:

    >>> backbone = from_preset("tiny", image_size=64)
    >>> tuple(backbone(ops.zeros((1, 64, 64, 3))).shape)
    (1, 16, 64)
    """
    name = os.fspath(name)
    require_positive(image_size=image_size, stages=stages)
    require_boolean(load_weights=load_weights)
    image_size = image_size or families.default_image_size(name)
    backbone = _load(name, image_size, load_weights, dtype)
    if stages:
        extractor = families.first_stages(name, backbone.extractor, stages)
        backbone = Backbone(extractor, backbone.mean, backbone.std, 0, image_size)
    backbone._source = name
    freeze(backbone, name, trainable_blocks)
    return backbone


def freeze(backbone: Backbone, name: str, trainable_blocks: int | None) -> None:
    """Freeze all but the last `trainable_blocks` blocks. None freezes nothing."""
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
    groups = family.block_groups(extractor) if (family := families.family_of(extractor)) else []
    return [{id(weight) for layer in group for weight in layer.weights} for group in groups]


def _train_only(extractor: keras.Model, kept: set[int]) -> None:
    # Layers that hold a trainable block stay trainable, or Keras would hide that block's weights.
    for layer in all_layers(extractor):
        if layer.weights and kept.isdisjoint(map(id, layer.weights)):
            layer.trainable = False


def _load(name: str, image_size: int, load_weights: bool, dtype: Any) -> Backbone:
    if name == "tiny_cnn":
        return Backbone(families.tiny_cnn(dtype), *sources.IMAGENET, image_size=image_size)
    if name in sources.PVT_SIZES:
        if name == "tiny" or not load_weights:
            return _pvt(sources.PVT_SIZES[name], sources.IMAGENET, image_size, dtype)
        name = sources.canonical(name)

    if name in sources.ARCHITECTURES and not load_weights:
        with TemporaryDirectory() as folder:  # KerasHub converts only what is in a folder.
            Path(folder, "config.json").write_text(json.dumps(sources.ARCHITECTURES[name]))
            return _from_files(name, Path(folder), image_size, False, dtype)
    return _from_files(
        name, sources.local_copy(name, load_weights), image_size, load_weights, dtype
    )


def _from_files(name: str, path: Path, image_size: int, load_weights: bool, dtype: Any) -> Backbone:
    if path.is_file() and path.suffix == ".keras":
        return _saved_extractor(path, image_size, dtype)
    if path.is_file() and path.suffix in _PVT_FILES:
        weights = pvt_weights.read_weights(path)
        sizes = sources.PVT_SIZES["pvt_v2_b2"] | pvt_weights.architecture_of(weights, path)
        backbone = _pvt(sizes, sources.IMAGENET, image_size, dtype)
        if load_weights:
            pvt_weights.load_weights(backbone.extractor, weights, path)
        return backbone
    if path.is_dir():
        config = read_json(path / "config.json")
        if config.get("model_type") == "pvt_v2":
            return _transformers_pvt(path, config, image_size, load_weights, dtype)
        if is_siglip(config):
            return siglip_vision.load(name, path, config, image_size, load_weights, dtype)

    from relvit_keras.backbones import hub

    if not path.is_dir() and not hub.is_preset_name(name):
        raise InputError(
            f"{name}: no such backbone. Give hf://ORG/MODEL, a folder, a .keras or .pth file, a "
            f"KerasHub preset, or one of {', '.join(sources.PVT_SIZES)}, tiny_cnn"
        )
    return hub.load(name, path if path.is_dir() else None, image_size, load_weights, dtype)


def _saved_extractor(path: Path, image_size: int, dtype: Any) -> Backbone:
    try:
        # This deviation undoes the division by 255.
        backbone = Backbone(
            open_model(path, None, compile=False), std=[1 / 255] * 3, image_size=image_size
        )
        backbone(keras.KerasTensor((None, image_size, image_size, 3)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: not a backbone for {image_size} px images: {error}") from error
    if dtype and keras.dtype_policies.get(dtype).name != backbone.dtype_policy.name:
        raise InputError(
            f"{path} keeps the dtype it was saved with, {backbone.dtype_policy.name}, not {dtype}"
        )
    return backbone


def _pvt(
    sizes: dict[str, Any], normalization: Sequence[Any], image_size: int, dtype: Any
) -> Backbone:
    families.require_pvt_size(image_size)
    mean, std = normalization
    return Backbone(PVTv2(**sizes, dtype=dtype, name="pvt_v2"), mean, std, image_size=image_size)


def _transformers_pvt(
    folder: Path, config: dict[str, Any], image_size: int, load_weights: bool, dtype: Any
) -> Backbone:
    stages = len(config["depths"])
    usual = {
        "linear_attention": False,
        "hidden_act": "gelu",
        "strides": [4] + [2] * (stages - 1),
        "patch_sizes": [7] + [3] * (stages - 1),
    }
    for key, value in usual.items():
        if config.get(key, value) != value:
            raise InputError(f"{folder / 'config.json'}: only {key} = {value} is supported")
    sizes = {
        "widths": config["hidden_sizes"],
        "depths": config["depths"],
        "heads": config["num_attention_heads"],
        "reductions": config["sr_ratios"],
        "expansions": config["mlp_ratios"],
        "epsilon": config["layer_norm_eps"],
        "conv_epsilon": config["layer_norm_eps"],
    }
    backbone = _pvt(sizes, sources.normalization(folder, config), image_size, dtype)
    if load_weights:
        path = folder / "model.safetensors"
        if not path.exists():
            raise InputError(f"{path}: no such file")
        pvt_weights.load_weights(backbone.extractor, pvt_weights.read_weights(path), path)
    return backbone
