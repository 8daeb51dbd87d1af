"""Whether an image is unlike all that a model knows, from the same pass that gives its outputs."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
from keras import ops
from numpy.typing import NDArray

from relvit_keras._typing import Tensor
from relvit_keras.models.classifier import InteractionClassifier
from relvit_keras.models.pooling import Embedder
from relvit_keras.models.wrapping import outputs_of

_WATCHING = threading.Lock()


class Familiarity(NamedTuple):
    """An image is unfamiliar if its features' cosine with each of `prototypes` is under `least`.

    Attributes:
        prototypes: (count, C), of length 1. One of another length has in effect its own `least`.
    """

    prototypes: NDArray[Any]
    least: float

    def is_unfamiliar(self, features: Tensor) -> Tensor:
        direction = ops.normalize(ops.cast(features, "float32"), axis=-1)
        return ops.max(ops.matmul(direction, self.prototypes.T), axis=-1) < self.least


class WithFeatures(keras.Model):
    """A task model that returns its outputs and its `Embedder`'s, from one run of the backbone."""

    def __init__(self, task_model: Any, embedder: Embedder) -> None:
        super().__init__(autocast=False)
        self.task_model, self.embedder = task_model, embedder
        self.built = True

    def call(self, inputs: Any) -> tuple[Tensor, Tensor]:
        if type(self.task_model) is InteractionClassifier:
            features = self.embedder(inputs["image"] if isinstance(inputs, Mapping) else inputs)
            return self.task_model({"features": features}, training=False), features
        with _WATCHING, outputs_of(self.embedder.backbone) as seen:
            outputs = self.task_model(inputs, training=False)
        # A model that calls its backbone layer by layer gives no features.
        return outputs, self.embedder.pool(seen[0]) if seen else outputs[:, :0]
