"""A backbone's tokens as one vector for each image."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Tensor
from relvit_keras.backend import BaseModel
from relvit_keras.choices import POOLINGS
from relvit_keras.errors import InputError, require_choice
from relvit_keras.layers.parts import as_tokens, max_pool
from relvit_keras.models.backbone import Backbone
from relvit_keras.models.wrapping import in_policy, layer_at


def has_class_token(backbone: keras.Model | None) -> bool:
    return isinstance(backbone, Backbone) and backbone.prefix_tokens > 0


def require_pooling(backbone: keras.Model, pooling: str) -> None:
    require_choice("pooling", pooling, POOLINGS)
    if "class" in pooling and not has_class_token(backbone):
        raise InputError(f"{pooling!r} pooling needs a class token; this backbone has none")


def pooled(backbone: keras.Model, pooling: str, images: Tensor, training: bool | None) -> Tensor:
    options = {"with_class_token": True} if "class" in pooling else {}
    return _pool(backbone(images, training=training, **options), pooling)


def _pool(output: Any, pooling: str) -> Tensor:
    if "class" not in pooling:
        tokens = as_tokens(output)
        return max_pool(tokens) if pooling == "max" else ops.mean(tokens, axis=1)
    summary, patches = output
    if pooling == "class":
        return summary
    return ops.concatenate([summary, ops.mean(patches, axis=1)], axis=-1)


class Embedder(keras.Model):
    """A task model's backbone and pooling as a model of their own, from pixels to (B, C).

    A model with no `pooling` needs `backbone_path`, and gets the mean of that backbone's tokens.
    With a `policy`, the backbone computes in that, here alone.
    """

    def __init__(
        self, task_model: Any, backbone_path: Sequence[int] = (), policy: str | None = None
    ) -> None:
        super().__init__(autocast=False)
        self.policy = policy
        is_ours = isinstance(task_model, BaseModel)
        self.pooling = getattr(task_model, "pooling", None) if is_ours else None
        self.backbone = task_model.backbone if self.pooling else layer_at(task_model, backbone_path)
        self.built = True

    def call(self, images: Tensor) -> Tensor:
        with in_policy(self.backbone, self.policy):
            if self.pooling:
                return ops.cast(pooled(self.backbone, self.pooling, images, False), "float32")
            return self.pool(self.backbone(images, training=False))

    def pool(self, output: Any) -> Tensor:
        """Of the backbone's output, as the task model asks for it."""
        if self.pooling:
            return ops.cast(_pool(output, self.pooling), "float32")
        # A model of the user's may ask for the class token too.
        features = ops.cast(keras.tree.flatten(output)[-1], "float32")
        return features if len(features.shape) == 2 else ops.mean(as_tokens(features), axis=1)

    def get_config(self) -> dict[str, Any]:
        with in_policy(self.backbone, self.policy):
            return {"backbone": self.backbone.get_config(), "pooling": self.pooling}


def embed_images(model: keras.Model, backbone_path: Sequence[int], images: Tensor) -> Tensor:
    return Embedder(model, backbone_path)(images)


def embed_regions(features: Tensor) -> Tensor:
    """The mean of (B, regions, C). A region of zeros is padding."""
    regions = ops.reshape(features, (ops.shape(features)[0], -1, features.shape[-1]))
    count = ops.sum(ops.cast(ops.any(regions != 0, axis=-1), "float32"), axis=1, keepdims=True)
    return ops.sum(regions, axis=1) / ops.maximum(count, 1)
