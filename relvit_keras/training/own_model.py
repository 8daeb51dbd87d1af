"""A user's own model, backbone, optimizer and loss: checked, and their settings taken over."""

import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from relvit_keras import backend
from relvit_keras.backend.fine_tuning import fine_tuning_in
from relvit_keras.backend.internals import compiled_metrics
from relvit_keras.data.tables.records import TRAIN, Table, locate
from relvit_keras.errors import InputError
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.models import wrapping
from relvit_keras.models.wrapping import is_own, own_classes
from relvit_keras.saving import load_model
from relvit_keras.settings import Settings
from relvit_keras.tasks.tables import task_of
from relvit_keras.training import inspect_model as reading
from relvit_keras.training.inspect_model import RATES, constant_rate, expected_by, last_activation

if TYPE_CHECKING:
    from relvit_keras.training.spec import Parts

_log = logging.getLogger(__name__)
_STEPS = ("train_step", "test_step", "compute_loss")
# Set on the optimizer and the loss that `train` itself chose for a model.
DEFAULT_MARK = "_is_default"
_TRIALS = 8
_Batch = dict[str, NDArray[Any]]


def adopt(parts: "Parts", settings: Settings, table: Table) -> tuple["Parts", Settings]:
    """The parts ready to train, and the settings with what those parts say of themselves."""
    if parts.brings_weights and settings.distribute:
        raise InputError(
            "a model must be made inside its distribution, so yours can't be distributed now. "
            "Make it inside rk.training.Experiment, with the same settings"
        )
    last: str | None = "linear"
    if parts.model is not None:
        parts, settings, last = _adopt_model(parts, settings, table)
    elif parts.encoder:
        raise InputError("encoder is for your own model; this package's models have their own")
    elif parts.backbone is not None:
        settings = _adopt_backbone(parts.backbone, settings, table)
    if parts.loss is not None:
        parts = _adopt_loss(parts, settings, table, last)
        settings = _taking_over(settings, reading.of_loss(parts.loss, table, settings))
    if parts.optimizer is not None:
        parts = _adopt_optimizer(parts, settings)
    return parts, settings


def _has_own_steps(model: keras.Model) -> bool:
    """Whether it overrides a method that would not run inside `RelViT`."""
    return not isinstance(model, backend.BaseModel) and any(
        getattr(type(model), name) is not getattr(keras.Model, name) for name in _STEPS
    )


def _adopt_model(
    parts: "Parts", settings: Settings, table: Table
) -> tuple["Parts", Settings, str | None]:
    """Last comes the activation that the model ends in."""
    model = parts.model
    if not isinstance(model, keras.Model):
        raise InputError(f"model must be a keras.Model; got {type(model).__name__}")
    task_model, path = wrapping.unwrapped(model), wrapping.find_backbone(model, parts.backbone)
    encoder = task_of(table).encoder_of(task_model, parts.encoder)
    reading.require_label_order(task_model, table)
    size = reading.image_size_of(task_model, path, settings) or settings.image_side
    reading.require_agreement(settings, {"image_size": size})
    trial = _try_out(task_model, path, table, encoder, size)
    found = reading.inspect_model(model, table, settings, parts.backbone, encoder, size)

    values, wrappers = dict(found.settings), reading.of_wrappers(model, table)
    if reading.relvit_in(model):
        values |= wrappers
    else:
        values |= {"rubi": True} if wrappers["rubi"] else {}
        obstacle = _obstacle_to_relvit(model, found.backbone, size, trial.backbone_sees_pixels)
        values |= _without_relvit(obstacle, settings, table)
        if settings.view_loss and _has_own_steps(model):
            raise InputError(f"view_loss is computed by the RelViT wrapper, and {obstacle}")
    settings = _taking_over(settings, values)

    if model.compiled:
        parts = _with_compiled_parts(parts)
    if parts.loss is None:
        parts = replace(parts, loss=_loss_for(task_model, trial.last_activation))
    if (
        found.backbone is None
        and not parts.optimizer
        and "backbone_learning_rate" in settings.given
    ):
        raise InputError("backbone_learning_rate is given, but the model names no backbone")
    parts = replace(parts, backbone=found.backbone, encoder=encoder, inspection=found)
    return parts, settings, trial.last_activation


def _adopt_backbone(backbone: Any, settings: Settings, table: Table) -> Settings:
    if not isinstance(backbone, keras.Model):
        raise InputError(
            f"with no model, backbone must be a keras.Model; got {backbone!r}. Name a preset with "
            "Settings(backbone=...)"
        )
    size = reading.image_size_of(backbone, [], settings) or settings.image_side
    if not _gives_tokens(backbone, size):
        raise InputError(f"{backbone.name} must return (B, N, C) or (B, H, W, C), without pooling")
    values = (
        {"image_size": size} | reading.of_backbone(backbone, settings) | reading.of_dtype(backbone)
    )
    values |= _without_relvit(_obstacle_to_relvit(backbone, backbone, size), settings, table)
    return _taking_over(settings, values)


