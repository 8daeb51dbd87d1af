"""One interface over every feature extractor: pixels in, patch tokens out."""

from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops

from relvit_keras._typing import Shape, Tensor
from relvit_keras.backend.fine_tuning import mark_backbone
from relvit_keras.backend.internals import all_layers, avoid_cudnn_attention
from relvit_keras.errors import InputError
from relvit_keras.files import without_folders
from relvit_keras.layers.parts import as_tokens
from relvit_keras.models.transformer import as_transformer


@keras.saving.register_keras_serializable(package="relvit_keras")
class Backbone(keras.Model):
    """Normalises pixels, runs a feature extractor, and returns its patch tokens.

    `from_preset` returns one. Build one yourself around an extractor that expects normalised
    input, or whose tokens start with a class token. Any other is a backbone as it stands.

    Args:
        extractor: Maps `(pixels / 255 - mean) / std` to (B, N, C) or (B, H, W, C).
        mean: For each channel.
        std: For each channel.
        prefix_tokens: How many tokens lead that are not patches: the class token, then registers.
        image_size: The side of the square images it will see. Given this, it builds at once.

    Call arguments:
        images: (B, H, W, 3), from 0 to 255.
        with_class_token: Return the class token, (B, C), before the patch tokens, (B, N, C).
    """

    def __init__(
        self,
        extractor: keras.Layer,
        mean: Sequence[float] = (0.0, 0.0, 0.0),
        std: Sequence[float] = (1.0, 1.0, 1.0),
        prefix_tokens: int = 0,
        image_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("dtype", extractor.dtype_policy)
        super().__init__(**kwargs)
        self.extractor = extractor
        self.mean = [float(value) for value in mean]
        self.std = [float(value) for value in std]
        self.prefix_tokens = prefix_tokens
        self.image_size = image_size
        self._source: str | None = None  # The name that `from_preset` was given.
        # Where the tokens that it is given were taken, though more may have been unfrozen since.
        self._cut = 0
        if image_size:
            self.build((None, image_size, image_size, 3))

    def build(self, input_shape: Shape) -> None:
        if not self.extractor.built:
            self.extractor(keras.KerasTensor((None, *input_shape[1:])))
        mark_backbone(self.weights)
        avoid_cudnn_attention(self.extractor)

    def call(
        self, images: Tensor, with_class_token: bool = False, training: bool | None = None
    ) -> Tensor:
        transformer = as_transformer(self.extractor)
        if transformer and transformer.takes_tokens(images):
            start = self._cut or transformer.frozen_depth()
            if training and transformer.trains_before(start):
                raise InputError(
                    "the batches hold the stored output of blocks that have since been unfrozen. "
                    "To unfreeze blocks during a run, give the setting stored_views=0"
                )
            tokens = transformer.end(transformer.through(images, start))
        elif transformer and transformer.takes_pixels(images):
            tokens = transformer.end(
                transformer.through(transformer.embed(self._normalized(images)))
            )
        else:
            declared = self.extractor.input if isinstance(self.extractor, keras.Function) else None
            normalized = self._normalized(images)
            inputs = keras.tree.map_structure(lambda _: normalized, declared)  # It may be a dict.
            tokens = as_tokens(self.extractor(inputs, training=training))
        patches = tokens[:, self.prefix_tokens :]
        return (tokens[:, 0], patches) if with_class_token else patches

    def compute_output_spec(
        self, images: Tensor, with_class_token: bool = False, training: bool | None = None
    ) -> Any:
        """Keras would trace the whole of a transformer, each time that a model asks."""
        transformer = as_transformer(self.extractor)
        if not transformer or not (
            transformer.takes_tokens(images) or transformer.takes_pixels(images)
        ):
            return super().compute_output_spec(images, with_class_token, training)
        rows, (count, width) = images.shape[0], transformer.token_shape
        count += transformer.added_tokens - self.prefix_tokens
        patches = keras.KerasTensor((rows, count, width), self.compute_dtype)
        summary = keras.KerasTensor((rows, width), self.compute_dtype)
        return (summary, patches) if with_class_token else patches

    def _normalized(self, images: Tensor) -> Tensor:
        mean, std = (ops.array(list(values), "float32") for values in (self.mean, self.std))
        return (ops.cast(images, "float32") / 255 - mean) / std

    def _frozen_depth(self) -> int:
        """How many blocks `_frozen_output` would run. With 0 there is no such output."""
        transformer = as_transformer(self.extractor)
        return transformer.frozen_depth() if transformer else 0

    def _frozen_output(self, images: Tensor) -> Tensor:
        """The tokens before the first block that trains. `call` takes these in place of pixels."""
        transformer = as_transformer(self.extractor)
        assert transformer
        self._cut = transformer.frozen_depth()
        return transformer.through(transformer.embed(self._normalized(images)), stop=self._cut)

    def save_own_variables(self, store: Any) -> None:
        # KerasHub's DINOv2 trains one table of positions and reloads from another. Its own test
        # for whether they differ sums signed differences, and so loses half of all fine-tunings.
        embeddings: Any = getattr(self.extractor, "embeddings", None)
        trained = getattr(embeddings, "interpolated_position_embeddings", None)
        if trained is not None and trained.shape == embeddings.position_embeddings.shape:
            # A copy: JAX's next training step fails if two variables share one array.
            embeddings.position_embeddings.assign(trained.numpy())
        super().save_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        return keras.layers.Layer.get_config(self) | {
            "extractor": keras.saving.serialize_keras_object(self.extractor),
            "mean": list(self.mean),
            "std": list(self.std),
            "prefix_tokens": self.prefix_tokens,
            "image_size": self.image_size,
            "source": self._source and without_folders(self._source),
            # The configs of subclassed and KerasHub models forget which blocks are frozen.
            "trainable_layers": [layer.trainable for layer in all_layers(self.extractor)],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = config | {"extractor": keras.saving.deserialize_keras_object(config["extractor"])}
        flags, source = config.pop("trainable_layers"), config.pop("source", None)
        backbone = cls(**config)
        backbone._source = source
        _restore_trainable(backbone.extractor, flags)
        return backbone


class FrozenBlocks(keras.Model):
    """A backbone's frozen first blocks as a model of their own, whose output can be stored."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(autocast=False)
        transformer = as_transformer(backbone.extractor)
        assert transformer
        self.backbone, self.token_shape = backbone, transformer.token_shape
        backbone._cut = depth = transformer.frozen_depth()
        self._frozen = transformer.layers_before(depth)
        self.built = True

    def call(self, images: Tensor) -> Tensor:
        return ops.cast(self.backbone._frozen_output(images), "float32")

    def frozen_weights(self) -> list[keras.Variable]:
        return [weight for layer in self._frozen for weight in layer.weights]

    def get_config(self) -> dict[str, Any]:
        return self.backbone.get_config()


def _restore_trainable(extractor: keras.Layer, flags: Sequence[bool]) -> None:
    """From a flag for each of its layers, in the order of the backend that saved them.

    Some models list their input first on PyTorch, and last elsewhere. The right order is the one
    in which no frozen layer holds one that trains.
    """
    layers = all_layers(extractor)
    inputs = [layer for layer in layers if isinstance(layer, keras.layers.InputLayer)]
    root, *inner = (layer for layer in layers if layer not in inputs)
    orders = layers, [root, *inner, *inputs], [root, *inputs, *inner]
    readings = [dict(zip(map(id, order), flags, strict=True)) for order in orders]

    def is_consistent(trains: dict[int, bool]) -> bool:
        frozen = (layer for layer in layers if not trains[id(layer)])
        return not any(trains[id(part)] for layer in frozen for part in all_layers(layer))

    trains = next(filter(is_consistent, readings), readings[0])
    for layer in layers:  # Parents come first, so each child's own flag has the last word.
        layer.trainable = trains[id(layer)]
