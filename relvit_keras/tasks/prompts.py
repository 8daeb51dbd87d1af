"""The sentences that a text head reads for its labels, and the prompts that are worth a try."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from relvit_keras.backbones.siglip import embed_sentences, sentences_of
from relvit_keras.choices import PROMPT, SOMETHING_ELSE, is_pair
from relvit_keras.data.tables.checks import labels_in
from relvit_keras.data.tables.descriptions import read_descriptions
from relvit_keras.data.tables.records import TRAIN, Table

if TYPE_CHECKING:
    from relvit_keras.settings import Settings


# Besides the default: for things, and for actions.
_FOR_WORDS = ("a photo of a {}.", "a person {}")
# For an attribute and a thing, for what the object does, and for what is done to it.
_FOR_PAIRS = (
    "a photo of a {}.",
    "a photo of a {object} {verb}ing.",
    "a photo of a person {verb}ing a {object}.",
)
_NO_WORDS = [PROMPT.format("something")]  # The same for each label, so it favours none.


def text_embeddings(labels: Sequence[str], settings: "Settings") -> NDArray[np.float32]:
    return embed_sentences(settings.backbone, _sentences(labels, settings.prompt, settings))


def candidates(
    labels: Sequence[str], table: Table, settings: "Settings"
) -> dict[str | None, NDArray[np.float32]]:
    """The labels' embeddings under each prompt worth a try, and under None with no words at all."""
    usual = _sentences(labels, settings.prompt, settings)
    others: dict[str | None, list[list[str]]] = {}
    if "prompt" not in settings.given:
        prompts = _FOR_PAIRS if all(map(is_pair, labels)) else _FOR_WORDS
        others = {prompt: _sentences(labels, prompt, settings) for prompt in prompts}
        if labels_in(table, TRAIN).issuperset(labels):  # Else some label has nothing but its words.
            others[None] = [_NO_WORDS] * len(labels)
    tried = {settings.prompt: usual, **{key: own for key, own in others.items() if own != usual}}
    groups = [x for own in tried.values() for x in own]
    embeddings = embed_sentences(settings.backbone, groups, settings.features_dtype)
    return dict(zip(tried, np.split(embeddings, len(tried)), strict=True))


def _sentences(labels: Sequence[str], prompt: str, settings: "Settings") -> list[list[str]]:
    others = {SOMETHING_ELSE: _NO_WORDS}
    if prompt in _FOR_PAIRS[1:]:  # It may have been chosen, and a new label be no pair.
        single = [label for label in labels if not is_pair(label)]
        others = dict(zip(single, sentences_of(single, PROMPT, {}), strict=True)) | others
    if settings.folds and "prompt" not in settings.given:  # A label such as 17 is only a name.
        others |= {label: _NO_WORDS for label in labels if not any(map(str.isalpha, label))}
    descriptions = read_descriptions(settings.descriptions) if settings.descriptions else {}
    return sentences_of(labels, prompt, {**others, **descriptions})