def _taking_over(settings: Settings, values: dict[str, Any]) -> Settings:
    """The user brought the parts, so what those tell counts as given."""
    reading.require_agreement(settings, values)
    return replace(settings, **values)


def _obstacle_to_relvit(
    model: keras.Model, backbone: Any, size: int, sees_pixels: bool = True
) -> str | None:
    if _has_own_steps(model) and backbone is not model:
        return f"its own {' or '.join(_STEPS)} would not run inside RelViT"
    if backbone is None:
        return "it names no backbone; pass backbone=, the sub-model that maps pixels to tokens"
    if not sees_pixels:
        return "the image is changed before its backbone; normalise it inside the backbone"
    if not _gives_tokens(backbone, size):
        return "its backbone returns no tokens, (B, N, C) or (B, H, W, C)"
    return None if backbone.trainable_weights else "its backbone is frozen"


def _without_relvit(obstacle: str | None, settings: Settings, table: Table) -> dict[str, str]:
    if not obstacle:
        return {}
    if settings.given.get("aux", "none") != "none":
        raise InputError(f"aux {settings.aux!r} can't guide this model: {obstacle}")
    if settings.asks_for_aux or (settings.aux is None and task_of(table).is_guided):
        _log.info(f"This model trains with no auxiliary loss, as {obstacle}.")
    return {"aux": "none"}


def _gives_tokens(backbone: keras.Layer, size: int) -> bool:
    features = backbone(keras.KerasTensor((None, size, size, 3)))
    return len(getattr(features, "shape", ())) in (3, 4)


def _loss_for(model: keras.Model, last: str | None) -> keras.Loss | None:
    """One on probabilities if the model ends in those. None leaves it to the task."""
    if last is None:
        raise InputError(
            f"the outputs of {model.name} may be logits or probabilities, so pass a loss for them"
        )
    if last == "sigmoid":
        return keras.losses.BinaryCrossentropy()
    return keras.losses.CategoricalCrossentropy() if last == "softmax" else None


def _adopt_loss(parts: "Parts", settings: Settings, table: Table, last: str | None) -> "Parts":
    loss, expected = parts.loss, expected_by(parts.loss)
    takes_logits = expected.from_logits if expected else None
    if type(loss).__module__.startswith("relvit_keras."):
        takes_logits = True
    if last and takes_logits is not None and takes_logits != (last == "linear"):
        raise InputError(
            f"the model ends in a {last}, and the loss takes logits. Leave the {last} out"
            if takes_logits
            else "the model returns logits, so its loss needs from_logits=True"
        )
    if settings.given.get("pos_weight") not in (None, getattr(loss, "pos_weight", None)):
        raise InputError(
            f"the settings say that pos_weight is {settings.pos_weight}, but not the loss"
        )
    if not (expected and expected.takes_class_ids):
        return parts

    if isinstance(loss, keras.Loss) and (
        is_own(type(loss)) or loss.get_config().get("ignore_class") is not None
    ):
        raise InputError(
            f"{loss.name} takes class ids, and the targets have a column for each label"
        )
    for row in table.records:
        if row.split in (TRAIN, table.val_split) and len(row.labels) != 1:
            raise InputError(
                f"{locate(table.source, row.line)}: a sparse loss needs exactly one label in each "
                f"row, and this has {len(row.labels)}"
            )
    reduction = getattr(loss, "reduction", "sum_over_batch_size")
    dense = keras.losses.CategoricalCrossentropy(expected.from_logits, reduction=reduction)
    return replace(parts, loss=dense)


def _adopt_optimizer(parts: "Parts", settings: Settings) -> "Parts":
    optimizer = keras.optimizers.get(parts.optimizer)
    if optimizer.built:  # It is tied to the weights of an earlier `fit`.
        optimizer = type(optimizer).from_config(optimizer.get_config())
    tuning = fine_tuning_in(optimizer)
    rates = tuning.peaks if tuning else [constant_rate(optimizer)] * 2
    for name, value in zip(RATES, rates, strict=True):
        if settings.given.get(name) not in (None, value):
            raise InputError(
                f"the settings say that {name} is {getattr(settings, name)}, but the optimizer has "
                f"{value or 'a schedule'}. Leave the setting out, or change the optimizer"
            )
    return replace(parts, optimizer=optimizer)


def _with_compiled_parts(parts: "Parts") -> "Parts":
    """What the user compiled the model with, but not what an earlier `train` did."""
    model = parts.model
    kept = {
        name: value
        for name in ("optimizer", "loss")
        if getattr(parts, name) is None and not hasattr(value := getattr(model, name), DEFAULT_MARK)
    }
    # A sparse metric takes class ids, which the targets are not.
    metrics = [metric for metric in compiled_metrics(model) if "sparse" not in str(metric).lower()]
    return replace(parts, **kept, metrics=metrics, run_eagerly=model.run_eagerly)


