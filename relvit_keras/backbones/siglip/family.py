"""SigLIP's row in the table of families. Importing this loads no backend."""

from pathlib import Path
from typing import Any

from relvit_keras.backbones.family import Blocks, Config, Family
from relvit_keras.backbones.sources import require_multiple
from relvit_keras.jsonfile import read_json

# A `config.json` leaves out what equals the defaults of `transformers`.
_TOWER = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_DEFAULTS = {
    "vision": _TOWER | {"patch_size": 16},
    "text": _TOWER | {"max_position_embeddings": 64},
}


class SigLIP(Family):
    name = "SigLIP"

    def token_shape(self, name: str, config: Config, image_size: int) -> tuple[int, int] | None:
        if not is_siglip(config):
            return None
        sizes = tower_config(config, "vision")
        require_multiple(name, image_size, sizes["patch_size"])
        return (image_size // sizes["patch_size"]) ** 2, sizes["hidden_size"]

    def separable_blocks(self, config: Config) -> int:
        return tower_config(config, "vision")["num_hidden_layers"] if is_siglip(config) else 0

    def holds(self, extractor: Any) -> bool:
        return type(extractor).__name__ == "SigLIPTokens"

    def block_groups(self, extractor: Any) -> Blocks:
        encoder = extractor.encoder
        groups = [[block] for block in encoder.encoder_layers]
        groups[-1] += [encoder.post_layer_norm, encoder.head]
        return groups


def is_siglip(config: Config) -> bool:
    return config.get("model_type") == "siglip"


def tower_config(config: Config, tower: str) -> Config:
    return _DEFAULTS[tower] | config.get(f"{tower}_config", {})


def has_text_tower(name: str) -> bool:
    """By a folder's configuration, or by a hub model's name: a default must need no download."""
    if name.startswith("hf://"):
        return "siglip" in name.lower()
    config = Path(name, "config.json").expanduser()
    return config.is_file() and is_siglip(read_json(config))
