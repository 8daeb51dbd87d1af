"""The settings of a run, each declared once. Importing this loads no backend."""

import math
from collections.abc import Mapping
from dataclasses import InitVar, dataclass, fields, replace
from os.path import abspath, expanduser
from typing import Any

from relvit_keras import choices, limits
from relvit_keras.backbones import sources
from relvit_keras.backbones.families import default_image_size
from relvit_keras.backbones.siglip import require_prompt
from relvit_keras.data.tables.records import TRAIN, Table, terms
from relvit_keras.declaration import Declaration, setting
from relvit_keras.errors import InputError, require_positive, within
from relvit_keras.tasks.models import (
    ANSWERING,
    KINDS,
    MODELS,
    RECOGNITION,
    ROUTED_MODELS,
    models_for,
)
from relvit_keras.tasks.tables import task_of, task_of_kind

_FOR_LABELS, _OUR_CLASSIFIERS = models_for(RECOGNITION), models_for(RECOGNITION, own=False)
_FOR_QUESTIONS, _OUR_ANSWERERS = models_for(ANSWERING), models_for(ANSWERING, own=False)


class _Unnamed(str):
    """DINOv2's name where the user gave none, so that a user who does name it gets it."""


def _require_pairs(stored_views: int) -> None:
    if stored_views < 0 or stored_views == 1:  # RelViT compares two.
        raise InputError(f"stored_views must be 0, or 2 or more; got {stored_views}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of a training run. They are the flags of `relvit train`, by the same names.

    For example, `Settings(image_size=112, epochs=5)` is `--image-size 112 --epochs 5`.

    Training fills in the fields that you leave as None, from the table and the model. A few stay
    None: `trainable_blocks` if every block trains, `patience` if there is no early stopping,
    `pooling` if it follows from the backbone, files that you don't give, and settings that the
    model has no use for.

    Three fields are for recipes, and have no flag. `view_size` is the argument of `data.batches`.
    `regions` is the file of `data.store_regions`, for a model with no backbone. `recipe` holds a
    recipe's other choices as JSON values, which the run keeps and compares when it is resumed.
    With a `recipe`, every block of the backbone trains unless you set `trainable_blocks`.
    """

    # fmt: off
    model: str | None = setting(
        None,
        "The kind of model to train. classifier is for labels, and the others answer questions.",
        unset="classifier for labels, mcan for questions",
        choices=KINDS, listed=MODELS, init_from="always",
    )
    backbone: str = setting(
        _Unnamed(sources.DINOV2),
        "The network that turns pixels into features. Give a Hugging Face model as "
        "hf://ORG/MODEL, a folder, a .keras or .pth file, or one of pvt_v2_b0 to pvt_v2_b5. tiny "
        "and tiny_cnn are small, untrained backbones that need no download.",
        unset=f"{sources.SIGLIP}, frozen; or {sources.DINOV2} if any flag is about the image's "
        "size, the updates, fine-tuning, RelViT, the head, the loss or the model",
        metavar="NAME", init_from="always",
    )
    image_size: int | None = setting(
        None, "Resize images to a square of this many pixels. A smaller size trains faster.",
        unset="the size that a SigLIP, ViT or Swin trained at, and otherwise 224",
        check=limits.up_to(limits.IMAGE_SIZE), init_from="always",
    )
    trainable_blocks: int | None = setting(
        None, "Fine-tune only the backbone's last N blocks, and freeze the rest. 0 freezes it all.",
        unset="2 for labels; 0 for SigLIP and for questions, unless --aux needs a trainable "
        "backbone; every block of an untrained backbone",
        init_from="by default",
    )
    head: str | None = setting(
        None,
        "The classifier's last layer. flat has an output for each label. factored has one for "
        "each verb and each object, so it can score new pairs. text starts from SigLIP's "
        "embedding of each label's words.",
        unset="text with a SigLIP backbone, factored if every label is verb:object, and otherwise "
        "flat",
        choices=choices.HEADS, models=_OUR_CLASSIFIERS, init_from="always",
    )
    pooling: str | None = setting(
        None, "How the backbone's tokens are pooled into one vector. class takes the class token.",
        unset="for labels, class+mean if the backbone has a class token, and otherwise max; for "
        "questions, no pooling",
        choices=choices.POOLINGS, models=(*_OUR_CLASSIFIERS, "mcan", "lr-mcan"),
        init_from="always",
    )
    prompt: str = setting(
        choices.PROMPT,
        "The sentence that the text head embeds for each label. {} stands for the label's words. "
        "For pairs, you can also write {verb} and {object}. With --folds, the default is only the "
        "first of a few that are tried.",
        check=require_prompt, metavar="TEXT", models=_OUR_CLASSIFIERS, init_from="always",
    )
    descriptions: str | None = setting(
        None,
        "A table with the columns label and description. The text head embeds a label's "
        "descriptions in place of the prompt.",
        metavar="FILE", models=_OUR_CLASSIFIERS, init_from="always",
    )
    exclusive: str | None = setting(
        None,
        "Whether the labels exclude each other. on trains and scores with a softmax over the "
        "labels, and off with a sigmoid for each label.",
        unset="auto, which is on if every row has exactly one label, or with the text head",
        choices=("auto", "on", "off"), models=_FOR_LABELS,
    )
    factored_loss: str = setting(
        "product",
        "What a factored head with sigmoids is trained on. product takes the loss of each pair's "
        "score, and parts adds a loss for the verbs to a loss for the objects.",
        choices=choices.FACTORED_LOSSES, models=_OUR_CLASSIFIERS, init_from="by default",
    )
    probe: str = setting(
        "auto",
        "Before fine-tuning, fit the head to the frozen backbone's features (a linear probe). The "
        "run keeps that model if no epoch beats it. auto does this for a pretrained backbone.",
        choices=("auto", "on", "off"), models=_OUR_CLASSIFIERS, of_epochs=True,
    )
    folds: int | None = setting(
        None,
        "On a frozen backbone, choose the head's L2 penalty and any prompt by N-fold "
        "cross-validation, and then fit the head to all training rows. With 1, the validation rows "
        "choose them. 0 trains by epochs instead.",
        unset="5 for SigLIP or a frozen, pretrained --backbone, or 1 if the table marks validation "
        "rows; 0 if you give --epochs or another flag about them",
        check=within(0, limits.FOLDS), models=_OUR_CLASSIFIERS, compare="never", keeps_siglip=True,
    )
    preset: str | None = setting(
        None,
        "The size of a question model. small trains on a CPU, and paper has the published sizes.",
        unset="small",
        choices=choices.PRESETS, models=_OUR_ANSWERERS, init_from="always",
    )
    max_words: int | None = setting(
        None,
        "The most words that the model reads. A longer question is cut in training and scoring, "
        "and refused in prediction.",
        unset="the longest question's length, but at least 14",
        check=limits.up_to(limits.MAX_WORDS), models=_FOR_QUESTIONS, keeps_siglip=True,
    )
    glove: str | None = setting(
        None, "Initialise the word embeddings from this text file of GloVe or fastText vectors.",
        metavar="FILE", models=_OUR_ANSWERERS,
    )
    text_encoder: str | None = setting(
        None,
        "Read questions with a frozen, pretrained BERT in place of learned word embeddings. Give "
        "hf://ORG/MODEL or a folder.",
        metavar="NAME", models=_OUR_ANSWERERS, init_from="always",
    )
    rubi: bool = setting(
        False,
        "Train with RUBi, which discourages the model from guessing the answer from the question "
        "alone.",
        models=_OUR_ANSWERERS,
    )
    routing: str = setting(
        "parser",
        "How each capsule's output is shared among the next layer's capsules. parser follows the "
        "question's parse tree, and the others are the paper's ablations.",
        choices=choices.ROUTINGS, models=ROUTED_MODELS, init_from="always",
    )
    strength: float = setting(
        1.0, "How strongly the parse tree guides the routing. With 0 the tree is ignored.",
        check=within(0), models=ROUTED_MODELS, init_from="always",
    )
    num_capsules: int = setting(
        16,
        "The number of capsules in each layer of lr-mcan. Only that many of a question's first "
        "words are routed.",
        check=require_positive, models=("lr-mcan",), init_from="always",
    )
    prune: bool = setting(
        False,
        "Give no capsule to words at the leaves of the parse tree, except nouns and colours.",
        models=(*ROUTED_MODELS, "own-answerer"), init_from="always",
    )
    parser: str = setting(
        choices.PARSER, "The spaCy model that parses questions, as a name or a folder.",
        metavar="NAME", models=_FOR_QUESTIONS, init_from="always",
    )
    aux: str | None = setting(
        None,
        "The auxiliary losses to add to the task's loss. relvit pulls together the features of "
        "images that share a concept. dino and esvit compare two views of one image.",
        unset="relvit if the backbone trains and you either train on questions or give another "
        "RelViT flag, and otherwise none",
        choices=choices.MODES, relvit="mode",
    )
    aux_projection: str | None = setting(
        None,
        "What the auxiliary losses compare features through. dictionary takes cosines with the "
        "dictionary's entries, and mlp is the paper's pair of learned heads.",
        unset="dictionary for relvit on labels with a pretrained backbone and no --aux-schedule, "
        "and otherwise mlp",
        choices=choices.PROJECTIONS, relvit="projection",
    )
    aux_weight: float | None = setting(
        None, "The weight of the auxiliary losses, which the paper calls alpha.",
        unset="1 with the dictionary projection, 0.1 with mlp",
        check=within(0), relvit="alpha",
    )
    aux_schedule: str | None = setting(
        None,
        "For the mlp projection. adaptive warms up its heads and limits their gradient, which "
        "suits short runs. paper applies the losses in full from the first update.",
        unset="adaptive",
        choices=choices.SCHEDULES, relvit="schedule",
    )
    teacher_momentum: float | None = setting(
        None, "The EMA momentum of the teacher.",
        unset="0.997 with the dictionary projection; 0.999 with mlp, which the adaptive schedule "
        "lowers for a short run",
        check=within(0, 1), relvit="momentum",
    )
    teacher_temperature: float | None = setting(
        None, "The teacher's softmax temperature. A lower one gives sharper targets.",
        unset="0.07 with the dictionary projection, 0.04 with mlp",
        check=require_positive, relvit="teacher_temperature",
    )
    symmetric: bool = setting(
        False,
        "Compute the auxiliary losses a second time with the student's and the teacher's views "
        "swapped, and average the two.",
        relvit="symmetric",
    )
    concepts: str | None = setting(
        None,
        "A file of the words that count as a question's concepts, with one lemma on each line.",
        metavar="FILE", models=_FOR_QUESTIONS,
    )
    max_concepts: int = setting(
        choices.MAX_CONCEPTS,
        "Without --concepts, use this many of the most frequent lemmas as concepts.",
        check=require_positive, models=_FOR_QUESTIONS,
    )
    queue_size: int = setting(
        choices.QUEUE_SIZE, "How many images' features the dictionary keeps for each concept.",
        check=require_positive, relvit="queue_size",
    )
    sampling: str = setting(
        "most_recent",
        "How an image is drawn from a concept's queue. most_recent favours the newer ones.",
        choices=choices.SAMPLINGS, relvit="sampling",
    )
    dictionary_dtype: str = setting(
        "float32", "The dtype of the dictionary's features. float16 halves its memory.",
        choices=choices.DICTIONARY_DTYPES, relvit="dictionary_dtype",
    )
    epochs: int | None = setting(
        None,
        "The number of passes over the training rows. With the text head, 0 trains nothing and "
        "gives a zero-shot classifier.",
        unset="enough for 1,000 updates, but at least 5 and at most 50",
        check=within(0), compare="equal", of_epochs=True,
    )
    batch_size: int | None = setting(
        None, "The number of rows in each update, over all devices.",
        unset="16 for labels, 64 for questions",
        check=require_positive, compare="equal", of_epochs=True,
    )
    accumulate: int = setting(
        1, "Split each batch into N parts and accumulate their gradients, to use less memory.",
        check=require_positive, of_epochs=True,
    )
    learning_rate: float | None = setting(
        None, "The peak learning rate.",
        unset="0.003 for labels, or 0.0005 with the text head; for questions it depends on the "
        "model and the preset",
        check=require_positive, of_epochs=True,
    )
    backbone_learning_rate: float | None = setting(
        None, "The peak learning rate of the backbone's weights.",
        unset="a hundredth of --learning-rate; a third of it for tiny, and all of it for tiny_cnn",
        check=require_positive,
    )
    pos_weight: float = setting(
        choices.POS_WEIGHT,
        "The weight of a positive label in the binary cross-entropy, where a negative weighs 1. "
        "Changing it implies --exclusive off.",
        check=require_positive, models=_FOR_LABELS,
    )
    patience: int | None = setting(
        None, "Stop early after N epochs without a better validation score.",
        check=require_positive, compare="never", of_epochs=True,
    )
    balance: bool = setting(
        False, "Oversample rare classes, so that they are drawn as often as common ones.",
        compare="equal", of_epochs=True,
    )
    framing: str | None = setting(
        None,
        "How an image is made square. squash stretches the whole image, pad adds grey borders, "
        "and crop keeps only the centre.",
        unset=choices.FRAMING, choices=choices.FRAMINGS, init_from="by default", keeps_siglip=True,
    )
    mirror: bool = setting(
        False,
        "Mirror half of the training images. Give it only if no label depends on left and right.",
        models=_FOR_LABELS, of_epochs=True,
    )
    view_loss: bool | None = setting(
        None,
        "Also take the task's loss on a cropped, jittered and blurred view of each training "
        "image. A step then takes twice as long.",
        unset="off",
        models=_FOR_LABELS,
    )
    skip_augmentations: tuple[str, ...] = setting(
        (),
        "Augmentations to turn off, separated by commas. For example, skip hue and grey if "
        f"your concepts are colours. The names are {','.join(choices.AUGMENTATIONS)}.",
        metavar="LIST", parse=lambda text: tuple(text.split(",")),
    )
    stored_views: int | None = setting(
        None, "Run the backbone's frozen blocks only once, on N augmented copies of each image, "
        "and keep their output on disk. 0 turns this off, so that every epoch augments anew.",
        unset="4, or a fifth of the epochs if that is more, where it saves time and fits the disk",
        check=_require_pairs,
    )
    dtype: str | None = setting(
        None, "The Keras dtype policy. Mixed precision is meant for GPUs.",
        unset="mixed_bfloat16 on a GPU that has it, and otherwise float32",
        choices=choices.DTYPES, init_from="by default", keeps_siglip=True,
    )
    features_dtype: str | None = setting(
        None,
        "The dtype policy in which a frozen backbone computes the pooled features that the run "
        "stores and trains on. Predictions and exports are in float32 either way.",
        unset="mixed_bfloat16 for the default SigLIP 2 where the processor is faster in it, and "
        "otherwise --dtype",
        choices=choices.DTYPES, keeps_siglip=True,
    )
    jit: str = setting(
        "auto",
        "Whether to compile the training step with XLA, or on PyTorch with torch.compile. auto "
        "chooses by the backend and the device.",
        choices=choices.JIT, resume="free", keeps_siglip=True,
    )
    distribute: bool = setting(
        False, "Split each batch across all devices, on TensorFlow or JAX.",
        resume="free", compare="never", of_epochs=True, keeps_siglip=True,
    )
    checkpoint_minutes: float = setting(
        10.0,
        "The minutes between checkpoints within an epoch. One is also saved after every epoch.",
        check=require_positive, resume="free", keeps_siglip=True,
    )
    tensorboard: bool = setting(
        False,
        "Write each epoch's losses and scores for TensorBoard, to tensorboard/ in the run folder.",
        resume="free", of_epochs=True, keeps_siglip=True,
    )
    init_from: str | None = setting(
        None,
        "Start from the trained model of another run, to fine-tune it on this table. It may be a "
        "packed one, or hf://USER/NAME.",
        metavar="RUN", compare="never", of_epochs=True,
    )
    seed: int = setting(
        0,
        "The random seed. It fixes the held-out rows, the initial weights, the shuffling and the "
        "augmentations.",
        check=within(0, 2**31 - 2), compare="equal", keeps_siglip=True,
    )
    view_size: int | None = setting(None, check=require_positive)
    regions: str | None = setting(None, models=_FOR_QUESTIONS)
    recipe: dict[str, Any] | None = setting(None)
    # fmt: on
    # For each setting, the value that is not the user's choice: its default, or what was filled in.
    # It is no field, but `dataclasses.replace` carries it over.
    _unchosen: InitVar[Mapping[str, Any] | None] = None

    def __post_init__(self, _unchosen: Mapping[str, Any] | None) -> None:
        unchosen = dict(DEFAULTS if _unchosen is None else _unchosen)
        if self.names_backbone and isinstance(unchosen.get("backbone"), _Unnamed):
            del unchosen["backbone"]
        object.__setattr__(self, "_unchosen", unchosen)
        object.__setattr__(self, "skip_augmentations", tuple(self.skip_augmentations))
        if self.exclusive == "auto":
            object.__setattr__(self, "exclusive", None)
        if self.descriptions:  # `predict --labels` reads it again, from any folder.
            object.__setattr__(self, "descriptions", abspath(expanduser(self.descriptions)))
        choices.require_known_augmentations(self.skip_augmentations)
        for name, declared in DECLARED.items():
            declared.require_valid(name, getattr(self, name))
        choices.require_schedule_suits(*map(self.given.get, ("aux_projection", "aux_schedule")))
        if self.glove and self.text_encoder:
            raise InputError("glove and text_encoder each supply the words' vectors; choose one")
        if self.trainable_blocks == 0 and self.aux not in (None, "none"):
            raise InputError(
                f"with trainable_blocks 0 the backbone is frozen, so aux {self.aux!r} could change "
                "nothing: train some blocks, or use aux 'none'"
            )

    @property
    def image_side(self) -> int:
        """`image_size` or, while that is unset, the backbone's default."""
        return self.image_size or default_image_size(self.backbone)

    @property
    def names_backbone(self) -> bool:
        """Whether `backbone` is settled. Until then it reads as DINOv2, which a script gets."""
        return not isinstance(self.backbone, _Unnamed)

    @property
    def uses_concepts(self) -> bool:
        """Whether there is a dictionary, which files its entries by concept."""
        is_projection = self.aux_projection == "dictionary" and self.aux != "none"
        return is_projection or "relvit" in str(self.aux)

    @property
    def uses_views(self) -> bool:
        return self.aux != "none" or bool(self.view_loss)

    @property
    def skipped_augmentations(self) -> tuple[str, ...]:
        """`skip_augmentations` and, under the view loss, those that could make a label false."""
        unsafe = ("hue", "grey", *["flip"] * (not self.mirror)) if self.view_loss else ()
        return tuple(sorted({*self.skip_augmentations, *unsafe}))

    @property
    def given(self) -> dict[str, Any]:
        """The settings that you chose, by name: not the defaults, nor those that were filled in."""
        unchosen = vars(self)["_unchosen"]
        return {
            name: getattr(self, name)
            for name in FIELDS
            if name not in unchosen or getattr(self, name) not in (None, unchosen[name])
        }

    @property
    def asks_for_aux(self) -> bool:
        if self.aux:
            return self.aux != "none"
        return any(DECLARED[name].relvit for name in self.given)

    @property
    def asks_for_words(self) -> bool:
        # Only the text head has these settings.
        given = self.given
        has_sentences = bool(given.keys() & {"prompt", "descriptions"})
        return has_sentences or choices.reads_text(given.get("head")) or given.get("epochs") == 0

    def for_table(self, table: Table) -> "Settings":
        """Return a copy with the defaults filled in that depend on the table or on each other.

        This is for a script that builds its own `RelViT`, so an unset `aux` becomes "relvit" if any
        block trains, with the constructor's projection. `train` and `Experiment` leave RelViT out
        for labels, unless it is asked for.
        """
        return with_defaults(self, table, is_guided=True)


FIELDS = {field.name: field for field in fields(Settings)}
DEFAULTS: dict[str, Any] = {name: field.default for name, field in FIELDS.items()}
DECLARED: dict[str, Declaration] = {
    name: field.metadata["declaration"] for name, field in FIELDS.items()
}


def from_flags(flags: Mapping[str, Any]) -> Settings:
    """A flag that was typed is given, even at its default value."""
    typed = {name: value for name, value in flags.items() if name in FIELDS}
    untyped = {name: value for name, value in DEFAULTS.items() if name not in typed}
    return Settings(**typed, _unchosen=untyped)


def filled_in(settings: Settings, **values: Any) -> Settings:
    """A copy with these values, of which only those that the user set count as given."""
    given = settings.given
    unchosen = {name: value for name, value in values.items() if given.get(name) is None}
    return replace(settings, **values, _unchosen=vars(settings)["_unchosen"] | unchosen)


def with_defaults(
    settings: Settings, table: Table, is_guided: bool = False, brings_weights: bool = False
) -> Settings:
    """Fill in what is unset.

    Args:
        is_guided: Whether a script builds its own `RelViT`, for any backbone that trains.
        brings_weights: Whether the user made the backbone, so that it may be untrained.
    """
    task = task_of(table)
    settings = _or(filled_in(settings, backbone=str(settings.backbone)), model=task.default_model)
    _require_suited(settings, table)
    settled = task.settle(settings, table)
    if settings.epochs == 0 and not (settings.folds or choices.reads_text(settled.get("head"))):
        raise InputError("epochs must be above 0, except with the text head; got 0")
    if settled["batch_size"] % settings.accumulate:
        raise InputError(
            f"accumulate must divide the batch size, {settled['batch_size']}; got "
            f"{settings.accumulate}"
        )
    steps = max(1, len(table.rows(TRAIN)) // settled["batch_size"])
    slower = {"tiny_cnn": 1, "tiny": 3}.get(settings.backbone, 100)
    can_guide = settled["trainable_blocks"] != 0 and not settings.regions
    is_wanted = is_guided or task.is_guided or settings.asks_for_aux
    settings = _or(
        filled_in(settings, **settled),
        image_size=settings.image_side,
        dtype="float32",
        aux="relvit" if can_guide and is_wanted else "none",
        epochs=min(max(5, math.ceil(choices.USUAL_UPDATES / steps)), 50),
        backbone_learning_rate=settled["learning_rate"] / slower,
    )
    # The dictionary holds the student near the teacher, which pays only if that is pretrained.
    is_known = not (is_guided or brings_weights or settings.backbone.endswith(".keras"))
    is_pretrained = is_known and sources.is_pretrained(settings.backbone)
    settings = _with_projection(settings, is_pretrained and task.suits_dictionary)
    for name in ("concepts", "max_concepts"):
        if not settings.uses_concepts and getattr(settings, name) != DEFAULTS[name]:
            raise InputError(f"{name} is a setting of aux 'relvit'; not of aux {settings.aux!r}")
    if settings.view_loss and settings.trainable_blocks == 0:
        raise InputError("view_loss needs a backbone that trains; got trainable_blocks 0")
    return settings


def _with_projection(settings: Settings, suits_dictionary: bool) -> Settings:
    """Fill in the projection and what depends on it, anew where an earlier call did."""
    if settings.aux == "none":
        return settings
    given = settings.given
    is_ours = suits_dictionary and settings.aux == "relvit" and "aux_schedule" not in given
    projection = given.get("aux_projection", "dictionary" if is_ours else "mlp")
    usual = choices.PROJECTIONS[projection]._asdict() | {
        "projection": projection,
        "schedule": "adaptive" if projection == "mlp" else None,
    }
    values = {name: usual[rule.relvit] for name, rule in DECLARED.items() if rule.relvit in usual}
    return filled_in(settings, **{name: given.get(name, value) for name, value in values.items()})


def _or(settings: Settings, **defaults: Any) -> Settings:
    unset = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return filled_in(settings, **unset)


def _require_suited(settings: Settings, table: Table) -> None:
    model = settings.model
    if task_of_kind(model) is not task_of(table):
        holds = terms(table).contents
        raise InputError(f"{table.source} holds {holds}, which {model} can't train on")
    for name, declared in DECLARED.items():
        if model not in (declared.models or KINDS) and getattr(settings, name) != DEFAULTS[name]:
            ours = ", ".join(other for other in declared.models or () if other in MODELS)
            raise InputError(f"{name} is a setting of {ours}; not of {model}")


def names_with(**rules: Any) -> list[str]:
    """The settings that are declared so, such as `names_with(resume="free")`."""
    return [
        name
        for name, declared in DECLARED.items()
        if all(getattr(declared, rule) == value for rule, value in rules.items())
    ]


def relvit_arguments(settings: Settings) -> dict[str, Any]:
    values = {rule.relvit: getattr(settings, name) for name, rule in DECLARED.items()}
    values["view_loss"] = settings.view_loss
    return {name: value for name, value in values.items() if name and value is not None}
