"""A user's own model, backbone, optimizer and loss: checked, and their settings taken over."""

import logging
import warnings
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from relvit_keras import backend
from relvit_keras.backbones.blocks import count_trainable_blocks
from relvit_keras.backend.base import accumulated_parts
from relvit_keras.backend.fine_tuning import fine_tuning_in
from relvit_keras.data.tables.records import TRAIN, VAL, Table, locate
from relvit_keras.errors import InputError
from relvit_keras.models import wrapping
from relvit_keras.models.files import own_classes
from relvit_keras.saving import load_model
from relvit_keras.settings import Settings, is_given
from relvit_keras.tasks.lookup import task_of
from relvit_keras.training.description import RATES, Description, constant_rate
from relvit_keras.training.outputs import expected_by, last_activation
from relvit_keras.training.parts import Parts

_log = logging.getLogger(__name__)
_STEPS = ("train_step", "test_step", "compute_loss")


def adopt(parts: Parts, given: Settings, table: Table) -> tuple[Parts, Settings]:
    """The parts ready to train, and the settings with what those parts say of themselves."""
    if parts.brings_weights and given.distribute:
        raise InputError(
            "a model must be made inside its distribution, so yours can't be distributed now. "
            "Make it inside rk.training.Experiment, with the same settings"
        )
    if parts.model is not None:
        parts, given = _adopt_model(parts, given, table)
    elif parts.encoder:
        raise InputError("encoder is for your own model; this package's models have their own")
    elif parts.backbone is not None:
        given = _adopt_backbone(parts.backbone, given, table)
    if parts.loss is not None:
        parts, given = _adopt_loss(parts, given, table)
    if parts.optimizer is not None:
        parts, given = _adopt_optimizer(parts, given, table)
    return parts, given


def has_own_steps(model: keras.Model) -> bool:
    """Whether it overrides a method that would not run inside `RelViT`."""
    return not isinstance(model, backend.Steps) and any(
        getattr(type(model), name) is not getattr(keras.Model, name) for name in _STEPS
    )


def _adopt_model(parts: Parts, given: Settings, table: Table) -> tuple[Parts, Settings]:
    model = parts.model
    if not isinstance(model, keras.Model):
        raise InputError(f"model must be a keras.Model; got {type(model).__name__}")
    encoder = task_of(table).encoder_of(wrapping.unwrapped(model), parts.encoder)
    description = Description(model, table, given, parts.backbone, encoder)
    description.require_tables_labels()
    size = description.checked(description.of_image_size()).get("image_size", given.image_size)
    outputs = _try_out(description, size)

    values, wrappers = description.of_task_model(), description.of_wrappers()
    if description.relvit:
        values |= wrappers
    else:
        values |= {"rubi": True} if wrappers["rubi"] else {}
        values |= _without_auxiliary_losses(description, size)
    given = replace(given, **description.checked(values))

    if model.compiled:
        parts = replace(parts, optimizer=parts.optimizer or model.optimizer)
        parts = replace(parts, loss=parts.loss or model.loss)
    if parts.loss is None:
        parts = replace(parts, loss=_loss_for(description.task_model, outputs))
    if description.backbone is None and parts.optimizer is None:
        given = _with_one_rate(given, table)
    return replace(parts, backbone=description.backbone, encoder=encoder), given


def _adopt_backbone(backbone: Any, given: Settings, table: Table) -> Settings:
    if not isinstance(backbone, keras.Model):
        raise InputError(
            f"with no model, backbone must be a keras.Model; got {backbone!r}. Name a preset with "
            "Settings(backbone=...)"
        )
    description = Description(backbone, table, given, backbone)
    size = description.of_image_size().get("image_size", given.image_size)
    if not _gives_tokens(backbone, size):
        raise InputError(f"{backbone.name} must return (B, N, C) or (B, H, W, C), without pooling")
    values = description.of_backbone() | description.of_dtype()
    return replace(
        given, **description.checked(values | _without_auxiliary_losses(description, size))
    )


def _try_out(description: Description, size: int) -> NDArray[Any]:
    """Its outputs for two made-up rows. This builds it, and finds now what would fail hours on."""
    model, table = description.task_model, description.table
    batch = {
        "image": np.random.default_rng(0).uniform(0, 255, (2, size, size, 3)).astype("float32")
    }
    if encoder := description.encoder:
        texts = [" ".join(encoder.vocabulary[:1])] * 2
        batch |= replace(encoder, prune=False).encode(texts, [[0] * bool(texts[0])] * 2)

    def call(some: keras.Model) -> Any:
        tensors = keras.tree.map_structure(ops.convert_to_tensor, batch)
        return some(wrapping.pick(tensors, wrapping.keys_for(some, tensors)), training=False)

    shapes = keras.tree.map_structure(lambda tensor: tuple(tensor.shape), outputs := call(model))
    if shapes != (2, len(table.labels)):
        raise InputError(
            f"{table.source} has {len(table.labels):,} labels, so for two images {model.name} must "
            f"return the shape {(2, len(table.labels))}; it returns {shapes}"
        )
    outputs = ops.convert_to_numpy(ops.cast(outputs, "float32"))
    try:
        with TemporaryDirectory() as folder:
            model.save(path := Path(folder, "model.keras"))
            again = call(load_model(path, own_classes(model), compile=False))
    except (InputError, NotImplementedError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split()).removeprefix(f"{path}: ").partition(". ")[0][:400]
        raise InputError(
            f"a run must be able to save {model.name} and open it again, and can't: {cause}",
            hint="Give each of your classes a get_config, and use no Lambda layer",
        ) from error
    gap = np.abs(ops.convert_to_numpy(ops.cast(again, "float32")) - outputs).max()
    if gap > 1e-2 * np.abs(outputs).max():
        raise InputError(
            f"{model.name} gives other outputs once it is saved and opened again. Check that each "
            "of your classes has all its arguments in get_config"
        )
    return outputs


