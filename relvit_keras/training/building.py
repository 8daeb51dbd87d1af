"""From a run's settings to its compiled model. `recipes/photos.py` spells out the same steps."""

import logging
from typing import Any

import keras

from relvit_keras.backbones.presets import freeze, from_preset
from relvit_keras.backend import BaseModel, devices
from relvit_keras.backend.fine_tuning import fine_tuning_optimizer
from relvit_keras.backend.internals import all_layers
from relvit_keras.choices import JIT
from relvit_keras.errors import InputError
from relvit_keras.models import RelViT, RUBi
from relvit_keras.models.wrapping import is_own, unwrapped
from relvit_keras.runs.relabelling import for_new_labels
from relvit_keras.runs.run import Run
from relvit_keras.settings import relvit_arguments
from relvit_keras.tasks.tables import task_of
from relvit_keras.tasks.transfer import model_for
from relvit_keras.training.init_from import PRETRAINED, source_run
from relvit_keras.training.inspect_model import activation_for
from relvit_keras.training.own_model import DEFAULT_MARK
from relvit_keras.training.spec import RunSpec

_log = logging.getLogger(__name__)


def for_this_device(spec: RunSpec) -> RunSpec:
    """On a GPU that has bfloat16, a new model of this package's trains in mixed precision."""
    settings = spec.settings
    has_policy = spec.parts.brings_weights or settings.init_from or "dtype" in settings.given
    # A frozen classifier takes no step, and `features_dtype` is for its features.
    if spec.begun or has_policy or settings.folds or settings.backbone.endswith(".keras"):
        return spec
    is_suited = devices.gpu_generation() and devices.is_faster_in_bfloat16()
    return spec.with_found(dtype="mixed_bfloat16") if is_suited else spec


def build_model(spec: RunSpec, steps: int) -> keras.Model:
    """The model of a run that will take so many `steps`."""
    table, parts, task = spec.table, spec.parts, task_of(spec.table)
    settings: Any = spec.settings
    model = _wrapped(parts.model or _task_model(spec), spec)
    rates = settings.learning_rate, settings.backbone_learning_rate
    optimizer = parts.optimizer or _marked(
        fine_tuning_optimizer(
            *rates, steps, accumulate=settings.accumulate, backbone=parts.backbone
        )
    )
    loss = parts.loss or _marked(task.loss(unwrapped(model), table, settings))
    chooser = task.keras_metric(table, activation_for(unwrapped(model), loss, settings))
    others = [one for one in parts.metrics if getattr(one, "name", one) != chooser.name]
    model.compile(
        optimizer=optimizer,
        loss=loss,
        metrics=[*others, chooser],
        jit_compile=False if parts.run_eagerly else JIT[settings.jit],
        run_eagerly=parts.run_eagerly,
    )
    if unwrapped(model) is model:
        _require_saveable(model)
    return model


def may_unfreeze(callback: keras.callbacks.Callback) -> bool:
    """A user's code may, and blocks whose output is stored could then not train."""
    return is_own(type(callback)) or isinstance(callback, keras.callbacks.LambdaCallback)


def _task_model(spec: RunSpec) -> Any:
    settings, folder, backbone = spec.settings, spec.folder, spec.parts.backbone
    if settings.init_from:
        return _carried_over(spec, source_run(settings, folder))
    # The files that it was built from could be others by now.
    is_from_files = spec.begun and spec.begun.versions.keys() & PRETRAINED
    if backbone is None and is_from_files and folder.checkpoint.exists() and folder.model.exists():
        return Run(folder.path).load_model()
    backbone = backbone or from_preset(
        settings.backbone, settings.image_size, settings.trainable_blocks, dtype=settings.dtype
    )
    return task_of(spec.table).build_model(backbone, spec.table, settings)


def _carried_over(spec: RunSpec, run: Run) -> Any:
    settings, labels = spec.settings, spec.table.labels
    old = run.model if settings.dtype == "float32" else run.load_model()
    if settings.trainable_blocks != run.settings.trainable_blocks:
        for layer in all_layers(old.backbone):
            layer.trainable = True
        freeze(old.backbone, settings.backbone, settings.trainable_blocks)
    _log.info(
        f"The model knows {len(set(old.labels) & set(labels)):,} of the {len(labels):,} labels."
    )
    return model_for(spec.table, old, for_new_labels(run, settings, labels))


def _wrapped(model: keras.Model, spec: RunSpec) -> keras.Model:
    """A user's own model stays bare where it can, so that their callbacks see it and no wrapper."""
    settings = spec.settings
    if isinstance(model, RelViT) or not (settings.uses_views or isinstance(model, BaseModel)):
        return model
    if settings.rubi and not isinstance(model, RUBi):
        model = RUBi(model)
    concepts = len(spec.table.concepts)
    return RelViT(model, concepts, spec.parts.backbone, **relvit_arguments(settings))


def _marked(default: Any) -> Any:
    setattr(default, DEFAULT_MARK, True)
    return default


def _require_saveable(model: keras.Model) -> None:
    """Keras saves a bare model with what it is compiled with."""
    try:
        model.get_compile_config()
    except (NotImplementedError, TypeError) as error:
        raise InputError(f"the run could not save the optimizer or the loss: {error}") from error
