"""Reading settings off a model, so that a run describes what it holds."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras

from relvit_keras import backend
from relvit_keras.backbones import sources
from relvit_keras.backbones.presets import count_trainable_blocks
from relvit_keras.backend.fine_tuning import fine_tuning_in
from relvit_keras.backend.internals import all_layers
from relvit_keras.choices import DTYPES
from relvit_keras.data.tables.records import Table
from relvit_keras.errors import InputError, some_of
from relvit_keras.files import is_short_for
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.losses import InteractionLoss, SoftmaxLoss
from relvit_keras.models import RelViT, RUBi, wrapping
from relvit_keras.models.backbone import Backbone
from relvit_keras.models.wrapping import own_classes
from relvit_keras.runs.folder import ModelFacts
from relvit_keras.settings import DECLARED, DEFAULTS, Settings
from relvit_keras.tasks.answering import anchored
from relvit_keras.tasks.models import KINDS, ModelKind, kind_of
from relvit_keras.tasks.tables import task_of, task_of_kind

FINE_TUNING = "fine_tuning_optimizer"
RATES = ("learning_rate", "backbone_learning_rate")
_Values = dict[str, Any]


@dataclass(frozen=True)
class Inspection:
    """What a task model tells of itself.

    Attributes:
        settings: By name. One that it can't tell is not among them.
        encoder: None too for a model whose own script encodes its questions.
    """

    task_model: Any
    settings: _Values
    backbone_path: list[int] | None
    encoder: QuestionEncoder | None
    is_built: bool

    @property
    def backbone(self) -> Any:
        path = self.backbone_path
        return None if path is None else wrapping.layer_at(self.task_model, path)

    def is_of(self, model: keras.Model) -> bool:
        return wrapping.unwrapped(model) is self.task_model


def inspect_model(
    model: keras.Model,
    table: Table,
    settings: Settings,
    backbone: keras.Layer | str | None = None,
    encoder: QuestionEncoder | None = None,
    image_side: int | None = None,
) -> Inspection:
    """Of a model with or without its wrappers.

    Args:
        settings: Those that are given stand where the model can't tell them from others.
        backbone: The task model's backbone or its name, if the user said. Likewise `encoder`.
        image_side: Of the training images, if that is known.
    """
    task_model, task, given = wrapping.unwrapped(model), task_of(table), settings.given
    require_label_order(task_model, table)
    kind = kind_of(task_model, task.name)
    if kind.task != task.name:
        raise InputError(f"a {type(task_model).__name__} can't train on {table.source}")
    with suppress(InputError):
        encoder = task.encoder_of(task_model, encoder)

    unused = [name for name, rule in DECLARED.items() if kind.name not in (rule.models or KINDS)]
    values = {name: DEFAULTS[name] for name in unused if name not in given}
    if kind.class_name:
        config = task_model.get_config() | ({"parser": encoder.parser} if encoder else {})
        values |= {name: config[name] for name in kind.arguments if name in config}
        if "preset" not in unused:
            values["preset"] = _preset(kind, config) or given.get("preset")
        if "text_encoder" not in unused:
            values["text_encoder"] = _text_encoder_name(task_model, given.get("text_encoder"))
    elif encoder:
        names = ("max_words", "prune", "parser") if encoder.num_layers else ("max_words",)
        values |= {name: getattr(encoder, name) for name in names}
    if "parser" in values and anchored(values["parser"]) == anchored(settings.parser):
        del values["parser"]
    values["model"] = kind.name

    path = wrapping.find_backbone(model, backbone)
    if path is None and isinstance(task_model, backend.BaseModel):  # It takes features.
        values["backbone"] = given.get("backbone", "none")
    else:
        if size := image_side or image_size_of(task_model, path, settings):
            values["image_size"] = size
        values |= of_backbone(wrapping.layer_at(task_model, path or []), settings)
    return Inspection(task_model, values | of_dtype(task_model), path, encoder, task_model.built)


def require_agreement(settings: Settings, values: _Values) -> None:
    """Refuse a given setting that is not what the model has."""
    given = settings.given
    if problems := [
        f"the settings say that {name} is {given[name]!r}, but the model has {value!r}"
        for name, value in values.items()
        if given.get(name) not in (None, value)
    ]:
        raise InputError(*problems, hint="Leave such a setting out, or change the model")


def require_label_order(task_model: keras.Model, table: Table) -> None:
    """If the model names its outputs. One with too few or too many fails on its first batch."""
    labels = list(getattr(task_model, "labels", ()))
    if len(labels) == len(table.labels) and labels != table.labels:
        raise InputError(
            f"the model's labels are {some_of(labels)}, and those of {table.source} are "
            f"{some_of(table.labels)}. Build it with table.labels, in that order"
        )


def image_size_of(model: keras.Model, path: list[int] | None, settings: Settings) -> int | None:
    given = settings.given.get("image_size")
    if settings.init_from:  # Some backbones take any size, so it need not be the one built for.
        return given
    built_for = wrapping.square_side(wrapping.built_inputs(model).get("image"))
    return wrapping.declared_image_size(model, path) or given or built_for


def of_backbone(backbone: keras.Layer, settings: Settings) -> _Values:
    given = settings.given
    return {
        "backbone": _backbone_name(backbone, given.get("backbone")),
        "trainable_blocks": count_trainable_blocks(backbone, given.get("trainable_blocks")),
    }


def of_dtype(model: keras.Layer) -> _Values:
    policies = (layer.dtype_policy.name for layer in all_layers(model))
    return {"dtype": next((name for name in policies if name in DTYPES[1:]), DTYPES[0])}


def of_training(model: keras.Model, table: Table, settings: Settings) -> _Values:
    """What its wrappers tell, and any loss and optimizer that it is compiled with."""
    values = of_wrappers(model, table)
    if model.compiled:
        values |= of_loss(model.loss, table, settings) | _of_optimizer(model.optimizer, settings)
    return values


def of_wrappers(model: keras.Model, table: Table) -> _Values:
    chain = wrapping.wrappers_and_task(model)
    values: _Values = {"rubi": any(isinstance(one, RUBi) for one in chain), "aux": "none"}
    if arguments := _relvit_arguments(model):
        values |= {name: arguments[rule.relvit] for name, rule in DECLARED.items() if rule.relvit}
    if task_of(table).default_model in (DECLARED["view_loss"].models or ()):
        values["view_loss"] = bool((relvit := relvit_in(model)) and relvit._view_loss)
    return values


def of_loss(loss: Any, table: Table, settings: Settings) -> _Values:
    if task_of(table).default_model not in (DECLARED["exclusive"].models or ()):
        return {}
    if isinstance(loss, InteractionLoss):
        return {"pos_weight": float(loss.pos_weight), "exclusive": "off"}
    if expected := expected_by(loss):
        return {"exclusive": "on" if expected.activation == "softmax" else "off"}
    return {"exclusive": settings.given.get("exclusive") or "off"}


def facts_of(
    model: keras.Model, found: Inspection, settings: Settings, decided: list[str]
) -> ModelFacts:
    """Of a compiled model."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    covered = {"view_loss", *(declared.relvit for declared in DECLARED.values())}
    relvit = {
        name: value for name, value in _relvit_arguments(model).items() if name not in covered
    }
    return ModelFacts(
        activation=activation_for(found.task_model, model.loss, settings),
        backbone_path=found.backbone_path,
        own_classes=sorted(own_classes(found.task_model)),
        encoder=None if isinstance(found.task_model, backend.BaseModel) else found.encoder,
        loss=_name_of(model.loss),
        optimizer=FINE_TUNING if fine_tuning_in(optimizer) else _name_of(optimizer),
        relvit=relvit or None,
        decided=decided,
    )


