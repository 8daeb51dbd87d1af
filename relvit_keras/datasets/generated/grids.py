"""The task of the study of routing, as arrays in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from relvit_keras.datasets.generated import grid_questions
from relvit_keras.datasets.generated.grid_questions import ATTRIBUTES, CONDITIONS, SIDE, STRUCTURES
from relvit_keras.errors import InputError, require_choice, require_positive

_VALUES = [value for values in ATTRIBUTES.values() for value in values]
_SEEN = ("attribute", "attribute-1-hop", "attribute-2-hops", "exists", "exists-1-hop", "and")


@dataclass(frozen=True, eq=False, repr=False)
class GridQuestions:
    """Generated questions, each about its own grid, as returned by `draw_grid_questions`.

    Attributes:
        features: (N, 3, 3, 9). A thing's channels are 1 for its values, in the order of `ANSWERS`.
        questions: Their text, of `MAX_WORDS` words at most.
        heads: Each question's tree, as `language.QuestionEncoder.encode` takes it.
        answers: (N,), each an index into `ANSWERS`.
    """

    ANSWERS: ClassVar[tuple[str, ...]] = (*_VALUES, "no", "yes")
    MAX_WORDS: ClassVar[int] = grid_questions.MAX_WORDS

    features: NDArray[np.float32]
    questions: list[str]
    heads: list[list[int]]
    answers: NDArray[np.int32]

    def scrambled(self) -> Self:
        """A copy whose trees keep their shapes, with the words in random places.

        A question always gets the same tree, as it would from a bad parser.
        """
        trees = dict(zip(self.questions, self.heads, strict=True))
        for question, heads in trees.items():
            places = Random(question).sample(range(len(heads)), len(heads))
            trees[question] = [places[heads[places.index(word)]] for word in range(len(heads))]
        return replace(self, heads=[trees[question] for question in self.questions])


def draw_grid_questions(
    count: int, condition: str = "A", structures: Sequence[str] = _SEEN, seed: int = 0
) -> GridQuestions:
    """Draw 3 x 3 grids of three to six things, each with a question, its tree and its answer.

    A hop, such as "above red cube", goes to the next cell. "before" goes left, and "after" right.

    Args:
        count: How many questions.
        condition: In `"A"` cubes are gray or blue, and cylinders red or green. `"B"` swaps those.
        structures: The kinds of question to draw, in turn. The default is `"attribute"`,
            `"attribute-1-hop"`, `"attribute-2-hops"`, `"exists"`, `"exists-1-hop"` and `"and"`. It
            leaves out `"exists-2-hops"` and `"and-1-hop"`, so that you can test on those.
        seed: The random seed. Sets that differ in `seed`, `condition` or `structures` are drawn
            independently.

    Example:

    >>> drawn = draw_grid_questions(1, structures=["and-1-hop"])
    >>> drawn.questions[0], drawn.ANSWERS[drawn.answers[0]]
    ('is there red thing and small cube after gray sphere', 'yes')
    """
    require_positive(count=count)
    require_choice("condition", condition, CONDITIONS)
    if isinstance(structures, str) or not structures:
        raise InputError(f"structures must be a list of one name or more; got {structures!r}")
    for structure in structures:
        require_choice("a structure", structure, list(STRUCTURES))

    rng = Random(f"{seed} {condition} {list(structures)}")
    features = np.zeros((count, SIDE, SIDE, len(_VALUES)), np.float32)
    questions, heads, answers = [], [], []
    for index, cells in enumerate(features):
        structure = structures[index % len(structures)]
        grid, question, answer = grid_questions.ask(structure, condition, rng)
        for (row, column), thing in grid.items():
            for value in thing:
                cells[row, column, _VALUES.index(value)] = 1
        questions.append(" ".join(question.words))
        heads.append(question.heads)
        answers.append(GridQuestions.ANSWERS.index(answer))
    return GridQuestions(features, questions, heads, np.array(answers, np.int32))
