"""A question's words, and their ids."""

import re
from collections import Counter
from collections.abc import Iterable

# Letters, digits, "_" and combining accents: so plain that a serving graph can do the same.
WORD = re.compile(r"[\w\u0300-\u036f]+")
PADDING, UNKNOWN, FIRST_WORD = 0, 1, 2


def split_words(question: str) -> list[str]:
    """The question's words, in lower case and without punctuation.

    >>> split_words("What's on the T-shirt?")
    ['what', 's', 'on', 'the', 't', 'shirt']
    """
    return [word.lower() for word in WORD.findall(question)]


def build_vocabulary(questions: Iterable[str], min_count: int = 1) -> list[str]:
    """The words that come at least `min_count` times, sorted. Give it training questions only."""
    counts = Counter(word for question in questions for word in split_words(question))
    return sorted(word for word, count in counts.items() if count >= min_count)
