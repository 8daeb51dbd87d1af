"""SigLIP's image tower, as a backbone."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import keras
import numpy as np

from relvit_keras.backbones import sources
from relvit_keras.backbones.family import Config
from relvit_keras.backbones.positions import bilinear, resize_positions
from relvit_keras.backbones.siglip import Checkpoint, grid_side, tower_arguments, tower_config
from relvit_keras.backend.internals import skipping_random_kernels
from relvit_keras.models.backbone import Backbone
from relvit_keras.models.transformer import SigLIPTokens


def load(
    name: str, folder: Path, config: Config, image_size: int, load_weights: bool, dtype: Any
) -> Backbone:
    from keras_hub.models import SigLIPVisionEncoder

    sizes = tower_config(config, "vision")
    side = grid_side(name, sizes, image_size)
    with skipping_random_kernels() if load_weights else nullcontext():
        encoder = SigLIPVisionEncoder(
            sizes["patch_size"],
            image_shape=(image_size, image_size, 3),
            dtype=keras.dtype_policies.get(dtype),
            name="vision",
            **tower_arguments(folder, sizes),
        )
    if load_weights:
        _load_weights(encoder, Checkpoint(folder, "vision_model."), side)
    mean, std = sources.normalization(folder, config)
    return Backbone(SigLIPTokens(encoder, name="siglip"), mean, std, 1, image_size)


def _load_weights(encoder: Any, stored: Checkpoint, side: int) -> None:
    embedding, head = encoder.embedding, encoder.head
    kernel = stored["embeddings.patch_embedding.weight"].transpose(2, 3, 1, 0)
    stored.assign(
        embedding.patch_embedding.weights, [kernel, stored["embeddings.patch_embedding.bias"]]
    )
    table = stored["embeddings.position_embedding.weight"]
    positions = resize_positions(table, side, class_tokens=0, shrink=bilinear)
    stored.assign(embedding.position_embedding.weights, [positions])
    stored.load_blocks(encoder.encoder_layers)
    stored.load_norm(encoder.post_layer_norm, "post_layernorm")

    stored.assign([head.probe], [stored["head.probe"]])
    kernels, biases = (
        np.split(stored[f"head.attention.in_proj_{x}"], 3) for x in ("weight", "bias")
    )
    inward = [(kernel.T, bias) for kernel, bias in zip(kernels, biases, strict=True)]
    stored.load_attention(head.attention, [*inward, stored.linear("head.attention.out_proj")])
    stored.load_norm(head.layer_norm, "head.layernorm")
    stored.load_mlp(head.mlp, "head.mlp")
    stored.require_all_read()