class _Trial(NamedTuple):
    """What the call showed.

    Attributes:
        last_activation: As `inspect_model.last_activation`, with what the outputs add to that.
        backbone_sees_pixels: Whether the backbone gets the model's image unchanged.
    """

    last_activation: str | None
    backbone_sees_pixels: bool


def _try_out(
    model: keras.Model,
    backbone_path: list[int] | None,
    table: Table,
    encoder: QuestionEncoder | None,
    size: int,
) -> _Trial:
    """Call the task model on two made-up rows, which builds it. Then save it and open it again."""
    shape = wrapping.declared_inputs(model).get("image") or (None, size, size, 3)
    if len(shape) != 4 or any(
        a not in (None, b) for a, b in zip(shape[1:], (size, size, 3), strict=True)
    ):
        raise InputError(f"{model.name} takes {shape[1:]}, and images here are square and RGB")
    batch = _made_up_batch(encoder, size)
    inputs = wrapping.pick(batch, wrapping.keys_for(model, batch))
    outputs = _call(model, inputs)
    if (found := keras.tree.map_structure(np.shape, outputs)) != (2, len(table.labels)):
        raise InputError(
            f"{table.source} has {len(table.labels):,} labels, so for two images {model.name} must "
            f"return the shape {(2, len(table.labels))}; it returns {found}"
        )

    copy = _reopened(model)
    seen = _watch(wrapping.layer_at(copy, backbone_path or []))
    if np.abs(_call(copy, inputs) - outputs).max() > 1e-2 * np.abs(outputs).max():
        raise InputError(
            f"{model.name} gives other outputs once it is saved and opened again. Check that each "
            "of your classes has all its arguments in get_config"
        )
    # To a pixel's worth, since mixed precision rounds them.
    is_raw = any(
        x.shape == batch["image"].shape and np.allclose(x, batch["image"], atol=1) for x in seen
    )
    return _Trial(last_activation(model) or _last_activation_by_trial(copy, inputs), is_raw)


def _made_up_batch(encoder: QuestionEncoder | None, size: int) -> _Batch:
    batch = {
        "image": np.random.default_rng(0).uniform(0, 255, (2, size, size, 3)).astype("float32")
    }
    if encoder:
        text = " ".join(encoder.vocabulary[:1])
        return batch | replace(encoder, prune=False).encode([text] * 2, [[0] * bool(text)] * 2)
    return batch


def _call(model: keras.Model, inputs: Any) -> Any:
    outputs = model(keras.tree.map_structure(ops.convert_to_tensor, inputs), training=False)
    return keras.tree.map_structure(_as_floats, outputs)


def _as_floats(tensor: Any) -> NDArray[Any]:
    return ops.convert_to_numpy(ops.cast(tensor, "float32"))


def _reopened(model: keras.Model) -> keras.Model:
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.keras")
        try:
            model.save(path)
            return load_model(path, own_classes(model), compile=False)
        except (NotImplementedError, TypeError, ValueError) as error:
            cause = " ".join(str(error).split()).removeprefix(f"{path}: ").partition(". ")[0][:400]
            raise InputError(
                f"a run must be able to save {model.name} and open it again, and can't: {cause}",
                hint="Give each of your classes a get_config, register your functions with "
                "keras.saving.register_keras_serializable, and use no Lambda layer",
            ) from error


def _watch(layer: keras.Layer) -> list[NDArray[Any]]:
    """A list that gets the layer's inputs. Only for a copy that will be thrown away."""
    seen: list[NDArray[Any]] = []
    call = layer.call

    def watched(inputs: Any, *more: Any, **options: Any) -> Any:
        seen.extend(_as_floats(x) for x in keras.tree.flatten(inputs) if ops.is_tensor(x))
        return call(inputs, *more, **options)

    layer.call = watched
    return seen


def _last_activation_by_trial(copy: keras.Model, inputs: Any) -> str | None:
    """Logits may lie between 0 and 1 by chance, but not with other weights. This spoils `copy`."""
    rng, tried = np.random.default_rng(0), []
    for _ in range(_TRIALS):
        tried.append(outputs := _call(copy, inputs))
        if outputs.min() < 0 or outputs.max() > 1:
            return "linear"
        for weight in copy.trainable_weights:
            shift = rng.normal(0, 3, weight.shape) if weight.ndim == 1 else 0
            weight.assign(weight.numpy() * rng.choice([-1, 1]) + shift)
    if np.isnan(sums := np.sum(tried, axis=-1)).any():
        return None
    return "softmax" if np.allclose(sums, 1, atol=1e-2) else "sigmoid"
