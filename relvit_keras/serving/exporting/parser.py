"""The parser that goes into a graph, and the layouts that it gives outside of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.language.layout import NO_CAPSULE, NOUN_TAGS, layout_from_heads, prunable
from relvit_keras.language.words import FIRST_WORD, PADDING, UNKNOWN, split_words
from relvit_keras.models.parser import ParserNetwork

_QUESTIONS_AT_ONCE = 256


@dataclass(frozen=True)
class FittedParser:
    """Plain values, which can be stored or sent to another process.

    Attributes:
        vocabulary: As a `QuestionEncoder`'s.
        max_words: It reads no further into a question. Never less than the model's.
        weights: Of its `ParserNetwork`.
    """

    vocabulary: list[str]
    max_words: int
    weights: list[NDArray[Any]]

    def network(self) -> ParserNetwork:
        network = ParserNetwork(FIRST_WORD + len(self.vocabulary))
        network.set_weights(self.weights)
        return network

    def layouts(self, questions: Sequence[str], encoder: QuestionEncoder) -> NDArray[np.int32]:
        """What the graph gives, (B, num_layers, max_words), by the rules that training used."""
        rows = [split_words(question)[: self.max_words] for question in questions]
        layouts = np.full((len(rows), encoder.num_layers, encoder.max_words), NO_CAPSULE, np.int32)
        for padded, words, (choices, nouns) in zip(layouts, rows, self._read(rows), strict=True):
            heads = without_loops(choices)
            layout = layout_from_heads(heads, encoder.num_layers)
            if encoder.prune:
                tags = [NOUN_TAGS[0] if is_noun else "" for is_noun in nouns]
                layout[:, prunable(words, heads, tags)] = NO_CAPSULE
            padded[:, : len(words)] = layout[:, : encoder.max_words]
        return layouts

    def _read(self, rows: Sequence[Sequence[str]]) -> list[tuple[list[int], list[int]]]:
        """For each word, its likeliest head and whether it is a noun."""
        network, found = self.network(), []
        ids = word_ids(rows, self.vocabulary)
        for start in range(0, len(rows), _QUESTIONS_AT_ONCE):
            part = slice(start, start + _QUESTIONS_AT_ONCE)
            logits = network(ids[part])
            heads, nouns = (
                keras.ops.convert_to_numpy(logits[name]).argmax(-1).tolist()
                for name in ("heads", "is_noun")
            )
            found += [
                (chosen[: len(words)], tags[: len(words)])
                for words, chosen, tags in zip(rows[part], heads, nouns, strict=True)
            ]
        return found


def word_ids(rows: Sequence[Sequence[str]], vocabulary: Sequence[str]) -> NDArray[np.int32]:
    """Padded to the longest row, or to two words: Keras warns of a softmax over one."""
    known = {word: index for index, word in enumerate(vocabulary, FIRST_WORD)}
    ids = np.full((len(rows), max([2, *map(len, rows)])), PADDING, np.int32)
    for row, words in zip(ids, rows, strict=True):
        row[: len(words)] = [known.get(word, UNKNOWN) for word in words]
    return ids


def without_loops(choices: Sequence[int]) -> list[int]:
    """Each word chose its head alone. Where they form a loop, its first word becomes a root."""
    heads = list(choices)
    for word in range(len(heads)):
        above = heads[word]
        for _ in heads:
            if above == word:
                heads[word] = word
                break
            above = heads[above]
    return heads
