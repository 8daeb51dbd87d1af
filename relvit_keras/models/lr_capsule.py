"""LR-Capsule's model for CLEVR."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from relvit_keras._typing import Tensor
from relvit_keras.choices import PARSER
from relvit_keras.errors import InputError, require_positive
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.layers.capsule import LinguisticRoutingCapsule
from relvit_keras.layers.fusion import WordFusionCapsule
from relvit_keras.layers.parts import batch_norm, built, dense
from relvit_keras.models.answering import Answer, QuestionModel, Reading
from relvit_keras.models.text_encoder import TextEncoder

# Coordinates within ±1 drown among the features, and spatial relations take far longer to learn.
_REACH = 4.0


@keras.saving.register_keras_serializable(package="relvit_keras")
class LRCapsule(QuestionModel):
    """A question model that fuses the image with each word, and merges them along the parse tree.

    It takes `{"image", "question", "layout"}`, the last two from `model.encoder`, and returns
    float32 logits, (B, answers). `"features"`, the backbone's output, can stand in for `"image"`.
    The defaults are the paper's sizes; `from_preset("small", ...)` has small ones.

    The CLEVR model of Cao et al., "Linguistically Routing Capsule Network", ICCV 2021.

    Args:
        backbone: A Keras model from pixels to (B, H, W, C), or to the tokens of a square grid. With
            None, the model takes only `"features"`.
        vocabulary: The words that the model knows, such as from `language.build_vocabulary`.
        answers: The answers to choose among, in the order of the outputs.
        max_words: Longer questions are truncated. This, `prune` and `parser` are passed to
            `language.QuestionEncoder`.
        text_encoder: A pretrained encoder from `backbones.text_encoder`, to use in place of learned
            word embeddings.
        embedding_dim: The size of a word's embedding.
        gru_units: The units in each direction of the GRU that reads the question.
        fusion_units: The channels of the feature map and of each fused word.
        num_layers: The number of capsule layers. Each has `num_capsules` capsules of `capsule_dim`
            channels.
        unary_units: This, `routing`, `strength` and `iterations` are passed to
            `layers.LinguisticRoutingCapsule`.
        pooled_units: The number of channels that are averaged over the last feature map.
        hidden_units: The width of the Dense layer before the output.

    Example:

    >>> backbone = rk.backbones.from_preset("tiny_cnn", image_size=32)
    >>> model = LRCapsule.from_preset("small", backbone, ["is", "it", "red"], ["no", "yes"])
    >>> batch = model.encoder.encode(["Is it red?"], heads=[[0, 0, 0]])
    >>> tuple(model({"image": ops.zeros((1, 32, 32, 3)), **batch}).shape)
    (1, 2)
    """

    SMALL: ClassVar[dict[str, Any]] = {
        "embedding_dim": 32,
        "gru_units": 32,
        "fusion_units": 32,
        "num_layers": 3,
        "num_capsules": 4,
        "capsule_dim": 8,
        "unary_units": 32,
        "pooled_units": 64,
        "hidden_units": 128,
    }

    def __init__(
        self,
        backbone: keras.Model | None,
        vocabulary: Sequence[str],
        answers: Sequence[str],
        *,
        max_words: int = 46,
        prune: bool = False,
        parser: str = PARSER,
        text_encoder: TextEncoder | None = None,
        embedding_dim: int = 200,
        gru_units: int = 512,
        fusion_units: int = 128,
        num_layers: int = 4,
        num_capsules: int = 9,
        capsule_dim: int = 16,
        unary_units: int = 512,
        routing: str = "parser",
        strength: float = 1.0,
        iterations: int = 2,
        pooled_units: int = 512,
        hidden_units: int = 1024,
        **kwargs: Any,
    ) -> None:
        sizes = {
            "embedding_dim": embedding_dim,
            "gru_units": gru_units,
            "fusion_units": fusion_units,
            "num_layers": num_layers,
            "pooled_units": pooled_units,
            "hidden_units": hidden_units,
        }
        require_positive(**sizes)
        text: dict[str, Any] = {"max_words": max_words, "prune": prune, "parser": parser}
        capsules: dict[str, Any] = {
            "num_capsules": num_capsules,
            "capsule_dim": capsule_dim,
            "unary_units": unary_units,
            "routing": routing,
            "strength": strength,
            "iterations": iterations,
        }
        encoder = QuestionEncoder(vocabulary, num_layers=num_layers, **text)
        options = text | sizes | capsules
        super().__init__(backbone, encoder, answers, options, text_encoder, **kwargs)

        self._add_reader(embedding_dim, gru_units, bidirectional=True)
        capsules |= {"kernel_size": 3, "activation": None, "dtype": self.dtype_policy}
        self.capsule_layers = [
            WordFusionCapsule(fusion_units=fusion_units, name="capsules_0", **capsules),
            *(
                LinguisticRoutingCapsule(name=f"capsules_{i}", **capsules)
                for i in range(1, num_layers)
            ),
        ]
        self._build_early()

    def _build_head(self, channels: int) -> None:
        first, *others = self.capsule_layers
        units, width = first.fusion.units, first.num_capsules * first.capsule_dim
        pooled, hidden = self._options["pooled_units"], self._options["hidden_units"]
        grid = (None, None, None)

        stem = keras.layers.Conv2D(
            units, 3, padding="same", use_bias=False, dtype=self.dtype_policy, name="stem"
        )
        self.stem = built(stem, (*grid, channels + 2))
        self.stem_norm = batch_norm(self, "stem_norm", units)
        built(first, (*grid, units), (None, None, self.reader.width))
        for layer in others:
            built(layer, (*grid, first.num_capsules, first.capsule_dim))
        layers = range(len(self.capsule_layers))
        self.norms = [batch_norm(self, f"norm_{i}", width) for i in layers]
        self.gates = [
            dense(self, f"gate_{i}", self.reader.width, width, bias_initializer="ones")
            for i in layers
        ]
        self.widen = dense(self, "widen", width, pooled, activation="relu")
        self.hidden = dense(self, "hidden", pooled, hidden, activation="relu")
        self.logits = dense(self, "logits", hidden, len(self.labels), dtype="float32")

    def _answer(
        self, features: Tensor, question: Reading, layout: Tensor, training: bool | None
    ) -> Answer:
        word_states, summary, _ = question
        image = self.stem(_with_coordinates(_as_map(features)))
        image = ops.relu(self.stem_norm(image, training=training))
        _, height, width, _ = image.shape

        first, *others = self.capsule_layers
        capsules, words, *routings = first(image, word_states, layout[:, 0], return_routing=True)
        apart = (-1, height, width, first.num_capsules, first.capsule_dim)

        def finish(index: int, capsules: Tensor) -> Tensor:
            joined = ops.reshape(capsules, (-1, height, width, apart[3] * apart[4]))
            gate = self.gates[index](summary)[:, None, None]
            return ops.relu(self.norms[index](joined, training=training) * gate)

        x = finish(0, capsules)
        for index, layer in enumerate(others, start=1):
            capsules, words, routing = layer(
                ops.reshape(x, apart), words, layout[:, index], return_routing=True
            )
            routings.append(routing)
            x = x + finish(index, capsules)
        return self.logits(self.hidden(ops.mean(self.widen(x), axis=(1, 2)))), routings


def _as_map(features: Tensor) -> Tensor:
    if len(features.shape) == 4:
        return features
    _, count, channels = features.shape
    side = math.isqrt(count)
    if side * side != count:
        raise InputError(f"{count} tokens are no square grid; give features as (B, H, W, C)")
    return ops.reshape(features, (-1, side, side, channels))


def _with_coordinates(features: Tensor) -> Tensor:
    """Two more channels: each place's row and column."""
    _, height, width, _ = features.shape
    rows, columns = (ops.linspace(-_REACH, _REACH, side) for side in (height, width))
    axes = ops.meshgrid(rows, columns, indexing="ij")
    coordinates = ops.cast(ops.stack(axes, axis=-1), features.dtype)
    return ops.concatenate([features, ops.ones_like(features[..., :1]) * coordinates], axis=-1)
