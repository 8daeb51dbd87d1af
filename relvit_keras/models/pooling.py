"""A backbone's tokens as one vector for each image."""

from typing import Any

import keras
from keras import ops

from relvit_keras import backend
from relvit_keras._typing import Tensor
from relvit_keras.choices import POOLINGS
from relvit_keras.errors import InputError, require_choice
from relvit_keras.layers.tokens import as_tokens, max_pool
from relvit_keras.models.backbone import Backbone


def has_class_token(backbone: keras.Model | None) -> bool:
    return isinstance(backbone, Backbone) and backbone.prefix_tokens > 0


def require_pooling(backbone: keras.Model, pooling: str) -> None:
    require_choice("pooling", pooling, POOLINGS)
    if "class" in pooling and not has_class_token(backbone):
        raise InputError(f"{pooling!r} pooling needs a class token; this backbone has none")


def pooled(backbone: keras.Model, pooling: str, images: Tensor, training: bool | None) -> Tensor:
    if "class" not in pooling:
        tokens = as_tokens(backbone(images, training=training))
        return max_pool(tokens) if pooling == "max" else ops.mean(tokens, axis=1)
    summary, patches = backbone(images, with_class_token=True, training=training)
    if pooling == "class":
        return summary
    return ops.concatenate([summary, ops.mean(patches, axis=1)], axis=-1)


class Embedder(backend.Forward):
    """A task model's backbone and pooling as a model of their own, whose outputs can be stored."""

    def __init__(self, task_model: Any) -> None:
        super().__init__(autocast=False)
        self.backbone, self.pooling = task_model.backbone, task_model.pooling
        self.built = True

    def call(self, images: Tensor) -> Tensor:
        return ops.cast(pooled(self.backbone, self.pooling, images, False), "float32")

    def get_config(self) -> dict[str, Any]:
        return {"backbone": self.backbone.get_config(), "pooling": self.pooling}
