"""Where a backbone's name leads, and what its files say. Importing this loads no backend."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from relvit_keras.backbones import hub_cache
from relvit_keras.errors import InputError
from relvit_keras.files import read_json

DINOV2 = "hf://facebook/dinov2-small"
SIGLIP = "hf://google/siglip2-base-patch16-224"
USUAL_SIZE = 224
UNTRAINED = ("tiny", "tiny_cnn")
OWN = "own "  # Starts the description that a run keeps of a backbone with no name.
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_CONFIGS = ["config.json", "preprocessor_config.json", "image_converter.json"]
_WEIGHTS = ["model*.safetensors*", "model*.weights.*"]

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

_TRANSFORMER = {"qkv_bias": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def vit_config(width: int, heads: int) -> dict[str, Any]:
    return _TRANSFORMER | {
        "model_type": "vit",
        "image_size": 224,
        "patch_size": 16,
        "num_hidden_layers": 12,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": 4 * width,
        "layer_norm_eps": 1e-12,
    }


def _swin(width: int, third_stage: int, drop_path: float) -> dict[str, Any]:
    return _TRANSFORMER | {
        "model_type": "swin",
        "image_size": 224,
        "patch_size": 4,
        "window_size": 7,
        "embed_dim": width,
        "depths": [2, 2, third_stage, 2],
        "num_heads": [width // 32 * 2**stage for stage in range(4)],
        "mlp_ratio": 4.0,
        "drop_path_rate": drop_path,
    }


def _resnet(depth: int, channels: int) -> dict[str, Any]:
    return {"architecture": f"resnet{depth}", "num_features": channels, "pretrained_cfg": {}}


# The `config.json` of each other model that is built untrained with no download.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    SIGLIP: {"model_type": "siglip"},  # Its sizes are the defaults of `transformers`.
    DINOV2: _TRANSFORMER
    | {
        "model_type": "dinov2",
        "image_size": 518,
        "patch_size": 14,
        "num_hidden_layers": 12,
        "hidden_size": 384,
        "num_attention_heads": 6,
        "mlp_ratio": 4,
        "layerscale_value": 1.0,
        "use_swiglu_ffn": False,
        "drop_path_rate": 0.0,
    },
    "hf://WinKawaks/vit-small-patch16-224": vit_config(384, 6),
    "hf://google/vit-base-patch16-224": vit_config(768, 12),
    "hf://microsoft/swin-tiny-patch4-window7-224": _swin(96, 6, 0.1),
    "swin_small_patch4_window7_224": _swin(96, 18, 0.3),
    "swin_base_patch4_window7_224": _swin(128, 18, 0.5),
    "hf://timm/resnet18.a1_in1k": _resnet(18, 512),
    "hf://timm/resnet50.a1_in1k": _resnet(50, 2048),
    "hf://timm/resnet101.tv_in1k": _resnet(101, 2048),
}


def is_pretrained(name: str) -> bool:
    """False too for a user's own backbone, of which that is not known."""
    return not (name in UNTRAINED or name.startswith(OWN))


def is_preset(name: str) -> bool:
    """Whether it names a model of this package's or of the hub's, and not a user's file."""
    return name in PVT_SIZES or name in UNTRAINED or name.startswith(hub_cache.PREFIX)


def canonical(name: str) -> str:
    """One spelling for the names that lead to the same checkpoint."""
    if name in PVT_SIZES and name not in UNTRAINED:
        return f"hf://OpenGVLab/{name}"
    path = os.path.expanduser(name)
    return os.path.realpath(path) if name not in UNTRAINED and os.path.exists(path) else name


def local_copy(name: str, with_weights: bool, preprocessing: Sequence[str] | None = None) -> Path:
    """The folder or file that `name` stands for, downloaded first if it is `hf://...`."""
    if name.startswith(hub_cache.PREFIX):
        return hub_cache.download(name, with_weights, preprocessing)
    return Path(name).expanduser()


def version_of(name: str) -> str | None:
    """A cached hub model's revision, or a digest of a user's files. None for any other name."""
    if (name := canonical(name)).startswith(hub_cache.PREFIX):
        return hub_cache.cached_commit(name)
    if name in UNTRAINED or not os.path.exists(name):
        return None
    path, digest = Path(name), hashlib.sha256()
    files = [*(path / one for one in _CONFIGS), *_weight_files(path)] if path.is_dir() else [path]
    for file in filter(Path.is_file, files):
        with file.open("rb") as content:
            hashlib.file_digest(content, lambda: digest)
    return f"sha256:{digest.hexdigest()}"


def at_version(name: str, version: str | None, folder: str | None = None) -> str:
    """A name for just the files that `version_of` once found, when `name` led to `folder`."""
    if version is None:
        return name
    if (hub_name := canonical(name)).startswith(hub_cache.PREFIX):
        return f"{hub_name.partition('@')[0]}@{version}"
    for place in filter(None, (name, folder)):
        if version_of(place) == version:
            return place
    raise InputError(f"{name} is gone or has been replaced since the run began. Put it back")


def _weight_files(folder: Path) -> list[Path]:
    return sorted({path for pattern in _WEIGHTS for path in folder.glob(pattern)})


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


def require_multiple(name: str, image_size: int, multiple: int) -> None:
    if image_size % multiple:
        raise InputError(
            f"{name} needs an image size that is a multiple of {multiple}; got {image_size}"
        )


def strided(size: int, stride: int) -> int:
    """The side of the grid that padded convolutions leave."""
    return -(-size // stride)
