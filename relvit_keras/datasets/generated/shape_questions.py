"""Questions about a drawn scene, each with its parse tree and its answer."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from relvit_keras.datasets.generated.phrases import Phrase, phrase, yes_or_no

QUESTION_TYPES = ("attribute", "count", "comparison", "relation")

_Item = TypeVar("_Item")
# The axis, and the sign of the difference along it.
_RELATIONS = {"left": ("x", -1), "right": ("x", 1), "above": ("y", -1), "below": ("y", 1)}
_CLEAR_GAP = 0.1  # Nearer than this, people would disagree on which lies left of which.


class Thing(NamedTuple):
    size: str
    color: str
    shape: str
    x: float
    y: float


_Question = tuple[Phrase, str]
_Description = tuple[str, ...]  # Values of a thing's attributes, in the order they are said.


def ask(
    things: Sequence[Thing], colours: list[str], shapes: list[str], rng: np.random.Generator
) -> Iterator[tuple[str, Phrase, str]]:
    """A few (type, question, answer) of each type. Relations, the slowest to learn, get most."""
    scene = _Scene(things, colours, shapes, rng)
    makers = scene.attributes, scene.counts, scene.comparisons, scene.relations
    for kind, maker in zip(QUESTION_TYPES, makers, strict=True):
        seen = set()
        for question, answer in maker():
            if (text := tuple(question.words)) not in seen:
                seen.add(text)
                yield kind, question, answer


class _Scene:
    def __init__(
        self,
        things: Sequence[Thing],
        colours: list[str],
        shapes: list[str],
        rng: np.random.Generator,
    ) -> None:
        self.things, self.colours, self.shapes, self.rng = things, colours, shapes, rng

    def attributes(self) -> Iterator[_Question]:
        for attribute in ("color", "shape", "size"):
            options = [
                (thing, name)
                for thing in self.things
                for name in self._names(thing, most=2)
                if getattr(thing, attribute) not in name
            ]
            if options:
                thing, name = self._pick(options)
                question = phrase([phrase(["what"], attribute)], "is", [self._noun(name, "the")])
                yield question, getattr(thing, attribute)

    def counts(self) -> Iterator[_Question]:
        for group in (self._any_group() for _ in range(2)):
            subject = self._noun(group, phrase(["how"], "many"), plural=True)
            yield phrase([subject], "are", ["there"]), str(len(self._matching(group)))

    def comparisons(self) -> Iterator[_Question]:
        first, second = self._any_group(), self._any_group()
        gap = len(self._matching(first)) - len(self._matching(second))
        if first != second:
            word, holds = self._pick([("more", gap > 0), ("fewer", gap < 0)])
            other = self._noun(second, "than", plural=True)
            subject = self._noun(first, word, plural=True, after=[other])
            yield phrase([], "are", ["there", subject]), yes_or_no(holds)

    def relations(self) -> Iterator[_Question]:
        options = [
            (first_name, relation, second_name, gap > 0)
            for first, second in itertools.permutations(self.things, 2)
            for relation, (axis, sign) in _RELATIONS.items()
            if abs(gap := sign * (getattr(first, axis) - getattr(second, axis))) > _CLEAR_GAP
            for first_name in self._names(first, most=1)
            for second_name in self._names(second, most=1)
        ]
        for _ in range(6 if options else 0):
            first, relation, second, holds = self._pick(options)
            if relation in ("left", "right"):
                place = phrase([], relation, [self._noun(second, "of", "the")])
            else:
                place = self._noun(second, relation, "the")
            yield phrase([], "is", [self._noun(first, "the"), place]), yes_or_no(holds)

    def _matching(self, description: _Description) -> list[Thing]:
        return [thing for thing in self.things if set(description) <= set(thing[:3])]

    def _names(self, thing: Thing, most: int) -> list[_Description]:
        """The descriptions that fit it alone. A name of one word is a colour or a shape."""
        names: list[_Description] = [(thing.color,), (thing.shape,)]
        if most > 1:
            names += itertools.combinations(thing[:3], 2)
        return [name for name in names if self._matching(name) == [thing]]

    def _any_group(self) -> _Description:
        """Mostly of a thing that is there, or nearly every count would be 0."""
        thing = self._pick(self.things)
        size, colour, shape = thing[:3]
        if self.rng.random() < 0.4:
            colour, shape = self._pick(self.colours), self._pick(self.shapes)
        return self._pick([(size,), (colour,), (shape,), (colour, shape)])

    def _noun(
        self,
        description: _Description,
        *before: str | Phrase,
        plural: bool = False,
        after: Sequence[Phrase] = (),
    ) -> Phrase:
        *adjectives, noun = (
            description if description[-1] in self.shapes else (*description, "thing")
        )
        return phrase([*before, *adjectives], noun + "s" * plural, after)

    def _pick(self, options: Sequence[_Item]) -> _Item:
        return options[int(self.rng.integers(len(options)))]