def relvit_in(model: keras.Model) -> RelViT | None:
    chain = wrapping.wrappers_and_task(model)
    return next((one for one in chain if isinstance(one, RelViT)), None)


def _relvit_arguments(model: keras.Model) -> _Values:
    """Empty unless it has an auxiliary loss."""
    if (relvit := relvit_in(model)) is None or relvit.auxiliary is None:
        return {}
    return {**relvit._options, "alpha": float(relvit.alpha)}


def _of_optimizer(optimizer: keras.Optimizer, settings: Settings) -> _Values:
    if tuning := fine_tuning_in(optimizer):
        return {name: peak or None for name, peak in zip(RATES, tuning.peaks, strict=True)}
    # A callback or a schedule may change the rate, so a given one can't be called wrong.
    rate = settings.given.get(RATES[0]) or constant_rate(optimizer)
    return {RATES[0]: rate, RATES[1]: settings.given.get(RATES[1]) or rate}


def _text_encoder_name(model: Any, claimed: str | None) -> str | None:
    if (text_encoder := model.text_encoder) is None:
        return None
    source = text_encoder.source or f"{sources.OWN}{type(text_encoder.extractor).__name__}"
    return _as_spelled(source, claimed)


def _backbone_name(backbone: keras.Layer, claimed: str | None) -> str:
    """The name that `from_preset` was given, or else the user's own, or else a description."""
    if source := getattr(backbone, "_source", None):
        return _as_spelled(source, claimed)
    packages = {type(layer).__module__.split(".")[0] for layer in all_layers(backbone)}
    could_be_a_preset = not packages.isdisjoint({"relvit_keras", "keras_hub"})
    if claimed and (could_be_a_preset or not sources.is_preset(claimed)):
        return claimed
    kind = type(backbone.extractor if isinstance(backbone, Backbone) else backbone).__name__
    size = f" with {backbone.count_params():,} parameters" if backbone.built else ""
    return f"{sources.OWN}{kind}{size}"


