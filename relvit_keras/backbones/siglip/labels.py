"""Labels as sentences, and those as the vectors that a text head starts from."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from relvit_keras.backbones.siglip.text import TextTower
from relvit_keras.choices import PROMPT, is_pair
from relvit_keras.errors import InputError


def embed_labels(
    backbone: str,
    labels: Sequence[str],
    prompt: str = PROMPT,
    descriptions: Mapping[str, str | Sequence[str]] | None = None,
) -> NDArray[np.float32]:
    """The `text_embeddings` of an `InteractionClassifier`, (labels, C).

    Each is of the length that SigLIP multiplies a cosine by, so its product with an image's
    normalised embedding is a logit.

    Args:
        backbone: A SigLIP checkpoint's name or folder, as for `from_preset`.
        labels: In each, `:` and `_` are read as spaces.
        prompt: The sentence for a label. `{}` stands for its words, and for a pair so do `{verb}`
            and `{object}`.
        descriptions: By label, a sentence to read in place of the prompt's, or several to average.
    """
    own = [(descriptions or {}).get(label) or sentence(label, prompt) for label in labels]
    sentences = [[texts] if isinstance(texts, str) else list(texts) for texts in own]
    tower = TextTower(str(backbone))
    vectors = _unit_length(tower.embed([text for texts in sentences for text in texts]))
    groups = np.split(vectors, np.cumsum(list(map(len, sentences)))[:-1])
    return tower.scale * _unit_length(np.stack([group.mean(axis=0) for group in groups]))


def sentence(label: str, prompt: str) -> str:
    """What the text tower reads for a label.

    >>> sentence("ride:rocking_horse", "a photo of {}.")
    'a photo of ride rocking horse.'
    >>> sentence("jump:dog", "a {object} that is about to {verb}")
    'a dog that is about to jump'
    """
    require_prompt(prompt=prompt)
    words = label.replace("_", " ")
    verb, _, thing = words.partition(":")
    if not is_pair(label) and ("{verb}" in prompt or "{object}" in prompt):
        raise InputError(
            f"the prompt {prompt!r} needs verb:object labels, and {label!r} is not one"
        )
    return prompt.format(words.replace(":", " "), verb=verb, object=thing)


def require_prompt(prompt: str) -> None:
    try:
        differs = prompt.format("a", verb="a", object="a") != prompt.format("", verb="", object="")
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        differs = False
    if not differs:
        raise InputError(
            f"a prompt must hold one {{}} for the label's words, or {{verb}} and {{object}}, and "
            f"no other braces; got {prompt!r}"
        )


def _unit_length(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
