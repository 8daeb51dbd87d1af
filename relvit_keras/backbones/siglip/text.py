"""SigLIP's text tower. It is built for one call and then dropped, so no model holds it."""

import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.backbones import sources
from relvit_keras.backbones.family import Config
from relvit_keras.backbones.siglip.checkpoint import Checkpoint, tower_arguments
from relvit_keras.backbones.siglip.family import is_siglip, tower_config
from relvit_keras.errors import InputError
from relvit_keras.jsonfile import read_json
from relvit_keras.progress import progress

_BATCH_SIZE = 32
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class TextTower:
    """That of the SigLIP checkpoint which `name` stands for."""

    def __init__(self, name: str) -> None:
        is_checkpoint = name.startswith("hf://") or Path(name).expanduser().is_dir()
        folder = sources.local_copy(name, with_weights=False) if is_checkpoint else None
        config = read_json(folder / "config.json") if folder else {}
        if not is_siglip(config):
            raise InputError(
                f"{name} is no SigLIP checkpoint, so it has no text tower to read labels with. "
                f"Use one such as {sources.SIGLIP}"
            )
        self._folder = sources.local_copy(name, with_weights=True)
        self._sizes: Config = tower_config(config, "text")

    @property
    def scale(self) -> float:
        """What the model multiplies a cosine by, to make a logit."""
        return float(np.exp(Checkpoint(self._folder, "logit_")["scale"]).item())

    def token_ids(self, texts: Sequence[str]) -> NDArray[np.int32]:
        """In lower case, cut, ended and padded, as the model saw its training captions."""
        from sentencepiece import SentencePieceProcessor

        is_first = (self._folder / "spiece.model").exists()  # SigLIP 2 has Gemma's pieces.
        path = self._folder / ("spiece.model" if is_first else "tokenizer.model")
        try:
            pieces = SentencePieceProcessor(model_proto=path.read_bytes())
        except (OSError, RuntimeError) as error:
            raise InputError(f"{path}: {getattr(error, 'strerror', 'not a tokenizer')}") from error
        length, end = self._sizes["max_position_embeddings"], pieces.eos_id()
        ids = np.full((len(texts), length), end if is_first else pieces.pad_id(), np.int32)
        for row, text in zip(ids, texts, strict=True):
            words = text.lower().translate(_NO_PUNCTUATION if is_first else {}).split()
            own = [*pieces.encode(" ".join(words))[: length - 1], end]
            row[: len(own)] = own
        return ids

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """(texts, C), not normalised."""
        # Only the pieces that occur: SigLIP 2's whole table would take 0.8 GB.
        used, places = np.unique(ids := self.token_ids(texts), return_inverse=True)
        places = places.reshape(ids.shape).astype(np.int32)
        encoder = self._encoder(used.tolist())
        starts = progress(range(0, len(texts), _BATCH_SIZE), "Reading labels")
        batches = ({"token_ids": places[start : start + _BATCH_SIZE]} for start in starts)
        return np.concatenate(list(map(encoder.predict_on_batch, batches)))

    def _encoder(self, pieces: list[int]) -> Any:
        from keras_hub.models import SigLIPTextEncoder

        sizes, stored = self._sizes, Checkpoint(self._folder, "text_model.")
        encoder = SigLIPTextEncoder(
            len(pieces),
            sizes["hidden_size"],
            max_sequence_length=sizes["max_position_embeddings"],
            projection_dim=sizes.get("projection_size"),
            dtype="float32",
            **tower_arguments(self._folder, sizes),
        )
        words, positions = encoder.embedding.token_embedding, encoder.embedding.position_embedding
        stored.assign(words.weights, [stored.rows("embeddings.token_embedding.weight", pieces)])
        stored.assign(positions.weights, [stored["embeddings.position_embedding.weight"]])
        stored.load_blocks(encoder.encoder_layers)
        stored.load_norm(encoder.post_layer_norm, "final_layer_norm")
        stored.assign(encoder.head.weights, stored.linear("head"))
        stored.require_all_read()
        return encoder
