"""SigLIP and SigLIP 2: their checkpoints, and labels' embeddings. Importing this loads no backend.

KerasHub has their layers, but reads no `transformers` checkpoint. The text tower is built for one
call and then dropped, so no model holds it. The image tower is in `siglip_vision`.
"""

import gc
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.backbones import sources
from relvit_keras.backbones.family import Blocks, Config, Family
from relvit_keras.choices import PROMPT, is_pair
from relvit_keras.errors import InputError, some_of
from relvit_keras.files import read_json
from relvit_keras.metrics.cosine import unit_length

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
    "vision": _TOWER | {"patch_size": 16, "image_size": 224},
    "text": _TOWER | {"max_position_embeddings": 64},
}
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_approximate", "gelu": "gelu"}
_TEXTS_A_BATCH = 16
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class SigLIP(Family):
    name = "SigLIP"

    def token_shape(self, name: str, config: Config, image_size: int) -> tuple[int, int] | None:
        if not is_siglip(config):
            return None
        sizes = tower_config(config, "vision")
        return grid_side(name, sizes, image_size) ** 2, sizes["hidden_size"]

    def own_size(self, config: Config) -> int | None:
        return tower_config(config, "vision")["image_size"] if is_siglip(config) else None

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


def has_text_tower(name: str) -> bool:
    """By a folder's configuration, or by a hub model's name: a default must need no download."""
    if name.startswith("hf://"):
        return "siglip" in name.lower()
    config = Path(name, "config.json").expanduser()
    return config.is_file() and is_siglip(read_json(config))


def tower_config(config: Config, tower: str) -> Config:
    return _DEFAULTS[tower] | config.get(f"{tower}_config", {})


def grid_side(name: str, sizes: Config, image_size: int) -> int:
    """At its own size, it may ignore a margin as it did in training: 384 px is 27 x 14 + 6."""
    if image_size != sizes["image_size"]:
        sources.require_multiple(name, image_size, sizes["patch_size"])
    return image_size // sizes["patch_size"]


def tower_arguments(folder: Path, sizes: Config) -> dict[str, Any]:
    """The arguments that KerasHub's vision and text encoders share."""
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


class TextTower:
    """The text tower of the SigLIP checkpoint that `name` stands for."""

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
    def width(self) -> int:
        return self._sizes.get("projection_size") or self._sizes["hidden_size"]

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

    def embed(self, texts: Sequence[str], policy: str | None = None) -> NDArray[np.float32]:
        """(texts, C), not normalised."""
        from relvit_keras.backend import devices
        from relvit_keras.progress import progress  # Late, as an untrained backbone needs no tqdm.

        # Only the pieces that occur: SigLIP 2's whole table would take 0.8 GB.
        used, places = np.unique(ids := self.token_ids(texts), return_inverse=True)
        places = places.reshape(ids.shape).astype(np.int32)
        predict = devices.local_predictor(self._encoder(used.tolist(), policy or "float32"))
        # Batches of one size, so that the tower is traced once.
        count = -(-len(texts) // _TEXTS_A_BATCH)
        batches = np.resize(places, (count, -(-len(texts) // count), ids.shape[1]))
        parts = [predict({"token_ids": x}) for x in progress(batches, "Reading labels")]
        return np.concatenate(parts).astype(np.float32)[: len(texts)]

    def _encoder(self, pieces: list[int], policy: str) -> Any:
        from keras_hub.models import SigLIPTextEncoder

        from relvit_keras.backend.internals import skipping_random_kernels

        sizes, stored = self._sizes, Checkpoint(self._folder, "text_model.")
        with skipping_random_kernels():
            encoder = SigLIPTextEncoder(
                len(pieces),
                sizes["hidden_size"],
                max_sequence_length=sizes["max_position_embeddings"],
                projection_dim=sizes.get("projection_size"),
                dtype=policy,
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


def embed_labels(
    backbone: str,
    labels: Sequence[str],
    prompt: str = PROMPT,
    descriptions: Mapping[str, str | Sequence[str]] | None = None,
) -> NDArray[np.float32]:
    """Embed labels with SigLIP's text tower, for the text head of an `InteractionClassifier`.

    Each embedding is scaled by SigLIP's logit scale, so its dot product with an image's normalised
    embedding is a logit.

    Args:
        backbone: A SigLIP checkpoint's name or folder, as for `from_preset`.
        labels: The labels to embed. `:` and `_` in a label are read as spaces.
        prompt: The sentence to embed for each label. `{}` stands for the label's words. For a pair,
            you can also use `{verb}` and `{object}`.
        descriptions: Maps a label to a sentence to embed in place of the prompt, or to several
            sentences whose embeddings are averaged.

    Returns:
        An array of shape (labels, C), to pass as `text_embeddings`.
    """
    return embed_sentences(str(backbone), sentences_of(labels, prompt, descriptions or {}))


def sentences_of(
    labels: Sequence[str], prompt: str, descriptions: Mapping[str, str | Sequence[str]]
) -> list[list[str]]:
    own = [descriptions.get(label) or _sentence(label, prompt) for label in labels]
    return [[texts] if isinstance(texts, str) else list(texts) for texts in own]


def embed_sentences(
    backbone: str, groups: Sequence[Sequence[str]], policy: str | None = None
) -> NDArray[np.float32]:
    """Each group's mean embedding, scaled as `embed_labels` says."""
    tower, texts = TextTower(backbone), list(dict.fromkeys(x for own in groups for x in own))
    vectors = dict(zip(texts, unit_length(tower.embed(texts, policy)), strict=True))
    gc.collect()  # Its layers refer to each other, and hold 0.35 GB.
    means = [np.mean([vectors[text] for text in own], axis=0) for own in groups]
    return tower.scale * unit_length(np.stack(means))


def require_prompt(prompt: str) -> None:
    try:
        differs = prompt.format("a", verb="a", object="a") != prompt.format("", verb="", object="")
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        differs = False
    if not differs:
        raise InputError(
            f"a prompt must hold one {{}} for the label's words, or {{verb}} and {{object}}, and "
            f"no other braces; got {prompt!r}"
        )


def _sentence(label: str, prompt: str) -> str:
    """What the text tower reads for a label.

    >>> _sentence("ride:rocking_horse", "a photo of {}.")
    'a photo of ride rocking horse.'
    >>> _sentence("jump:dog", "a {object} that is about to {verb}")
    'a dog that is about to jump'
    """
    require_prompt(prompt=prompt)
    words = label.replace("_", " ")
    verb, _, thing = words.partition(":")
    if not is_pair(label) and ("{verb}" in prompt or "{object}" in prompt):
        raise InputError(
            f"the prompt {prompt!r} needs verb:object labels, and {label!r} is not one"
        )
    return prompt.format(words.replace(":", " "), verb=verb, object=thing)
