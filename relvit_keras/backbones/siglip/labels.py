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
    """Embed labels with SigLIP's text tower, for the text head of an `InteractionClassifier`.

    Each embedding is scaled by SigLIP's logit scale, so its dot product with an image's normalised
    embedding is a logit.

    Args:
        backbone: A SigLIP checkpoint's name or folder, as for `from_preset`.
        labels: The labels to embed. `:` and `_` in a label are read as spaces.
        prompt: The sentence to embed for each label. `{}` stands for the label's words. For a pair,
            you can also use `{verb}` and `{object}`.
        descriptions: Maps a label to a sentence to embed in place of the prompt, or to several
            sentences whose embeddings are averaged.

    Returns:
        An array of shape (labels, C), to pass as `text_embeddings`.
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
