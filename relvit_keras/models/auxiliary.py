"""The state that RelViT adds to a model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Shape
from relvit_keras.backend.internals import all_layers, own_statistics
from relvit_keras.layers.dictionary import ConceptFeatureDictionary
from relvit_keras.layers.teacher import ProjectionHead, Teacher


class AuxiliaryTasks(keras.layers.Layer):
    """Holds the teacher, the dictionary, and any projection heads with their centres.

    Args:
        terms: The losses, as (source, scope): see `choices.MODES`.
        dictionary: Needed where a source is `"concept"`, and where there are no heads.
        has_heads: Whether the projection is `"mlp"`.
        temperatures: For `"teacher"`, and for the student in each scope.
    """

    def __init__(
        self,
        terms: Sequence[tuple[str, str]],
        dictionary: ConceptFeatureDictionary | None,
        has_heads: bool,
        temperatures: Mapping[str, float],
        momentum: float,
        seed: int | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.terms = tuple(terms)
        self.dictionary: Any = dictionary
        self.temperatures = dict(temperatures)
        self.heads = {
            scope: ProjectionHead(dtype=self.dtype_policy, name=f"{scope}_projection_head")
            for scope in sorted({scope for _, scope in terms if has_heads})
        }
        self.teacher = Teacher(momentum, name="teacher")
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.loss_trackers = [
            keras.metrics.Mean(f"{source}_{scope}_loss") for source, scope in terms
        ]
        if has_heads:
            self.entropy_tracker = keras.metrics.Mean("teacher_entropy")

    def build(self, tokens_shape: Shape) -> None:
        if not self.heads:
            return
        channels = tokens_shape[-1]
        for scope, head in self.heads.items():
            head.build((None, channels) if scope == "global" else (None, None, channels))
        self.centers = self.add_weight(
            shape=(len(self.terms), channels),
            initializer="zeros",
            dtype="float32",
            trainable=False,
            autocast=False,
            name="centers",
        )

    def student_weights(self, backbone: keras.Layer) -> list[keras.Variable]:
        return [weight for part in (backbone, *self.heads.values()) for weight in part.weights]

    def follow(self, backbone: keras.Layer, positions: Iterable[int] | None = None) -> None:
        """Give the teacher its own copy of each weight that training can change."""
        student = self.student_weights(backbone)
        if positions is None:
            moving = set(map(id, _statistics(backbone)))
            positions = [i for i, w in enumerate(student) if w.trainable or id(w) in moving]
        self.teacher.follow(student, positions)

    def as_teacher(self, backbone: keras.Layer, part: keras.Layer) -> keras.StatelessScope:
        """A scope in which `part`, which is the backbone or a head, has the teacher's weights."""
        return self.teacher.standing_in_for(self.student_weights(backbone), part)


@contextmanager
def keeping_statistics(model: keras.Layer) -> Iterator[None]:
    """Undo what the block does to batch norm's moving statistics.

    A view is brighter, darker or more blurred than the images that the model will be given.
    """
    before = [(weight, ops.copy(weight.value)) for weight in _statistics(model)]
    yield
    for weight, value in before:
        weight.assign(value)


def _statistics(model: keras.Layer) -> list[keras.Variable]:
    """The weights that training changes without a gradient, as batch norm's means."""
    return [
        weight
        for layer in all_layers(model)
        if layer.trainable
        for weight in own_statistics(layer)
        if keras.backend.is_float_dtype(weight.dtype)
    ]
