"""PVTv2's published checkpoints: the authors' `.pth` files, and the `transformers` ones."""

import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from relvit_keras.errors import InputError
from relvit_keras.models.pvt import PVTv2

Weights = dict[str, NDArray[Any]]

# From `transformers`' names to the authors', in order.
_RENAMES = (
    (r"^pvt_v2\.", ""),
    (r"^classifier\.", "head."),
    (r"^encoder\.layers\.(\d)\.patch_embedding", lambda m: f"patch_embed{int(m[1]) + 1}"),
    (r"^encoder\.layers\.(\d)\.blocks", lambda m: f"block{int(m[1]) + 1}"),
    (r"^encoder\.layers\.(\d)\.layer_norm", lambda m: f"norm{int(m[1]) + 1}"),
    (r"layer_norm_?", "norm"),
    (r"attention\.", "attn."),
    (r"spatial_reduction", "sr"),
    (r"query", "q"),
    (r"dense", "fc"),
)


def read_weights(path: Path) -> Weights:
    """A checkpoint's arrays under the authors' names, without the ImageNet classifier."""
    weights = {}
    for name, array in _read_arrays(path).items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        weights[name] = array
    for name in [name for name in weights if ".key." in name]:
        if (partner := name.replace(".key.", ".value.")) in weights:
            pair = [weights.pop(name), weights.pop(partner)]
            weights[name.replace(".key.", ".kv.")] = np.concatenate(pair)
    return {name: array for name, array in weights.items() if not name.startswith("head.")}


def _read_arrays(path: Path) -> Weights:
    if path.suffix == ".safetensors":
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        try:
            return load_file(path)
        except SafetensorError as error:
            raise InputError(f"{path}: not a safetensors file ({error})") from error

    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        return {name: tensor.float().numpy() for name, tensor in state.items()}
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError) as error:
        raise InputError(f"{path}: not a PyTorch file that holds weights alone") from error


def architecture_of(weights: Weights, path: Path) -> dict[str, list[int]]:
    """The sizes that the arrays' shapes give away: all but the heads."""
    try:
        widths = [len(weights[f"norm{stage}.bias"]) for stage in (1, 2, 3, 4)]
        inner = [len(weights[f"block{stage}.0.mlp.fc1.bias"]) for stage in (1, 2, 3, 4)]
    except KeyError as error:
        raise InputError(f"{path}: not a PVTv2 checkpoint; it has no {error}") from error
    return {
        "widths": widths,
        "expansions": [hidden // width for hidden, width in zip(inner, widths, strict=True)],
        "depths": [
            sum(bool(re.fullmatch(rf"block{stage}\.\d+\.norm1\.bias", name)) for name in weights)
            for stage in (1, 2, 3, 4)
        ],
    }


def load_weights(model: PVTv2, weights: Mapping[str, NDArray[Any]], path: Path) -> None:
    """Fill `model`. Any name that is unmatched, in either direction, is an error."""
    variables = dict(_named_variables(model))
    problems = [f"{path}: it lacks {name}" for name in sorted(variables.keys() - weights.keys())]
    problems += [f"{path}: PVTv2 has no {name}" for name in sorted(weights.keys() - variables)]
    if problems:
        raise InputError(*problems)
    for name, variable in variables.items():
        array = _to_keras_layout(name, weights[name])
        if array.shape != tuple(variable.shape):
            raise InputError(f"{path}: {name} is {array.shape}, not {tuple(variable.shape)}")
        variable.assign(array)


def _named_variables(model: PVTv2) -> Iterator[tuple[str, keras.Variable]]:
    layers = {}
    for number, stage in enumerate(model.stages, start=1):
        layers[f"patch_embed{number}.proj"] = stage.embedding.proj
        layers[f"patch_embed{number}.norm"] = stage.embedding.norm
        layers[f"norm{number}"] = stage.norm
        for index, block in enumerate(stage.blocks):
            attention = ["q", "kv", "proj"] + (["sr", "norm"] if block.attn.reduction > 1 else [])
            parts = {f"attn.{name}": getattr(block.attn, name) for name in attention} | {
                "norm1": block.norm1,
                "norm2": block.norm2,
                "mlp.fc1": block.mlp.fc1,
                "mlp.dwconv.dwconv": block.mlp.dwconv,
                "mlp.fc2": block.mlp.fc2,
            }
            layers |= {f"block{number}.{index}.{name}": part for name, part in parts.items()}
    for name, layer in layers.items():
        yield from zip((f"{name}.weight", f"{name}.bias"), layer.weights, strict=True)


def _to_keras_layout(name: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim < 4:
        return array.T
    return array.transpose(2, 3, 0, 1) if "dwconv" in name else array.transpose(2, 3, 1, 0)
