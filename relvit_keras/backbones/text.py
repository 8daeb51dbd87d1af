"""A text encoder from its name."""

import os
from typing import Any

import keras
import keras_hub

from relvit_keras.backbones import hub, sources
from relvit_keras.errors import InputError
from relvit_keras.models.text_encoder import TextEncoder

_SUITABLE = "an uncased BERT or DistilBERT, such as hf://sentence-transformers/all-MiniLM-L6-v2"


def text_encoder(name: str | os.PathLike[str], *, dtype: Any = None) -> TextEncoder:
    """Load a pretrained text encoder, for a question model's `text_encoder` argument.

    Args:
        name: `"hf://ORG/MODEL"`, a folder or a KerasHub preset, with an uncased BERT or DistilBERT.
            MiniLM is a BERT.
        dtype: A Keras dtype policy. By default, the global one.
    """
    name = os.fspath(name)
    path = sources.local_copy(name, with_weights=True, also=["vocab.txt", "tokenizer_config.json"])
    if not path.is_dir() and not hub.is_preset_name(name):
        raise InputError(f"{name}: no such text encoder. Give the name or folder of {_SUITABLE}")
    preset = str(path) if path.is_dir() else name
    try:
        tokenizer = keras_hub.tokenizers.Tokenizer.from_preset(preset)
        policy = keras.dtype_policies.get(dtype).name
        extractor = keras_hub.models.Backbone.from_preset(preset, dtype=policy)
    except Exception as error:  # Its converters pass on whatever their libraries raise.
        raise InputError(
            f"{name}: KerasHub could not load it as a text encoder: {error}",
            hint=f"Choose {_SUITABLE}",
        ) from error

    # A server must tokenize in core TensorFlow ops, and a question's words are in lower case.
    is_bert = isinstance(
        extractor, keras_hub.models.BertBackbone | keras_hub.models.DistilBertBackbone
    )
    if not (is_bert and isinstance(tokenizer, keras_hub.tokenizers.WordPieceTokenizer)):
        raise InputError(f"{name} is no BERT that reads word pieces. Choose {_SUITABLE}")
    if not tokenizer.lowercase:
        raise InputError(
            f"{name} is cased, and questions are read in lower case. Choose {_SUITABLE}"
        )
    return TextEncoder(extractor, tokenizer.get_vocabulary(), name, name="text_encoder")
