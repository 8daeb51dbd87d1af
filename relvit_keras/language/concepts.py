"""The concepts that a question mentions."""

from collections import Counter
from collections.abc import Iterable

from relvit_keras.language.trees import Parse

_CONTENT_TAGS = ("NOUN", "PROPN", "VERB", "ADJ")
# Words that frame a question, and say nothing of what the image holds.
_STOP_LIST = {
    "appear", "be", "call", "color", "colour", "contain", "different", "do", "find", "have",
    "image", "item", "kind", "least", "less", "locate", "look", "made", "make", "many", "material",
    "more", "most", "much", "name", "number", "object", "other", "photo", "photograph", "picture",
    "place", "present", "same", "see", "seem", "shape", "show", "side", "size", "sort", "thing",
    "type", "use", "visible",
}  # fmt: skip


def content_lemmas(parse: Parse) -> set[str]:
    """The lemmas of its nouns, verbs and adjectives."""
    pairs = zip(parse.lemmas, parse.tags, strict=True)
    return {lemma for lemma, tag in pairs if tag in _CONTENT_TAGS}


def frequent_concepts(questions: Iterable[set[str]], most: int) -> set[str]:
    """The `most` frequent lemmas that are off the stop list. Ties go by the alphabet."""
    counts = Counter(lemma for lemmas in questions for lemma in lemmas - _STOP_LIST)
    return set(sorted(counts, key=lambda lemma: (-counts[lemma], lemma))[:most])
