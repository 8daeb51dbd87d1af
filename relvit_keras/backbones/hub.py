"""Loading a backbone or a text encoder through KerasHub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import keras
import keras_hub
import numpy as np
from safetensors.numpy import load_file, save_file

from relvit_keras.backbones import sources, timm_vit
from relvit_keras.backbones.families import FAMILIES, family_of
from relvit_keras.backbones.family import Config, HubFamily
from relvit_keras.backend.base import hide_gpus_from_tensorflow
from relvit_keras.errors import InputError
from relvit_keras.files import read_json
from relvit_keras.models.backbone import Backbone
from relvit_keras.models.text_encoder import TextEncoder

_TOKENIZER_FILES = ("vocab.txt", "tokenizer_config.json")
_BERT = "an uncased BERT or DistilBERT, such as hf://sentence-transformers/all-MiniLM-L6-v2"


def is_preset_name(name: str) -> bool:
    return name.startswith("kaggle://") or name in keras_hub.models.Backbone.presets


def load(
    name: str, folder: Path | None, image_size: int, load_weights: bool, dtype: Any
) -> Backbone:
    """The checkpoint in `folder` or, with none, KerasHub's own preset `name`."""
    preset = str(folder or name)
    stored = read_json(folder / "config.json") if folder else {}
    config = timm_vit.translated_config(name, stored)
    try:
        with _as_keras_hub_expects(name, preset, stored, load_weights) as readable:
            original = keras_hub.models.Backbone.from_preset(readable, load_weights=load_weights)
    except InputError:
        raise
    except Exception as error:  # Its converters pass on whatever their libraries raise.
        raise InputError(f"{name}: KerasHub could not load it: {error}") from error

    family = family_of(original)
    if not isinstance(family, HubFamily):
        known = ", ".join(row.name for row in FAMILIES if isinstance(row, HubFamily))
        raise InputError(
            f"{name} is a {type(original).__name__}, and not one of {known}. Load it with "
            "KerasHub and wrap it in relvit_keras.backbones.Backbone"
        )
    changes, prefix_tokens, multiple = family.resizing(original, config, image_size)
    sources.require_multiple(name, image_size, multiple)

    usual = {"image_shape": (image_size, image_size, 3), "dtype": keras.dtype_policies.get(dtype)}
    extractor = type(original).from_config(original.get_config() | usual | changes)
    _copy_weights(original, extractor, family.positions(original, image_size // multiple))

    is_foreign = folder is not None and "registered_name" not in stored
    mean, std = sources.normalization(folder, stored) if folder and is_foreign else _scaling(preset)
    return Backbone(extractor, mean, std, prefix_tokens, image_size)


def text_encoder(name: str | os.PathLike[str], *, dtype: Any = None) -> TextEncoder:
    """Load a pretrained text encoder, for a question model's `text_encoder` argument.

    Args:
        name: `"hf://ORG/MODEL"`, a folder or a KerasHub preset, with an uncased BERT or DistilBERT.
            MiniLM is a BERT.
        dtype: A Keras dtype policy. By default, the global one.
    """
    hide_gpus_from_tensorflow()  # KerasHub's tokenizer runs on it.
    name = os.fspath(name)
    path = sources.local_copy(name, with_weights=True, preprocessing=_TOKENIZER_FILES)
    if not path.is_dir() and not is_preset_name(name):
        raise InputError(f"{name}: no such text encoder. Give the name or folder of {_BERT}")
    preset = str(path) if path.is_dir() else name
    try:
        tokenizer = keras_hub.tokenizers.Tokenizer.from_preset(preset)
        policy = keras.dtype_policies.get(dtype).name
        extractor = keras_hub.models.Backbone.from_preset(preset, dtype=policy)
    except Exception as error:  # Its converters pass on whatever their libraries raise.
        raise InputError(
            f"{name}: KerasHub could not load it as a text encoder: {error}",
            hint=f"Choose {_BERT}",
        ) from error

    # A server must tokenize in core TensorFlow ops, and a question's words are in lower case.
    is_bert = isinstance(
        extractor, keras_hub.models.BertBackbone | keras_hub.models.DistilBertBackbone
    )
    if not (is_bert and isinstance(tokenizer, keras_hub.tokenizers.WordPieceTokenizer)):
        raise InputError(f"{name} is no BERT that reads word pieces. Choose {_BERT}")
    if not tokenizer.lowercase:
        raise InputError(f"{name} is cased, and questions are read in lower case. Choose {_BERT}")
    return TextEncoder(extractor, tokenizer.get_vocabulary(), name, name="text_encoder")


@contextmanager
def _as_keras_hub_expects(
    name: str, preset: str, stored: Config, load_weights: bool
) -> Iterator[str]:
    """KerasHub's converter knows a ViT only as `transformers` saves it under a classifier."""
    is_timm = timm_vit.is_timm_vit(stored)
    if not is_timm and stored.get("architectures") != ["ViTModel"]:
        yield preset
        return
    config = timm_vit.translated_config(name, stored)
    with TemporaryDirectory() as renamed:
        Path(renamed, "config.json").write_text(json.dumps(config))
        if load_weights:
            weights = load_file(Path(preset, "model.safetensors"))
            if is_timm:
                weights = timm_vit.translated_weights(name, weights, config["num_hidden_layers"])
            prefixed = {f"vit.{key.removeprefix('vit.')}": array for key, array in weights.items()}
            save_file(prefixed, Path(renamed, "model.safetensors"))
        yield renamed


def _copy_weights(original: keras.Model, resized: keras.Model, positions: Any) -> None:
    values = [weight.numpy() for weight in original.weights if weight.name != "mask_token"]
    for weight, value in zip(resized.weights, values, strict=True):
        weight.assign(positions if "position_embedding" in weight.path else value)


def _scaling(preset: str) -> tuple[Any, Any]:
    """The mean and std behind a KerasHub preset's `pixels * scale + offset`."""
    try:
        converter = keras_hub.layers.ImageConverter.from_preset(preset)
    except FileNotFoundError as error:
        raise InputError(
            f"{preset}: no image_converter.json, so its normalisation is unknown. Save its image "
            "converter there too"
        ) from error
    scale = np.broadcast_to(1.0 if converter.scale is None else converter.scale, 3)
    offset = np.broadcast_to(0.0 if converter.offset is None else converter.offset, 3)
    return -offset / scale / 255, 1 / scale / 255
