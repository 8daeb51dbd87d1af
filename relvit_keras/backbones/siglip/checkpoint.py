"""A SigLIP checkpoint of `transformers`, read into KerasHub's layers."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.backbones.family import Config
from relvit_keras.errors import InputError, some_of

_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_approximate", "gelu": "gelu"}


def tower_arguments(folder: Path, sizes: Config) -> dict[str, Any]:
    """Those that KerasHub's two encoders share."""
    if sizes["hidden_act"] not in _ACTIVATIONS:
        raise InputError(f"{folder / 'config.json'}: {sizes['hidden_act']!r} is not supported")
    return {
        "hidden_dim": sizes["hidden_size"],
        "num_layers": sizes["num_hidden_layers"],
        "num_heads": sizes["num_attention_heads"],
        "intermediate_dim": sizes["intermediate_size"],
        "intermediate_activation": _ACTIVATIONS[sizes["hidden_act"]],
        "layer_norm_epsilon": sizes["layer_norm_eps"],
    }


class Checkpoint:
    """The weights whose names start with `prefix`, each read only when it is asked for."""

    def __init__(self, folder: Path, prefix: str) -> None:
        from safetensors import SafetensorError, safe_open

        self._folder, self._prefix = folder, prefix
        self._files: dict[str, Any] = {}
        for path in sorted(folder.glob("model*.safetensors")):
            try:
                file = safe_open(path, "numpy")
            except SafetensorError as error:
                raise InputError(f"{path}: not a whole checkpoint ({error})") from error
            self._files |= {key: file for key in file.keys() if key.startswith(prefix)}  # noqa: SIM118
        if not self._files:
            raise InputError(f"{folder}: no model.safetensors there holds {prefix!r}")
        self._unread = set(self._files)

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        return np.asarray(self._file(name).get_tensor(self._prefix + name), np.float32)

    def rows(self, name: str, indices: list[int]) -> NDArray[np.float32]:
        table = self._file(name).get_slice(self._prefix + name)
        return np.concatenate([table[index : index + 1] for index in indices], dtype=np.float32)

    def require_all_read(self) -> None:
        if unread := sorted(key for key in self._unread if not key.endswith("position_ids")):
            raise InputError(f"{self._folder}: the model has no place for {some_of(unread)}")

    def load_blocks(self, blocks: list[Any]) -> None:
        for index, block in enumerate(blocks):
            name = f"encoder.layers.{index}"
            self.load_norm(block.layer_norm1, f"{name}.layer_norm1")
            self.load_norm(block.layer_norm2, f"{name}.layer_norm2")
            self.load_mlp(block.mlp, f"{name}.mlp")
            projections = (f"{name}.self_attn.{part}_proj" for part in ("q", "k", "v", "out"))
            self.load_attention(block.self_attn, list(map(self.linear, projections)))

    def linear(self, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
        return self[f"{name}.weight"].T, self[f"{name}.bias"]

    def load_norm(self, layer: Any, name: str) -> None:
        self.assign(layer.weights, [self[f"{name}.weight"], self[f"{name}.bias"]])

    def load_mlp(self, layer: Any, name: str) -> None:
        self.assign(layer.weights, [*self.linear(f"{name}.fc1"), *self.linear(f"{name}.fc2")])

    def load_attention(self, layer: Any, projections: list[tuple[NDArray[Any], ...]]) -> None:
        """The kernel and bias of the query, key, value and output."""
        parts = layer.query_dense, layer.key_dense, layer.value_dense, layer.output_dense
        for part, values in zip(parts, projections, strict=True):
            self.assign(part.weights, values)

    def assign(self, weights: Any, values: Any) -> None:
        for weight, value in zip(weights, values, strict=True):
            if value.size != np.prod(weight.shape):
                raise InputError(
                    f"{self._folder}: config.json gives {weight.path} the shape "
                    f"{tuple(weight.shape)}, and the weights have {value.shape}"
                )
            weight.assign(value.reshape(weight.shape))

    def _file(self, name: str) -> Any:
        if (key := self._prefix + name) not in self._files:
            raise InputError(f"{self._folder}: its weights lack {key!r}")
        self._unread.discard(key)
        return self._files[key]
