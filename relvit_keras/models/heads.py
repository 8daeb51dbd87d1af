"""A classifier's heads: from pooled features to one logit for each label.

Each has a row in `choices.HEADS`.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike, NDArray

from relvit_keras._typing import Shape, Tensor
from relvit_keras.choices import HEADS, POS_WEIGHT, parts_of
from relvit_keras.errors import InputError, some_of
from relvit_keras.losses import InteractionLoss, SoftmaxLoss


class Head(keras.layers.Layer):
    """A subclass makes the layer `dense`, with an output for each of `units`, and writes `call`.

    A unit is what the head learns about: a label, or a verb or an object that labels share.

    Args:
        labels: The label of each logit.
        exclusive: Whether the logits are for a softmax.
    """

    dense: keras.layers.Dense
    can_score = "the labels that its table had"
    has_uneven_channels = False  # Whether a regression does better to standardise its inputs.

    def __init__(self, labels: Sequence[str], exclusive: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.labels, self.exclusive = tuple(labels), exclusive
        self.units = tuple(self.list_units())

    def build(self, input_shape: Shape) -> None:
        self.dense.build(input_shape)

    def list_units(self) -> Sequence[str]:
        return self.labels

    def units_of(self, label: str) -> tuple[str, ...]:
        return (label,)

    @staticmethod
    def default_loss(exclusive: bool, pos_weight: float, unseen: Sequence[int]) -> keras.Loss:
        """It also decides whether the scores are a softmax of the logits, or their sigmoids."""
        return SoftmaxLoss(unseen) if exclusive else InteractionLoss(pos_weight)

    def named_axes(self) -> dict[int, tuple[int, Sequence[str]]]:
        """By a weight's id, the axis that changes with the labels, and the name of each place."""
        return {id(weight): (-1, self.units) for weight in self.dense.weights}

    def require_scorable(self, labels: Sequence[str]) -> None:
        """Raise unless a head for these labels could be made of this one, with no training."""
        known = set(self.units)
        if unknown := [label for label in labels if not known.issuperset(self.units_of(label))]:
            raise InputError(
                f"this head can't score {some_of(unknown)}, but only {self.can_score}. The text "
                "head can score any words"
            )

    def awaits_probe(self) -> bool:
        """Whether it is untrained, and a linear probe can fit it through `linearized`."""
        return False

    def linearized(self, features: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The input of `dense`, and what is added to the sum of each label's units."""
        raise NotImplementedError


class FlatHead(Head):
    """LayerNorm and Dense, with an output for each label."""

    def __init__(self, labels: Sequence[str], exclusive: bool = False, **kwargs: Any) -> None:
        super().__init__(labels, exclusive, **kwargs)
        # Start near the best guess that ignores the image, given one label an image and the
        # default loss, so that a short run spends no updates on finding it.
        prior = (POS_WEIGHT / (POS_WEIGHT + len(labels))) ** (1 / len(self.units_of(labels[0])))
        self.norm = keras.layers.LayerNormalization(epsilon=1e-5, dtype="float32", name="norm")
        self.dense = keras.layers.Dense(
            len(self.units),
            kernel_initializer=keras.initializers.TruncatedNormal(stddev=0.01),
            bias_initializer=keras.initializers.Constant(math.log(prior / (1 - prior))),
            dtype="float32",
            name="dense",
        )

    def build(self, input_shape: Shape) -> None:
        self.norm.build(input_shape)
        self.dense.build(input_shape)

    def call(self, features: Tensor) -> Tensor:
        return self.unit_logits(features)

    def unit_logits(self, features: Tensor) -> Tensor:
        return self.dense(self.norm(features))

    def awaits_probe(self) -> bool:
        # A linear probe leaves the norm alone.
        return bool((self.norm.gamma.numpy() == 1).all() and np.ptp(self.dense.bias.numpy()) == 0)

    def linearized(self, features: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        centred = features - features.mean(axis=1, keepdims=True)
        deviation = np.sqrt(centred.var(axis=1, keepdims=True) + self.norm.epsilon)
        return centred / deviation, np.zeros((1, len(self.labels)))


class FactoredHead(FlatHead):
    """An output for each verb and each object.

    `verb:object` has the probability `sigmoid(v) * sigmoid(o)`, whose logit is
    `v + o - log(1 + exp(v) + exp(o))`. If the labels are `exclusive`, its logit is `v + o`, and
    their softmax is in proportion to `softmax(v) * softmax(o)`.
    """

    can_score = "pairs of the verbs and objects that its table had"

    def __init__(self, labels: Sequence[str], exclusive: bool = False, **kwargs: Any) -> None:
        super().__init__(labels, exclusive, **kwargs)
        place = {unit: index for index, unit in enumerate(self.units)}
        self.verb_units = tuple(place[parts_of(label)[0]] for label in labels)
        self.object_units = tuple(place[parts_of(label)[1]] for label in labels)

    def list_units(self) -> Sequence[str]:
        verbs, objects = zip(*(label.split(":") for label in self.labels), strict=True)
        return [f"{verb}:" for verb in sorted(set(verbs))] + [f":{x}" for x in sorted(set(objects))]

    def units_of(self, label: str) -> tuple[str, ...]:
        return parts_of(label)

    def call(self, features: Tensor) -> Tensor:
        return self.join(self.unit_logits(features))

    def join(self, logits: Tensor) -> Tensor:
        """(B, units) -> (B, labels)."""
        verb = ops.take(logits, ops.array(list(self.verb_units), "int32"), axis=-1)
        thing = ops.take(logits, ops.array(list(self.object_units), "int32"), axis=-1)
        if self.exclusive:
            return verb + thing
        terms = ops.stack([ops.zeros_like(verb), verb, thing], axis=-1)
        return verb + thing - ops.logsumexp(terms, axis=-1)

    def unit_targets(self, targets: Tensor) -> Tensor:
        """A verb or an object is present where any of its pairs is: (B, labels) -> (B, units)."""
        units = ops.array([list(self.verb_units), list(self.object_units)], "int32")
        members = ops.sum(ops.one_hot(units, self.dense.units, dtype="float32"), axis=0)
        return ops.max(ops.cast(targets, "float32")[..., None] * members, axis=-2)


class TextHead(Head):
    """`logit = text[label] . x + verb[label] . x + object[label] . x`, with `x` of length 1.

    `text` is fixed. The other two start at zero, and pairs share them, so an unseen pair gains from
    what its verb and its object learn elsewhere. A label that is no pair has one vector of its own.
    """

    has_uneven_channels = True

    def __init__(self, labels: Sequence[str], exclusive: bool = False, **kwargs: Any) -> None:
        super().__init__(labels, exclusive, **kwargs)
        place = {unit: index for index, unit in enumerate(self.units)}
        # The place past the last stands for no unit, and adds 0.
        pairs = [(*map(place.__getitem__, parts_of(label)), len(place)) for label in labels]
        self._first, self._second = (tuple(pair[side] for pair in pairs) for side in (0, 1))
        self.dense = keras.layers.Dense(
            len(place), kernel_initializer="zeros", dtype="float32", name="dense"
        )

    def list_units(self) -> Sequence[str]:
        return sorted({part for label in self.labels for part in parts_of(label)})

    def units_of(self, label: str) -> tuple[str, ...]:
        return parts_of(label)

    def build(self, input_shape: Shape) -> None:
        shape = (len(self.labels), input_shape[-1])
        self.text = self.add_weight(shape=shape, initializer="zeros", trainable=False, name="text")
        self.dense.build(input_shape)

    def start_from(self, text_embeddings: ArrayLike) -> None:
        embeddings = np.asarray(text_embeddings, np.float32)
        if embeddings.ndim != 2 or len(embeddings) != len(self.labels):
            raise InputError(f"text_embeddings needs a row for each label; got {embeddings.shape}")
        self.build((None, embeddings.shape[1]))
        self.text.assign(embeddings)

    def call(self, features: Tensor) -> Tensor:
        direction = ops.normalize(features, axis=-1)
        # With channels of about 1, the learning rate means what it does for any Dense layer.
        learned = self.dense(direction * math.sqrt(features.shape[-1]))
        learned = ops.pad(learned, [[0, 0], [0, 1]])
        first, second = (
            ops.take(learned, ops.array(list(units), "int32"), axis=-1)
            for units in (self._first, self._second)
        )
        return ops.matmul(direction, ops.transpose(self.text)) + first + second

    def named_axes(self) -> dict[int, tuple[int, Sequence[str]]]:
        return super().named_axes() | {id(self.text): (0, self.labels)}

    def require_scorable(self, labels: Sequence[str]) -> None:
        """Any words will do."""

    def awaits_probe(self) -> bool:
        return not self.dense.kernel.numpy().any()

    def linearized(self, features: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        direction = features / np.linalg.norm(features, axis=1, keepdims=True)
        return direction * np.sqrt(features.shape[1]), direction @ self.text.numpy().T


# Keras files a head's weights under its class's name, and stored files have both under this one.
FlatHead.__name__ = FactoredHead.__name__ = "InteractionHead"


def head_class(name: str) -> type[Head]:
    return globals()[HEADS[name].class_name]