def _as_spelled(source: str, claimed: str | None) -> str:
    """The user's name for `source`, if theirs leads to the same checkpoint."""
    if claimed and is_short_for(source, claimed):
        return claimed
    return (
        claimed if claimed and sources.canonical(claimed) == sources.canonical(source) else source
    )


def constant_rate(optimizer: keras.Optimizer) -> float | None:
    rate = getattr(optimizer, "learning_rate", None)
    return (float(f"{rate.numpy():.6g}") or None) if isinstance(rate, keras.Variable) else None


def _preset(kind: ModelKind, config: Mapping[str, Any]) -> str | None:
    """The one with these sizes. Settings decide the embeddings' width and lr-mcan's capsules."""
    model_class = kind.model_class
    defaults = {
        name: parameter.default
        for base in reversed(model_class.__mro__)
        for name, parameter in inspect.signature(base.__init__).parameters.items()
    }
    names = model_class.SMALL.keys() - {"embedding_dim", *kind.arguments}
    presets = {"small": model_class.SMALL, "paper": defaults}
    same = (key for key, sizes in presets.items() if all(config.get(n) == sizes[n] for n in names))
    return next(same, None)


def _name_of(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return str(getattr(value, "__name__", type(value).__name__))


class Expected(NamedTuple):
    """What a cross-entropy takes."""

    activation: str
    from_logits: bool
    takes_class_ids: bool


def expected_by(loss: Any) -> Expected | None:
    """For `SoftmaxLoss` and for Keras's own. None for any other loss."""
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    if isinstance(loss, SoftmaxLoss):
        return Expected("softmax", from_logits=True, takes_class_ids=False)
    kinds = type(loss).__mro__ if isinstance(loss, keras.Loss) else [loss]
    keras_own = (k for k in kinds if getattr(k, "__module__", "").split(".")[0] == "keras")
    name = getattr(next(keras_own, None), "__name__", "").lower()
    if "crossentropy" not in name:
        return None
    activation = "sigmoid" if name.startswith("binary") else "softmax"
    return Expected(activation, getattr(loss, "from_logits", False), name.startswith("sparse"))


def last_activation(model: keras.Layer) -> str | None:
    """`"sigmoid"`, `"softmax"` or, for logits, `"linear"`. None where the layers don't tell."""
    if isinstance(model, backend.BaseModel):
        return "linear"
    if isinstance(model, keras.Sequential):
        return last_activation(model.layers[-1])
    if isinstance(model, keras.Function):
        return last_activation(model.operations[-1])
    if isinstance(model, keras.layers.Softmax):
        return "softmax"
    name = getattr(getattr(model, "activation", None), "__name__", None)
    is_logits = name == "linear" and isinstance(model, keras.layers.Dense)
    return name if is_logits or name in ("sigmoid", "softmax") else None


def activation_for(model: keras.Model, loss: Any, settings: Settings) -> Any:
    """What makes scores of a task model's outputs, once it has trained under `loss`."""
    last, expected = last_activation(model), expected_by(loss)
    if last in ("sigmoid", "softmax") or (expected and not expected.from_logits and not last):
        return "none"
    if expected and expected.from_logits:
        return expected.activation
    return "softmax" if settings.exclusive == "on" else task_of_kind(settings.model).activation