def _without_auxiliary_losses(description: Description, size: int) -> dict[str, str]:
    """The value of `aux` for a model that RelViT can't guide; else none."""
    backbone, given = description.backbone, description.given
    if has_own_steps(description.model) and description.backbone is not description.model:
        reason = f"its own {' or '.join(_STEPS)} would not run inside RelViT"
    elif backbone is None:
        reason = "it names no backbone; pass backbone=, the sub-model that maps pixels to tokens"
    elif not _gives_tokens(backbone, size):
        reason = "its backbone returns no tokens, (B, N, C) or (B, H, W, C)"
    elif count_trainable_blocks(backbone, None) == 0:
        reason = "its backbone is frozen"
    else:
        return {}
    if given.aux != "none" and is_given(given, "aux", description.table):
        raise InputError(f"aux {given.aux!r} can't guide this model: {reason}")
    if given.aux != "none":
        _log.info(f"This model trains with no auxiliary loss, as {reason}.")
    return {"aux": "none"}


def _gives_tokens(backbone: keras.Layer, size: int) -> bool:
    features = backbone(keras.KerasTensor((None, size, size, 3)))
    return len(getattr(features, "shape", ())) in (3, 4)


def _with_one_rate(given: Settings, table: Table) -> Settings:
    if is_given(given, "backbone_learning_rate", table):
        raise InputError("backbone_learning_rate is given, but the model names no backbone")
    return replace(given, backbone_learning_rate=given.for_table(table).learning_rate)


def _loss_for(model: keras.Model, outputs: NDArray[Any]) -> keras.Loss | None:
    """One on probabilities if the model ends in those. None leaves it to the task."""
    last = last_activation(model)
    if last is None and (outputs >= 0).all() and (outputs <= 1).all() and outputs.any():
        warnings.warn(
            f"the default loss takes logits, and the outputs of {model.name} may be probabilities. "
            "If they are, pass a loss for those, such as loss='categorical_crossentropy'",
            stacklevel=6,
        )
    losses = {
        "sigmoid": keras.losses.BinaryCrossentropy,
        "softmax": keras.losses.CategoricalCrossentropy,
    }
    return losses[last]() if last in losses else None


def _adopt_loss(parts: Parts, given: Settings, table: Table) -> tuple[Parts, Settings]:
    loss, expected = parts.loss, expected_by(parts.loss)
    last = "linear" if parts.model is None else last_activation(wrapping.unwrapped(parts.model))
    takes_logits = expected.from_logits if expected else None
    if type(loss).__module__.startswith("relvit_keras."):
        takes_logits = True
    if last and takes_logits is not None and takes_logits != (last == "linear"):
        raise InputError(
            f"the model ends in a {last}, and the loss takes logits. Leave the {last} out"
            if takes_logits
            else "the model returns logits, so its loss needs from_logits=True"
        )
    if (
        is_given(given, "pos_weight", table)
        and getattr(loss, "pos_weight", None) != given.pos_weight
    ):
        raise InputError(
            f"the settings say that pos_weight is {given.pos_weight}, but not the loss"
        )
    if expected and expected.takes_class_ids:  # The targets have a column for each label.
        for row in table.records:
            if row.split in (TRAIN, VAL) and len(row.labels) != 1:
                raise InputError(
                    f"{locate(table.source, row.line)}: a sparse loss needs exactly one label in "
                    f"each row, and this has {len(row.labels)}"
                )
        loss = keras.losses.CategoricalCrossentropy(from_logits=expected.from_logits)
    return replace(parts, loss=loss), given


def _adopt_optimizer(parts: Parts, given: Settings, table: Table) -> tuple[Parts, Settings]:
    optimizer = keras.optimizers.get(parts.optimizer)
    if optimizer.built:  # It is tied to the weights of an earlier `fit`.
        optimizer = type(optimizer).from_config(optimizer.get_config())
    tuning = fine_tuning_in(optimizer)
    rates = tuning.peaks if tuning else [constant_rate(optimizer)] * 2
    own: dict[str, Any] = dict(zip(RATES, rates, strict=True)) | {
        "accumulate": accumulated_parts(optimizer)
    }
    for name, value in own.items():
        if value != getattr(given, name) and is_given(given, name, table):
            raise InputError(
                f"the settings say that {name} is {getattr(given, name)}, but the optimizer has "
                f"{value or 'a schedule'}. Leave the setting out, or change the optimizer"
            )
    return replace(parts, optimizer=optimizer), replace(given, accumulate=own["accumulate"])
