"""A DINOv2, ViT or SigLIP as a stem, blocks and an end, which can run apart."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import keras
from keras import ops

from relvit_keras._typing import Shape, Tensor
from relvit_keras.backend.cpu_forms import patches_as_products
from relvit_keras.backend.internals import all_layers


class Transformer(NamedTuple):
    """`end(blocks(stem(images)))` is what the extractor gives.

    Attributes:
        token_shape: (tokens, channels) between two blocks.
        added_tokens: By the end.
    """

    stem: keras.Layer
    blocks: list[keras.Layer]
    end: Callable[[Tensor], Tensor]
    image_shape: tuple[int, ...]
    token_shape: tuple[int, int]
    added_tokens: int = 0

    def takes_pixels(self, inputs: Tensor) -> bool:
        return tuple(inputs.shape[1:]) == self.image_shape

    def takes_tokens(self, inputs: Tensor) -> bool:
        return tuple(inputs.shape[1:]) == self.token_shape

    def embed(self, images: Tensor) -> Tensor:
        convolutions = (x for x in all_layers(self.stem) if isinstance(x, keras.layers.Conv2D))
        with patches_as_products(filter(_trains, convolutions)):
            tokens = self.stem(images)
        return ops.reshape(tokens, (-1, *self.token_shape))  # A trace loses the count.

    def through(self, x: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
        for block in self.blocks[start:stop]:
            x = block(x)
        return x

    def frozen_depth(self) -> int:
        """How many blocks come before the first weight that trains; 0 if none of them trains."""
        trains = [_trains(block) for block in self.blocks]
        return trains.index(True) if any(trains) and not _trains(self.stem) else 0

    def layers_before(self, depth: int) -> list[keras.Layer]:
        return [self.stem, *self.blocks[:depth]]

    def trains_before(self, depth: int) -> bool:
        return any(map(_trains, self.layers_before(depth)))


@keras.saving.register_keras_serializable(package="relvit_keras")
class SigLIPTokens(keras.Model):
    """KerasHub's encoder returns the image's embedding alone. This returns the patch tokens too.

    The embedding comes first, where another model has its class token: (B, 1 + N, C).
    """

    def __init__(self, encoder: keras.Model, **kwargs: Any) -> None:
        kwargs.setdefault("dtype", encoder.dtype_policy)
        super().__init__(**kwargs)
        self.encoder = encoder
        self.built = True

    def call(self, images: Tensor, training: bool | None = None) -> Tensor:
        _, count, width = self.compute_output_shape(images.shape)
        x = ops.reshape(self.encoder.embedding(images), (-1, count - 1, width))
        for block in self.encoder.encoder_layers:
            x = block(x, training=training)
        return self.end(x)

    def end(self, x: Tensor) -> Tensor:
        """All that follows the blocks."""
        tokens = self.encoder.post_layer_norm(x)
        return ops.concatenate([self.encoder.head(tokens)[:, None], tokens], axis=1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        side = self.encoder.image_shape[0] // self.encoder.patch_size
        return input_shape[0], 1 + side**2, self.encoder.hidden_dim

    def get_config(self) -> dict[str, Any]:
        encoder = keras.saving.serialize_keras_object(self.encoder)
        return keras.layers.Layer.get_config(self) | {"encoder": encoder}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"encoder": keras.saving.deserialize_keras_object(config["encoder"])})


def as_transformer(extractor: Any) -> Transformer | None:
    """None for another family, and for one that drops, is quantised or holds a user's layers."""
    split = _SPLITS.get(type(extractor).__name__)
    if not split or not all(map(_is_plain, all_layers(extractor))):
        return None
    return split(extractor)


def _dinov2(model: Any) -> Transformer:
    return Transformer(model.embeddings, model.encoder.layers, model.layernorm, *_shapes(model))


def _vit(model: Any) -> Transformer:
    _, stem, encoder = model.layers
    return Transformer(stem, encoder.encoder_layers, encoder.layer_norm, *_shapes(model))


def _siglip(model: Any) -> Transformer:
    encoder = model.encoder
    stem, blocks = encoder.embedding, encoder.encoder_layers
    shapes = tuple(encoder.image_shape), (stem.num_positions, encoder.hidden_dim)
    return Transformer(stem, blocks, model.end, *shapes, added_tokens=1)


_SPLITS = {"DINOV2Backbone": _dinov2, "ViTBackbone": _vit, "SigLIPTokens": _siglip}


def _shapes(model: Any) -> tuple[Any, Any]:
    return tuple(model.image_shape), tuple(model.output.shape[1:])


def _trains(layer: keras.Layer) -> bool:
    """`trainable_weights` would miss LoRA's, or a layer's that was unfrozen inside a frozen one."""
    return any(weight.trainable for weight in layer.weights)


def _is_plain(layer: keras.Layer) -> bool:
    """Whether it is known to give the same output in training, so that this can be stored."""
    return (
        type(layer).__module__.split(".")[0] in ("keras", "keras_hub", "relvit_keras")
        and not (getattr(layer, "rate", 0) or layer.quantization_mode)
        and getattr(layer, "data_format", "channels_last") == "channels_last"
    )
