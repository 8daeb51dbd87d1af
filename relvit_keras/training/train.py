"""`rk.train`: from a table and settings to a trained run. The quick refusals come first."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from relvit_keras.data.tables.records import Table, terms
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.runs.run import Run
from relvit_keras.runs.tables import read_training_table
from relvit_keras.settings import Settings
from relvit_keras.tasks.tables import table_warnings
from relvit_keras.training.init_from import replacement_warnings
from relvit_keras.training.spec import Parts, RunSpec

if TYPE_CHECKING:
    import keras

_log = logging.getLogger(__name__)


def train(
    table: Table | str | os.PathLike[str],
    out: str | os.PathLike[str],
    settings: Settings | None = None,
    *,
    model: "keras.Model | None" = None,
    backbone: "keras.Layer | str | None" = None,
    encoder: QuestionEncoder | None = None,
    optimizer: "keras.Optimizer | str | None" = None,
    loss: Any = None,
    callbacks: "Iterable[keras.callbacks.Callback]" = (),
    resume: bool = False,
    skip_bad_images: bool = False,
) -> Run:
    """Check a table, train on it, keep the best epoch and score it, as `relvit train` does.

    It reports its progress through `logging`, at the level `INFO`.

    Args:
        table: A table's path, or the result of `data.load_table`.
        out: The run folder. It must be new or empty, unless you `resume`.
        settings: The training options. Leave out those that your own model, optimizer or loss
            decide. The run reads them from there, and refuses a setting that contradicts them.
        model: Any Keras model that maps pixels from 0 to 255 to an output for each of
            `table.labels`. It may be wrapped in `RelViT`. By default, the settings choose one of
            this package's models.
        backbone: With `model`, the sub-model that maps pixels to tokens, or that layer's name. It
            gets RelViT's losses and the backbone's learning rate. Without `model`, a Keras feature
            extractor to put this package's head on.
        encoder: For your own question model, the `QuestionEncoder` that makes its `"question"` and
            `"layout"`.
        optimizer: Any Keras optimizer. By default, the one that `model` is compiled with, or else
            `fine_tuning_optimizer`.
        loss: Any Keras loss. By default, the one that `model` is compiled with, or else the task's
            own. The targets have a column for each label.
        callbacks: Keras callbacks to pass to `fit`.
        resume: Continue the run in `out`, if there is one. Give the same arguments as when it
            began.
        skip_bad_images: Leave out the rows whose image is missing, corrupt or in two splits,
            instead of raising `InputError`.

    Returns:
        The run, as `load_run` would open it. Its model is that of the best epoch, while `model`
        is left with the weights of the last epoch that this call trained.
    """
    settings, callbacks = settings or Settings(), list(callbacks)
    parts = Parts(model, backbone, encoder, optimizer, loss, is_watched=bool(callbacks))
    if not isinstance(table, Table):
        table = read_training_table(table, {}, settings.seed, Path(out) if resume else None)
    spec = RunSpec.resolve(
        out, table, settings, resume, parts=parts, skip_bad_images=skip_bad_images
    )
    is_first = launch(spec, callbacks)

    from relvit_keras.models.wrapping import own_classes

    run = Run(out, own_classes(model or backbone) if parts.brings_weights else None)
    if is_first:
        run.record_metrics()
    return run


def launch(spec: RunSpec, callbacks: Iterable[Any] = ()) -> bool:
    """Train what is left of a run. Returns whether this process keeps it, of several hosts."""
    table, settings = spec.table, spec.settings
    for message in (*table_warnings(table), *replacement_warnings(spec.folder, spec.begun)):
        _log.warning(message)
    rows = ", ".join(f"{len(table.rows(split)):,} {split}" for split in table.splits)
    aux = settings.aux if settings.aux == "none" else f"{settings.aux} ({settings.aux_projection})"
    how = f"for {settings.epochs} epochs, with aux {aux}"
    _log.info(
        f"{len(table.labels)} {terms(table).labels}; rows: {rows}. Training {settings.model} on "
        f"{settings.backbone} at {settings.image_size} px "
        f"{'by logistic regression' if settings.folds else how}."
    )

    from relvit_keras.training.building import may_unfreeze
    from relvit_keras.training.experiment import Experiment

    callbacks, parts = list(callbacks), spec.parts
    with Experiment.from_spec(spec) as experiment:
        if not experiment.finished:
            model = experiment.build_model()
            store_views = bool(settings.stored_views) or not any(map(may_unfreeze, callbacks))
            batches, val = experiment.batches(
                model, backbone=parts.backbone, encoder=parts.encoder, store_views=store_views
            )
            model.fit(batches, validation_data=val, **experiment.fit_arguments(callbacks))
    return experiment.is_first
