"""From a parse tree to the groups of words that each capsule layer should merge."""

import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from relvit_keras.errors import InputError, require_positive

NO_CAPSULE = -1
NOUN_TAGS = ("NOUN", "PROPN")
COLOURS = {
    "beige", "black", "blue", "brown", "cyan", "gold", "gray", "green", "grey", "orange", "pink",
    "purple", "red", "silver", "tan", "white", "yellow",
}  # fmt: skip


def layout_from_heads(heads: Sequence[int], num_layers: int) -> NDArray[np.int32]:
    """Turn a parse tree into a layout of shape (num_layers, words).

    The layout gives each word a number in each layer, and words with equal numbers are a group.

    A word's height is its distance to its furthest leaf. At level l, each largest subtree of
    height l or less is a group, and any other word stands alone. The layers take the top levels of
    a tall tree, so that the last always holds one group.

    Args:
        heads: `heads[i]` is the index of word i's head. A root has its own index, and later roots
            are joined under the first. -1 is padding, and stays -1.
        num_layers: The number of capsule layers.

    >>> layout_from_heads([1, 3, 3, 3], 2).tolist()  # very tiny red cylinders
    [[1, 1, 2, 3], [3, 3, 3, 3]]
    """
    require_positive(num_layers=num_layers)
    paths = paths_to_root(heads)
    heights = [0] * len(paths)
    for path in paths:
        for distance, word in enumerate(path):
            heights[word] = max(heights[word], distance)
    tallest = max(heights, default=0)

    layout = np.empty((num_layers, len(paths)), np.int32)
    for layer in range(num_layers):
        level = layer + 1 + max(0, tallest - num_layers)
        for word, path in enumerate(paths):
            within = [above for above in path if heights[above] <= level] or path[:1]
            layout[layer, word] = within[-1] if path else NO_CAPSULE
    return layout


def paths_to_root(heads: Sequence[int]) -> list[list[int]]:
    """Each word, its head, and so on up to the first root. Raises unless `heads` is a forest."""
    heads = list(map(operator.index, heads))
    for word, head in enumerate(heads):
        if head != NO_CAPSULE and not (0 <= head < len(heads) and heads[head] != NO_CAPSULE):
            raise InputError(f"word {word} has the head {head}, which is no word's index")
    roots = [word for word, head in enumerate(heads) if head == word]
    for root in roots:
        heads[root] = roots[0]

    paths = []
    for word, head in enumerate(heads):
        path = [] if head == NO_CAPSULE else [word]
        while path and heads[path[-1]] != path[-1]:
            path.append(heads[path[-1]])
            if len(path) > len(heads):
                raise InputError(
                    f"the heads above word {word} form a loop; a root's head is itself"
                )
        paths.append(path)
    return paths


def prunable(words: Sequence[str], heads: Sequence[int], tags: Sequence[str]) -> list[int]:
    """The leaves that are neither nouns nor colours."""
    return [
        index
        for index, (word, tag) in enumerate(zip(words, tags, strict=True))
        if index not in heads and tag not in NOUN_TAGS and word not in COLOURS
    ]
