"""Multi-label recognition, of interactions or of anything else."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
from keras import ops

from relvit_keras import backend
from relvit_keras._typing import Shape, Tensor
from relvit_keras.choices import POOLINGS, choose_head
from relvit_keras.errors import InputError, require_choice
from relvit_keras.layers.interaction import InteractionHead
from relvit_keras.layers.tokens import as_tokens, max_pool
from relvit_keras.models.backbone import Backbone


@keras.saving.register_keras_serializable(package="relvit_keras")
class InteractionClassifier(backend.Steps):
    """A backbone, pooling, LayerNorm and Dense: the HICO model of RelViT (Ma et al., 2022).

    It takes pixels from 0 to 255, (B, H, W, 3), bare or under the key `"image"`, and returns
    float32 logits, (B, labels). Train it with `losses.InteractionLoss`.

    Args:
        backbone: Any Keras model from pixels to (B, N, C) or (B, H, W, C).
        labels: The label of each output.
        head: `"flat"` learns each label apart. `"factored"` learns verbs and objects and scores
            `verb:object` as their product, so it can score a pair it never saw, but can't tell
            which verb goes with which object in one image. By default factored if every label is
            such a pair.
        pooling: `"max"` or `"mean"` over the patch tokens, the `"class"` token, or
            `"class+mean"`, the last two side by side. By default that if the backbone has a
            class token, else the paper's `"max"`.

    Example:

    >>> backbone = rk.backbones.from_preset("tiny", image_size=32)
    >>> model = InteractionClassifier(backbone, ["hold:dog", "ride:horse"])
    >>> model.head, tuple(model(ops.zeros((4, 32, 32, 3))).shape)
    ('factored', (4, 2))
    """

    def __init__(
        self,
        backbone: keras.Model,
        labels: Sequence[str],
        head: str | None = None,
        pooling: str | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("dtype", backbone.dtype_policy)
        super().__init__(**kwargs)
        if isinstance(labels, str) or not 0 < len(set(labels)) == len(labels):
            raise InputError(f"labels must be a list of distinct names; got {labels!r}")
        has_class_token = isinstance(backbone, Backbone) and backbone.prefix_tokens > 0
        pooling = pooling or ("class+mean" if has_class_token else "max")
        require_choice("pooling", pooling, POOLINGS)
        if "class" in pooling and not has_class_token:
            raise InputError(f"{pooling!r} pooling needs a class token; this backbone has none")

        self.backbone = backbone
        self.labels = list(labels)
        self.head = choose_head(labels, head)
        self.pooling = pooling
        self.scorer = InteractionHead(
            labels, self.head == "factored", dtype="float32", name="interaction_head"
        )
        if isinstance(backbone, Backbone) and backbone.image_size:
            self.build((None, backbone.image_size, backbone.image_size, 3))

    def build(self, input_shape: Shape | Mapping[str, Shape]) -> None:
        if not self.scorer.built:
            images = keras.KerasTensor((None, *_image_of(input_shape)[1:]))
            self.scorer.build(self.embed(images).shape)

    def call(self, inputs: Tensor | Mapping[str, Tensor], training: bool | None = None) -> Tensor:
        return self.scorer(self.embed(_image_of(inputs), training=training))

    def embed(self, images: Tensor, training: bool | None = None) -> Tensor:
        """The pooled features that the head sees, (B, features)."""
        if "class" not in self.pooling:
            tokens = as_tokens(self.backbone(images, training=training))
            return max_pool(tokens) if self.pooling == "max" else ops.mean(tokens, axis=1)
        summary, patches = self.backbone(images, with_class_token=True, training=training)
        if self.pooling == "class":
            return summary
        return ops.concatenate([summary, ops.mean(patches, axis=1)], axis=-1)

    def get_config(self) -> dict[str, Any]:
        return keras.layers.Layer.get_config(self) | {
            "backbone": keras.saving.serialize_keras_object(self.backbone),
            "labels": list(self.labels),
            "head": self.head,
            "pooling": self.pooling,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        backbone = keras.saving.deserialize_keras_object(config["backbone"])
        return cls(**config | {"backbone": backbone})


def _image_of(inputs: Any) -> Any:
    return inputs["image"] if isinstance(inputs, Mapping) else inputs
