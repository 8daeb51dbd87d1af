"""An image's pooled features: what `Run.embed` and an export's `embed` give."""

from collections.abc import Sequence

import keras
from keras import ops

from relvit_keras._typing import Tensor
from relvit_keras.backend import Steps
from relvit_keras.layers.tokens import as_tokens
from relvit_keras.models.pooling import pooled
from relvit_keras.models.wrapping import layer_at


def embed_images(model: keras.Model, backbone_path: Sequence[int], images: Tensor) -> Tensor:
    """(B, C): as the model pools them itself, or else the mean of its backbone's tokens."""
    if isinstance(model, Steps) and getattr(model, "pooling", None):
        return ops.cast(pooled(model.backbone, model.pooling, images, False), "float32")
    features = ops.cast(layer_at(model, backbone_path)(images, training=False), "float32")
    return features if len(features.shape) == 2 else ops.mean(as_tokens(features), axis=1)


def embed_regions(features: Tensor) -> Tensor:
    """The mean of (B, regions, C). A region of zeros is padding."""
    regions = ops.reshape(features, (ops.shape(features)[0], -1, features.shape[-1]))
    count = ops.sum(ops.cast(ops.any(regions != 0, axis=-1), "float32"), axis=1, keepdims=True)
    return ops.sum(regions, axis=1) / ops.maximum(count, 1)


class ImageEmbedder(keras.Model):
    """`embed_images` as a model, which Keras can compile."""

    def __init__(self, model: keras.Model, backbone_path: Sequence[int]) -> None:
        super().__init__(autocast=False)
        self.model, self._backbone_path = model, tuple(backbone_path)
        self.built = True

    def call(self, images: Tensor) -> Tensor:
        return embed_images(self.model, self._backbone_path, images)
