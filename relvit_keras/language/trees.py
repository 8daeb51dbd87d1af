"""spaCy's parse of a question, recast as a tree over the question's words."""

from typing import Any, NamedTuple

from relvit_keras.language.words import WORD

# Part of the cache's key: raise it with any change to what `read_parse` returns.
RULES_VERSION = 1


class Parse(NamedTuple):
    """For each word: its head's index (a root's own), its universal tag, and its lemma."""

    heads: list[int]
    tags: list[str]
    lemmas: list[str]


def read_parse(doc: Any) -> Parse:
    """One entry for each of `split_words(doc.text)`, whose cuts are not always spaCy's."""
    heads = _content_heads(doc)
    token_at = {token.idx + offset: token for token in doc for offset in range(len(token))}
    tokens = [token_at[match.start()] for match in WORD.finditer(doc.text)]
    first_word: dict[int, int] = {}
    for word, token in enumerate(tokens):
        first_word.setdefault(token.i, word)

    def head_of(word: int, token: int) -> int:
        if first_word[token] != word:  # The "5" of "3.5" hangs under the "3".
            return first_word[token]
        while heads[token] != token:  # Climb past punctuation.
            token = heads[token]
            if token in first_word:
                return first_word[token]
        return word

    return Parse(
        [head_of(word, token.i) for word, token in enumerate(tokens)],
        [token.pos_ for token in tokens],
        [token.lemma_.lower() for token in tokens],
    )


def _content_heads(doc: Any) -> list[int]:
    """spaCy hangs a noun under its preposition. Give the noun its place and its dependents."""
    heads = [token.head.i for token in doc]
    for token in doc:
        noun, preposition = token.i, token.head.i
        if token.dep_ == "pobj" and heads[noun] == preposition != noun:
            above = heads[preposition]
            heads = [noun if head == preposition else head for head in heads]
            heads[preposition] = noun
            heads[noun] = noun if above == preposition else above
    return heads
