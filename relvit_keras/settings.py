"""The settings of a run, each declared once. Importing this loads no backend."""

import math
from dataclasses import dataclass, fields, replace
from os.path import abspath, expanduser
from typing import Any, Self

from relvit_keras import choices, limits
from relvit_keras.backbones import sources
from relvit_keras.backbones.siglip.labels import require_prompt
from relvit_keras.data.tables.records import TRAIN, Table, terms
from relvit_keras.declaration import Declaration, setting
from relvit_keras.errors import InputError, require_positive, within
from relvit_keras.tasks.lookup import task_of, task_of_kind
from relvit_keras.tasks.models import (
    ANSWERING,
    KINDS,
    MODELS,
    RECOGNITION,
    ROUTED_MODELS,
    models_for,
)

_FOR_LABELS, _OUR_CLASSIFIERS = models_for(RECOGNITION), models_for(RECOGNITION, own=False)
_FOR_QUESTIONS, _OUR_ANSWERERS = models_for(ANSWERING), models_for(ANSWERING, own=False)


def _require_pairs(stored_views: int) -> None:
    if stored_views < 0 or stored_views == 1:  # RelViT compares two.
        raise InputError(f"stored_views must be 0, or 2 or more; got {stored_views}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`relvit train`'s flags, by the same names. `for_table` fills in those left as None.

    Some stay None: `trainable_blocks`, for all of them; `patience`, for no early stop; `pooling`,
    which follows from the backbone; files that are not given; and what the model has no use for.

    Three are for recipes, and have no flag: `view_size`, as for `batches`; `regions`, the file of
    `store_regions`, for a model with no backbone; and `recipe`, a recipe's other choices as JSON
    values, which the run keeps and `resume` compares. With a `recipe`, no block is frozen unasked.
    """

    # fmt: off
    model: str | None = setting(
        None, "the task model", unset="classifier for labels, mcan for questions",
        choices=KINDS, listed=MODELS, init_from="always",
    )
    backbone: str = setting(
        sources.DEFAULT,
        "hf://ORG/MODEL, a folder, a .keras or .pth file, pvt_v2_b0 to pvt_v2_b5, tiny or tiny_cnn",
        metavar="NAME", init_from="always",
    )
    image_size: int = setting(
        224, "the side of the square images, in pixels",
        check=limits.up_to(limits.IMAGE_SIZE), init_from="always",
    )
    trainable_blocks: int | None = setting(
        None, "train only the backbone's last N blocks",
        unset="2; 0 of SigLIP; all of an untrained one; for questions 0, unless --aux needs some",
        init_from="by default",
    )
    head: str | None = setting(
        None, "an output for each label; or for each verb and object; or from the labels' words",
        unset="text with a SigLIP backbone, else factored if every label is verb:object",
        choices=choices.HEADS, models=_OUR_CLASSIFIERS, init_from="always",
    )
    pooling: str | None = setting(
        None, "how an image's tokens become one vector",
        unset="for labels, class+mean if the backbone has a class token, else max; for questions, "
        "they stay apart",
        choices=choices.POOLINGS, models=(*_OUR_CLASSIFIERS, "mcan", "lr-mcan"),
        init_from="always", resume="if given",
    )
    prompt: str = setting(
        choices.PROMPT, "the sentence that the text head reads for a label, with {} for its words",
        check=require_prompt, metavar="TEXT", models=_OUR_CLASSIFIERS, init_from="always",
    )
    descriptions: str | None = setting(
        None, "a table of label,description, whose sentences take the prompt's place",
        metavar="FILE", models=_OUR_CLASSIFIERS, init_from="always",
    )
    exclusive: str | None = setting(
        None, "train and score with a softmax over the labels, and not a sigmoid for each",
        unset="auto, which is on if every row has exactly one label, or with the text head",
        choices=("auto", "on", "off"), models=_FOR_LABELS, earlier="off",
    )
    factored_loss: str = setting(
        "product", "with sigmoids, train a factored head on each pair, or on each verb and object",
        choices=choices.FACTORED_LOSSES, models=_OUR_CLASSIFIERS, init_from="by default",
        earlier="product",
    )
    probe: str = setting(
        "auto", "first fit the head to the frozen backbone; auto does so if that is pretrained",
        choices=("auto", "on", "off"), models=_OUR_CLASSIFIERS, earlier="off",
    )
    preset: str | None = setting(
        None, "a question model's sizes", unset="small",
        choices=choices.PRESETS, models=_OUR_ANSWERERS, init_from="always",
    )
    max_words: int | None = setting(
        None, "cut questions to this many words", unset="the longest, from 14 to 46",
        check=limits.up_to(limits.MAX_WORDS), models=_FOR_QUESTIONS, init_from="always",
    )
    glove: str | None = setting(
        None, "start the word embeddings from this text file", metavar="FILE", models=_OUR_ANSWERERS
    )
    text_encoder: str | None = setting(
        None, "read questions with this frozen, pretrained BERT, in place of learned embeddings: "
        "hf://ORG/MODEL or a folder",
        metavar="NAME", models=_OUR_ANSWERERS, init_from="always",
    )
    rubi: bool = setting(
        False, "train against the questions' biases with RUBi", models=_OUR_ANSWERERS
    )
    routing: str = setting(
        "parser", "how capsules choose their parents",
        choices=choices.ROUTINGS, models=ROUTED_MODELS, init_from="always",
    )
    strength: float = setting(
        1.0, "scales the routing's pairwise scores",
        check=within(0), models=ROUTED_MODELS, init_from="always",
    )
    num_capsules: int = setting(
        16, "the capsules in each layer of lr-mcan, which routes that many of a question's words",
        check=require_positive, models=("lr-mcan",), init_from="always",
        earlier=lambda stored: 8 if stored.get("preset") == "small" else 16,
    )
    prune: bool = setting(
        False, "give no capsule to the parse tree's leaves, except nouns and colours",
        models=(*ROUTED_MODELS, "own-answerer"), init_from="always",
    )
    parser: str = setting(
        choices.PARSER, "a spaCy model's name or folder",
        metavar="NAME", models=_FOR_QUESTIONS, init_from="always",
    )
    aux: str | None = setting(
        None, "the auxiliary losses",
        unset="relvit for questions, or with any flag of RelViT's, if blocks train; else none",
        choices=choices.MODES, relvit="mode",
    )
    aux_weight: float = setting(
        0.1, "the weight of the auxiliary losses, the paper's alpha",
        check=within(0), relvit="alpha",
    )
    aux_schedule: str | None = setting(
        None, "adaptive holds the auxiliary losses back, so that they don't swamp the task",
        unset="adaptive",
        choices=choices.SCHEDULES, relvit="schedule", earlier="paper",
    )
    teacher_momentum: float = setting(
        choices.TEACHER_MOMENTUM,
        "the EMA momentum of the teacher; left alone, the adaptive schedule fits it to the run",
        check=within(0, 1), relvit="momentum",
    )
    teacher_temperature: float = setting(
        choices.TEACHER_TEMPERATURE, "the teacher's temperature; lower makes its targets sharper",
        check=require_positive, relvit="teacher_temperature",
    )
    symmetric: bool = setting(
        False, "also swap the student's view with the teacher's, and average", relvit="symmetric"
    )
    concepts: str | None = setting(
        None, "the lemmas that count as a question's concepts, one a line",
        metavar="FILE", models=_FOR_QUESTIONS,
    )
    max_concepts: int = setting(
        choices.MAX_CONCEPTS, "without --concepts, take this many of the most frequent lemmas",
        check=require_positive, models=_FOR_QUESTIONS,
    )
    queue_size: int = setting(
        choices.QUEUE_SIZE, "how many images the dictionary keeps for each concept",
        check=require_positive, relvit="queue_size",
    )
    sampling: str = setting(
        "most_recent", "how one of a concept's images is drawn",
        choices=choices.SAMPLINGS, relvit="sampling",
    )
    dictionary_dtype: str = setting(
        "float32", "float16 halves the dictionary's memory",
        choices=choices.DICTIONARY_DTYPES, relvit="dictionary_dtype",
    )
    epochs: int | None = setting(
        None, "passes over the training rows; with 0, the text head is left as its words start it",
        unset="enough for 1,000 updates, from 5 to 50", check=within(0), compare="equal",
    )
    batch_size: int | None = setting(
        None, "rows in each update", unset="16 photos, or 64 questions",
        check=require_positive, compare="equal",
    )
    accumulate: int = setting(
        1, "take each batch in N parts, in less memory", check=require_positive
    )
    learning_rate: float | None = setting(
        None, "the peak learning rate", unset="by the model", check=require_positive
    )
    backbone_learning_rate: float | None = setting(
        None, "the backbone's own peak learning rate",
        unset="a hundredth of --learning-rate; a third for tiny; all of it for tiny_cnn",
        check=require_positive,
    )
    pos_weight: float = setting(
        choices.POS_WEIGHT, "how many negatives a positive counts for",
        check=require_positive, models=_FOR_LABELS,
    )
    patience: int | None = setting(
        None, "stop after N epochs with no better validation score",
        check=require_positive, compare="never",
    )
    balance: bool = setting(False, "draw rare classes as often as common ones", compare="equal")
    framing: str | None = setting(
        None, "how an image becomes a square",
        unset="crop a photo; squash it for SigLIP, or for a question",
        choices=choices.FRAMINGS, init_from="by default",
    )
    skip_augmentations: tuple[str, ...] = setting(
        (), f"leave these out, with commas between: {','.join(choices.AUGMENTATIONS)}",
        metavar="LIST", parse=lambda text: tuple(text.split(",")),
    )
    stored_views: int | None = setting(
        None, "run the backbone's frozen blocks only once, on N augmented copies of each image, "
        "and keep their output on disk; 0 turns this off, and augments anew in every epoch",
        unset="4, or a fifth of the epochs if that is more, where it saves time and fits the disk",
        check=_require_pairs, earlier=0,
    )
    dtype: str = setting(
        "float32", "the Keras dtype policy", choices=choices.DTYPES, init_from="by default"
    )
    jit: str = setting(
        "auto", "compile with XLA, or with torch.compile", choices=choices.JIT, resume="free"
    )
    distribute: bool = setting(
        False, "share each batch among all devices", resume="free", compare="never"
    )
    checkpoint_minutes: float = setting(
        10.0, "save a checkpoint this often within an epoch", check=require_positive, resume="free"
    )
    tensorboard: bool = setting(
        False, "log each epoch's figures for TensorBoard, in the run's tensorboard/", resume="free"
    )
    init_from: str | None = setting(
        None, "start from this run's model", metavar="RUN", compare="never"
    )
    seed: int = setting(
        0, "fixes the held-out rows and every draw", check=within(0, 2**31 - 2), compare="equal"
    )
    view_size: int | None = setting(None, check=require_positive)
    regions: str | None = setting(None, models=_FOR_QUESTIONS)
    recipe: dict[str, Any] | None = setting(None)
    # fmt: on

    def __post_init__(self) -> None:
        object.__setattr__(self, "skip_augmentations", tuple(self.skip_augmentations))
        if self.exclusive == "auto":
            object.__setattr__(self, "exclusive", None)
        if self.descriptions:  # `predict --labels` reads it again, from any folder.
            object.__setattr__(self, "descriptions", abspath(expanduser(self.descriptions)))
        choices.require_known_augmentations(self.skip_augmentations)
        for name, declared in DECLARED.items():
            declared.require_valid(name, getattr(self, name))
        if self.glove and self.text_encoder:
            raise InputError("glove and text_encoder each supply the words' vectors; choose one")
        if self.trainable_blocks == 0 and self.aux not in (None, "none"):
            raise InputError(
                f"with trainable_blocks 0 the backbone is frozen, so aux {self.aux!r} could change "
                "nothing: train some blocks, or use aux 'none'"
            )

    @property
    def uses_concepts(self) -> bool:
        return "relvit" in str(self.aux)

    @property
    def _asks_for_aux(self) -> bool:
        """By `aux` or, if that is unset, by any other setting of RelViT's."""
        if self.aux:
            return self.aux != "none"
        return relvit_arguments(self) != relvit_arguments(Settings())

    def for_table(self, table: Table) -> Self:
        """These settings, with the defaults that depend on the table or on each other.

        This is for a script that builds its own `RelViT`, so an unset `aux` becomes "relvit" if any
        block trains. `train` and `Experiment` leave RelViT out for labels, unless it is asked for.
        """
        return self._filled(table, is_guided=True)

    def _filled(self, table: Table, is_guided: bool) -> Self:
        task = task_of(table)
        filled: Any = self._or(model=task.default_model)
        filled._require_suited(table)
        filled = replace(filled, **task.settle(filled, table))
        if self.epochs == 0 and filled.head != "text":
            raise InputError("epochs must be above 0, except with the text head; got 0")
        if filled.batch_size % self.accumulate:
            raise InputError(
                f"accumulate must divide the batch size, {filled.batch_size}; got {self.accumulate}"
            )
        steps = max(1, len(table.rows(TRAIN)) // filled.batch_size)
        slower = {"tiny_cnn": 1, "tiny": 3}.get(self.backbone, 100)
        can_guide = filled.trainable_blocks != 0 and not self.regions
        filled = filled._or(
            aux="relvit" if can_guide and (is_guided or self._asks_for_aux) else "none",
            epochs=min(max(5, math.ceil(choices.USUAL_UPDATES / steps)), 50),
            backbone_learning_rate=filled.learning_rate / slower,
        )
        if filled.aux != "none":
            filled = filled._or(aux_schedule="adaptive")
        for name in ("concepts", "max_concepts"):
            if not filled.uses_concepts and getattr(self, name) != getattr(Settings, name):
                raise InputError(f"{name} is a setting of aux 'relvit'; not of aux {filled.aux!r}")
        return replace(filled, framing=task.choose_framing(filled.framing))

    def _or(self, **defaults: Any) -> Self:
        missing = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **missing)

    def _require_suited(self, table: Table) -> None:
        if task_of_kind(self.model) is not task_of(table):
            holds = terms(table).contents
            raise InputError(f"{table.source} holds {holds}, which {self.model} can't train on")
        for name, declared in DECLARED.items():
            models = declared.models or KINDS
            if self.model not in models and getattr(self, name) != getattr(Settings, name):
                ours = ", ".join(model for model in models if model in MODELS)
                raise InputError(f"{name} is a setting of {ours}; not of {self.model}")


FIELDS = {field.name: field for field in fields(Settings)}
DECLARED: dict[str, Declaration] = {
    name: field.metadata["declaration"] for name, field in FIELDS.items()
}


def with_defaults(settings: Settings, table: Table) -> Settings:
    """`for_table`, as the commands and `train` have it."""
    return settings._filled(table, task_of(table).is_guided)


def names_with(**rules: Any) -> list[str]:
    """The settings that are declared so, such as `names_with(resume="free")`."""
    return [
        name
        for name, declared in DECLARED.items()
        if all(getattr(declared, rule) == value for rule, value in rules.items())
    ]


def relvit_arguments(settings: Settings) -> dict[str, Any]:
    values = {rule.relvit: getattr(settings, name) for name, rule in DECLARED.items()}
    return {name: value for name, value in values.items() if name and value is not None}


def is_given(settings: Settings, name: str, table: Table) -> bool:
    """A value equal to its default is not, and nor is one that `for_table` filled in."""
    value, default = getattr(settings, name), getattr(Settings, name)
    if isinstance(value, choices.Inferred):
        return False
    if value == default or default is not None:
        return bool(value != default)
    try:
        unset: dict[str, Any] = {name: None}
        is_filled = settings.framing and settings == replace(
            settings.for_table(table), exclusive=settings.exclusive
        )
        return not is_filled or all(
            getattr(fill(replace(settings, **unset), table), name) != value
            for fill in (Settings.for_table, with_defaults)
        )
    except InputError:  # The other settings rest on this one.
        return True
