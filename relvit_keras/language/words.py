"""A question's words, and their ids."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from relvit_keras.errors import InputError

# `\w` leaves out combining marks, which are the vowels of Hindi and Thai.
_MARKS = "".join(c for c in map(chr, range(0x10000)) if unicodedata.category(c).startswith("M"))
WORD = re.compile(rf"[\w{_MARKS}]+")
PADDING, UNKNOWN, FIRST_WORD = 0, 1, 2


def normalize(question: str) -> str:
    """One spelling for texts that look the same. Half an emoji becomes "?"."""
    return unicodedata.normalize(
        "NFC", " ".join(question.encode(errors="replace").decode().split())
    )


def require_list(questions: Iterable[str]) -> None:
    if isinstance(questions, str):
        raise InputError(f"give a list of questions; got the one string {questions!r}")


def split_words(question: str) -> list[str]:
    """Split a question into lower-case words, without punctuation.

    >>> split_words("What's on the T-shirt?")
    ['what', 's', 'on', 'the', 't', 'shirt']
    """
    return [word.lower() for word in WORD.findall(normalize(question))]


def build_vocabulary(questions: Iterable[str], min_count: int = 1) -> list[str]:
    """Return the sorted words that occur at least `min_count` times in `questions`.

    Give it the training questions only.
    """
    require_list(questions)
    counts = Counter(word for question in questions for word in split_words(question))
    return sorted(word for word, count in counts.items() if count >= min_count)
