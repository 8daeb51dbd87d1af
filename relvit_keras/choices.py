"""The names that settings choose among. Importing this loads no backend."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from relvit_keras.errors import InputError, require_choice

# Each mode's losses, as (source of the target, scope). A "concept" target comes from the
# dictionary, and a "view" target from the teacher on the image's other view.
_ESVIT = (("view", "global"), ("view", "local"))
_RELVIT = (("concept", "global"), ("concept", "local"))
MODES: dict[str, tuple[tuple[str, str], ...]] = {
    "none": (),
    "dino": _ESVIT[:1],
    "esvit": _ESVIT,
    "relvit": _RELVIT,
    "relvit+esvit": _RELVIT + _ESVIT,
}
SCHEDULES = ("adaptive", "paper")
USUAL_UPDATES = 1000
QUEUE_SIZE = 10
SAMPLINGS = ("most_recent", "uniform")
HEAD_LEARNING_RATE = 3e-3
POS_WEIGHT = 10.0
DEFAULT_THRESHOLD = 0.5
ACTIVATIONS = ("sigmoid", "softmax", "none")
BACKENDS = ("tensorflow", "jax", "torch")
PRESETS = ("small", "paper")
ROUTINGS = ("none", "scale", "mul", "unary", "learned", "parser")
PARSER = "en_core_web_sm"
MAX_CONCEPTS = 200
FACTORED_LOSSES = ("product", "parts")
PROMPT = "a photo of {}."
SOMETHING_ELSE = "(something else)"  # A text head's label for what no other one fits.
POOLINGS = ("max", "mean", "class", "class+mean")
AUGMENTATIONS = ("crop", "jitter", "hue", "grey", "blur", "flip")
FRAMINGS = ("crop", "squash", "pad")
FRAMING = "squash"  # It shows the whole image: a label may depend on any part.
PADDING_LEVEL = 128  # Grey is near every backbone's mean.
DARK_BELOW = 2**14  # A 16-bit image with no brighter level may use only its low bits.
HICO_PROTOCOLS = ("official", "relvit", "sklearn")
DTYPES = ("float32", "mixed_bfloat16", "mixed_float16")
DICTIONARY_DTYPES = ("float32", "float16")
HOST_COUNT = "KERAS_DISTRIBUTION_NUM_PROCESSES"  # Of the variables that Keras joins hosts by.
JIT = {"on": True, "off": False, "auto": "auto"}


class ProjectionDefaults(NamedTuple):
    """The arguments of `RelViT` whose defaults depend on its projection."""

    alpha: float
    momentum: float
    teacher_temperature: float


PROJECTIONS = {
    "dictionary": ProjectionDefaults(alpha=1.0, momentum=0.997, teacher_temperature=0.07),
    "mlp": ProjectionDefaults(alpha=0.1, momentum=0.999, teacher_temperature=0.04),
}


class HeadKind(NamedTuple):
    """What must be known of a classifier's head before a backend is loaded.

    Attributes:
        class_name: In `models/heads.py`.
        learning_rate: The default one.
        needs_pairs: Whether every label must be `verb:object`.
        reads_text: Whether it starts from the labels' text embeddings. It then compares them with
            the backbone's own embedding of the image, under a softmax, and needs no training.
    """

    class_name: str
    learning_rate: float = HEAD_LEARNING_RATE
    needs_pairs: bool = False
    reads_text: bool = False


HEADS = {
    "flat": HeadKind("FlatHead"),
    "factored": HeadKind("FactoredHead", needs_pairs=True),
    "text": HeadKind("TextHead", learning_rate=5e-4, reads_text=True),
}


def is_pair(label: str) -> bool:
    """Whether it is `verb:object`."""
    return label.count(":") == 1 and all(label.split(":"))


def parts_of(label: str) -> tuple[str, ...]:
    """`("verb:", ":object")` of a pair, and any other label alone."""
    verb, _, thing = label.partition(":")
    return (f"{verb}:", f":{thing}") if is_pair(label) else (label,)


def choose_head(labels: Sequence[str], head: str | None, has_text: bool) -> str:
    """`head` if it suits the labels, or else the usual one for them."""
    not_pairs = [label for label in labels if not is_pair(label)]
    if head is None:
        return "text" if has_text else "flat" if not_pairs else "factored"
    require_choice("head", head, list(HEADS))
    if HEADS[head].needs_pairs and not_pairs:
        raise InputError(
            f"the {head} head needs every label as verb:object, and {not_pairs[0]!r} is not"
        )
    return head


def reads_text(head: str | None) -> bool:
    """False too for a model that has no head of this package's."""
    return head is not None and HEADS[head].reads_text


def require_schedule_suits(projection: str | None, schedule: str | None) -> None:
    if (projection, schedule) == ("dictionary", "adaptive"):
        raise InputError(
            "the adaptive schedule warms up the heads of the projection 'mlp', and 'dictionary' "
            "has none. Leave the schedule out"
        )


def require_known_augmentations(names: Collection[str]) -> None:
    for name in names:
        require_choice("an augmentation to skip", name, AUGMENTATIONS)
