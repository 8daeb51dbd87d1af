"""Where a backbone's name leads, and what its files say. Importing this loads no backend."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from relvit_keras.errors import InputError
from relvit_keras.jsonfile import read_json

DEFAULT = "hf://facebook/dinov2-small"
SIGLIP = "hf://google/siglip2-base-patch16-224"
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_PVT = {
    "widths": (64, 128, 320, 512),
    "heads": (1, 2, 5, 8),
    "reductions": (8, 4, 2, 1),
    "expansions": (8, 8, 4, 4),
}
PVT_SIZES: dict[str, dict[str, Any]] = {
    "pvt_v2_b0": _PVT | {"depths": (2, 2, 2, 2), "widths": (32, 64, 160, 256)},
    "pvt_v2_b1": _PVT | {"depths": (2, 2, 2, 2)},
    "pvt_v2_b2": _PVT | {"depths": (3, 4, 6, 3)},
    "pvt_v2_b3": _PVT | {"depths": (3, 4, 18, 3)},
    "pvt_v2_b4": _PVT | {"depths": (3, 8, 27, 3)},
    "pvt_v2_b5": _PVT | {"depths": (3, 6, 40, 3), "expansions": (4, 4, 4, 4)},
    "tiny": {
        "widths": (16, 32, 64),
        "depths": (1, 1, 1),
        "heads": (1, 2, 4),
        "reductions": (4, 2, 1),
        "expansions": (2, 2, 2),
        "drop_path": 0.0,
    },
}
OWN = "own "  # Starts the description that a run keeps of a backbone with no name.
UNTRAINED = ("tiny", "tiny_cnn")
_CONFIGS = ["config.json", "preprocessor_config.json", "image_converter.json"]
_WEIGHTS = ["model*.safetensors*", "model*.weights.*", "spiece.model", "tokenizer.model"]


def local_copy(name: str, with_weights: bool, also: Sequence[str] = ()) -> Path:
    """The folder or file that `name` stands for, downloaded first if it is `hf://...`."""
    if not name.startswith("hf://"):
        return Path(name).expanduser()

    import huggingface_hub

    try:
        patterns = [*_CONFIGS, *_WEIGHTS * with_weights, *also]
        return Path(huggingface_hub.snapshot_download(name[5:], allow_patterns=patterns))
    except Exception as error:  # It passes on its HTTP library's errors, which share no base.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name}: could not download it ({cause}). Check the name and the connection, or give "
            "a local folder"
        ) from error


def normalization(folder: Path, config: dict[str, Any]) -> tuple[Any, Any]:
    """The mean and std of a `transformers` or timm checkpoint, for pixels from 0 to 1."""
    if "mean" in config.get("pretrained_cfg", {}):
        return config["pretrained_cfg"]["mean"], config["pretrained_cfg"]["std"]
    # A model saved without its processor gets what that processor would default to.
    mean, std = ((0.5,) * 3,) * 2 if config.get("model_type") in ("vit", "siglip") else IMAGENET
    path = folder / "preprocessor_config.json"
    processor = read_json(path) if path.exists() else {}
    if not processor.get("do_normalize", True):
        return (0.0,) * 3, (1.0,) * 3
    return processor.get("image_mean", mean), processor.get("image_std", std)


def is_preset(name: str) -> bool:
    """Whether it names a model of this package's or of the hub's, and not a user's file."""
    return name in PVT_SIZES or name in UNTRAINED or name.startswith("hf://")


def canonical(name: str) -> str:
    """One spelling for the names that lead to the same checkpoint."""
    if name in PVT_SIZES and name not in UNTRAINED:
        return f"hf://OpenGVLab/{name}"
    path = os.path.expanduser(name)
    return os.path.realpath(path) if name not in UNTRAINED and os.path.exists(path) else name


def require_multiple(name: str, image_size: int, multiple: int) -> None:
    if image_size % multiple:
        raise InputError(
            f"{name} needs an image size that is a multiple of {multiple}; got {image_size}"
        )


def strided(size: int, stride: int) -> int:
    """The side of the grid that padded convolutions leave."""
    return -(-size // stride)
