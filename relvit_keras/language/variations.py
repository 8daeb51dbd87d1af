"""New questions made of known ones, so that a parser learns more than those by heart."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from random import Random

from relvit_keras.language.words import WORD, normalize, split_words

_SWAPPED_SHARE = 0.3


def splices(questions: Sequence[str], random: Random) -> Iterator[str]:
    """Without end: one question up to a word, then what follows that word in another."""
    cuts = [
        [(match[0].lower(), text[: match.end()], text[match.end() :]) for match in matches]
        for text in map(normalize, questions)
        if (matches := list(WORD.finditer(text)))
    ]
    endings = defaultdict(list)
    for question in cuts:
        for word, _, ending in question:
            endings[word].append(ending)
    while cuts:
        word, start, _ = random.choice(random.choice(cuts))
        yield start + random.choice(endings[word])


def swaps(
    questions: Sequence[str], roles: Sequence[Sequence[Hashable]], random: Random
) -> Iterator[tuple[int, str]]:
    """Without end: a question's index, and its text with some words swapped for their likes.

    Two words are alike if they have had the same role, of which `roles` has one for each word.
    """
    likes = defaultdict(list)
    for question, row in zip(questions, roles, strict=True):
        for word, role in zip(WORD.findall(normalize(question)), row, strict=True):
            likes[role].append(word)
    while questions:
        index = random.randrange(len(questions))
        text = normalize(questions[index])
        for match, role in reversed(list(zip(WORD.finditer(text), roles[index], strict=True))):
            if random.random() < _SWAPPED_SHARE:
                text = text[: match.start()] + random.choice(likes[role]) + text[match.end() :]
        if len(split_words(text)) == len(roles[index]):
            yield index, text
