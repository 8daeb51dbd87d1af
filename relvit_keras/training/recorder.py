"""The callback that keeps a run folder."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

from relvit_keras.backend import devices
from relvit_keras.backend.base import FitWatcher, description_of
from relvit_keras.data.cache import weights_digest
from relvit_keras.data.tables.records import Table
from relvit_keras.errors import InputError
from relvit_keras.files import replacing, write_json
from relvit_keras.models.wrapping import built_inputs, square_side, stored_input_makers, unwrapped
from relvit_keras.progress import Pace
from relvit_keras.runs.folder import best_epoch
from relvit_keras.runs.migrate import upgrade_optimizer
from relvit_keras.runs.rows import write_rows
from relvit_keras.settings import Settings
from relvit_keras.tasks.sources import source_of
from relvit_keras.training import checkpoint
from relvit_keras.training.averaging import EpochsWeights
from relvit_keras.training.checkpoint import TrainingState
from relvit_keras.training.spec import RunSpec
from relvit_keras.training.stopping import Stopper

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_READS = 0.5
_Logs = Mapping[str, float]
# A block in which the model is as it would be kept before any update. It gives any scores of that.
Start = Callable[[Settings], AbstractContextManager[dict[str, float] | None]]


def take_up(spec: RunSpec) -> None:
    """Check that all hosts resume at one place. A finished run now follows its images."""
    places = len(spec.state.history), spec.state.batches
    if any(len(set(devices.from_all_hosts(place))) > 1 for place in places):
        raise InputError(
            f"{spec.folder.path}: the hosts find other checkpoints there; they must share it"
        )
    if spec.finished and spec.images_moved and devices.process() == 0:
        with spec.folder.locked():  # Any other run follows its images once `fit` begins.
            write_rows(spec.folder.rows, spec.table, source_of(spec.settings))


class RunRecorder(FitWatcher):
    """A Keras callback that writes a run folder while `fit` trains, and logs each epoch.

    You need it only if you make your own batches, as an `Experiment` has its own recorder.

    It saves a checkpoint after each epoch, every `settings.checkpoint_minutes`, and before Ctrl-C
    or SIGTERM takes effect. It saves the task model if `val_map` (for questions, `val_accuracy`) is
    the best so far; ties go to the lower `val_loss`. It stops early by `settings.patience`, and
    with an error if the loss is not finite. Give `fit` validation data, `verbose=0` and
    `initial_epoch=recorder.epochs.start`. If the table has no `val` rows, it needs no validation
    data, and keeps the last epoch's model.

    As training begins, it takes from the model every setting that the model can tell, and raises
    `InputError` if one that you gave says otherwise. With a model that is not this package's nor
    inside `RelViT`, use it in a `with` block, which lets go of the folder after an exception too.

    Args:
        folder: The run folder. It must be new or empty, unless you `resume`. Nothing is written
            until training begins.
        table: The table that the model trains on.
        settings: The settings that can't be read from the model, such as the number of epochs and
            the framing.
        resume: Continue the run in `folder`, if there is one, from its checkpoint.

    Attributes:
        epochs: The epochs that are still to train. If you pass this to `data.batches`, the stream
            starts at the checkpoint's batch.
    """

    def __init__(
        self, folder: str | os.PathLike[str], table: Table, settings: Settings, resume: bool = False
    ) -> None:
        spec = RunSpec.resolve(folder, table, settings, resume, own_batches=True)
        take_up(spec)
        self._set_up(lambda: spec, lambda _: nullcontext(), ())

    @classmethod
    def following(cls, spec: Callable[[], RunSpec], start: Start, others: Sequence[Any]) -> Self:
        recorder = cls.__new__(cls)
        recorder._set_up(spec, start, others)
        return recorder

    def _set_up(
        self, spec: Callable[[], RunSpec], start: Start, other_callbacks: Sequence[Any]
    ) -> None:
        """`spec` is asked again as `fit` begins, as an experiment may have met its model since."""
        super().__init__()
        self._latest_spec, self._spec, self._start = spec, spec(), start
        self._folder, self._state = self._spec.folder, self._spec.state
        self.epochs = self._spec.epochs
        self._early_stoppings = [
            one for one in other_callbacks if isinstance(one, keras.callbacks.EarlyStopping)
        ]
        self._image_side: int | None = None
        self._framing: str | None = None
        self._input_names: Collection[str] = ()
        self._unread: Mapping[str, Any] | None = None  # The last step's logs.
        self._read_at = 0.0
        self._held = ExitStack()  # The folder's lock, the signals, and TensorBoard's file.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def _before_fit(self, model: keras.Model, x: Any, until_the_end: ExitStack) -> None:
        until_the_end.enter_context(self)
        self._image_side, self._input_names = _image_side(x), _input_names(x)
        if description := description_of(x):
            self._framing = description.framing
        if self._spec.begun:
            upgrade_optimizer(getattr(model, "optimizer", None), self._spec.begun)

    def on_train_begin(self, logs: Any = None) -> None:
        self._writes = devices.process() == 0
        self._take_model()
        if self._folder.checkpoint.exists() and self._folder.stamp() == self._spec.stamp:
            self._restore()
        # This waits for the other hosts, which must find the folder as this one did.
        self._stopper = Stopper(devices.from_all_hosts)
        self._add_to_curves: Callable[[Any], None] | None = None
        if self._writes:
            self._take_folder()
        self._held.enter_context(self._stopper.listening())
        self._saved_at, self._weights = time.monotonic(), EpochsWeights(self.model)
        self._pace = Pace(self._spec.settings.epochs or 0, self.params["steps"])
        self._held.callback(self._pace.close)
        if not (self._folder.checkpoint.exists() or self._folder.has_lost_checkpoint):
            self._record_start()

    def _restore(self) -> None:
        """Outputs that were stored from other weights would train a head that fits no model."""
        makers = stored_input_makers(unwrapped(self.model))
        used = {name: part for name, part in makers.items() if name in self._input_names}
        before = {name: weights_digest(part.weights) for name, part in used.items()}
        checkpoint.restore_checkpoint(self._folder.checkpoint, self.model)
        for name, part in used.items():
            if weights_digest(part.weights) != before[name]:
                raise InputError(
                    f"the batches hold {name!r} from other weights than {self._folder.path} began "
                    "with. Take the batches from Experiment.batches, which uses the run's own"
                )

    def on_train_end(self, logs: Any = None) -> None:
        self._held.close()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._pace.begin_epoch(epoch, self._state.batches)
        self._began, self._started = self._state, time.monotonic()
        self._cut_short, self._weights = False, EpochsWeights(self.model)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        steps, began = self.params["steps"], self._began
        if began.batches == steps:
            # Only validation was left, but `fit` can't skip an epoch's training. Undo this batch.
            checkpoint.restore_checkpoint(self._folder.checkpoint, self.model)
        else:
            done = began.batches + batch + 1
            self._state, self._unread = replace(self._state, batches=done), logs
            self._stopper.unsaved = True
            if time.monotonic() - self._read_at >= _SECONDS_BETWEEN_READS:
                self._read_logs()
            self._stopper.agree()
            self._save_if_due()
        if self._state.batches == steps:
            self._weights.note_trained(self.model)
        if began.batches and steps and self._state.batches >= steps:
            self._cut_short = not self.model.stop_training
            self.model.stop_training = True  # `fit` has no other way to end an epoch early.

    def _read_logs(self) -> None:
        """This waits for the device. The logs are the epoch's running means, so none is missed."""
        if logs := self._unread:
            logs, self._unread = {name: float(value) for name, value in logs.items()}, None
            self._require_finite(logs.values(), "the loss")
            batches = self._state.batches - self._began.batches
            self._state = replace(self._state, logs=_mean(self._began, logs, batches))
            self._pace.trained(self._state.batches, self._state.logs["loss"])
            self._read_at = time.monotonic()

    def on_test_begin(self, logs: Any = None) -> None:
        self._read_logs()
        if self._cut_short:
            self._cut_short = self.model.stop_training = False

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._pace.validating()
        self._weights.note_validated(self.model)
        self._stopper.agree()
        if self._stopper.asked:
            self._save_if_due()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()
        self._pace.close()
        figures = {name: float(value) for name, value in logs.items()} | self._state.logs
        self._require_finite(figures.values(), "the loss")
        if self._spec.table.val_split and self._spec.score not in figures:
            raise InputError(
                f"{self._spec.score} chooses the best epoch, and fit logged only "
                f"{', '.join(figures)}. Give it validation data, and compile with the metric from "
                "relvit_keras.metrics"
            )
        values, seconds = self._finite_values(), round(self._seconds(), 1)
        history = [*self._state.history, {"epoch": epoch + 1, "seconds": seconds, **figures}]
        stopped = any(0 < one.stopped_epoch == epoch for one in self._early_stoppings)
        self._state = TrainingState(history, start=self._state.start, stopped_early=stopped)

        # The checkpoint goes last: a kill before it repeats some work, and loses nothing.
        is_best = self._best_epoch() == epoch
        self._write(history[-1], is_best)

        mark = "  (best)" if is_best and self._spec.table.val_split else ""
        _log.info(f"{self._pace.title}  {seconds:.0f} s  {_shown(figures)}{mark}")
        self._save(values)
        if self._spec.is_out_of_patience(self._state):
            _log.info(f"No better {self._spec.score} in {self._spec.settings.patience} epochs.")
            self.model.stop_training = True

    def _record_start(self) -> None:
        """As epoch 0, which stays the run's model unless a later one does better."""
        with self._start(self._spec.settings) as figures:
            if figures is None:
                return
            self._state = TrainingState(
                [], start=(start := {"epoch": 0, "seconds": 0.0, **figures})
            )
            self._write(start, is_best=True)
        title = "Fitted" if self._spec.settings.folds else "Before training"
        _log.info(f"{title}  {_shown(figures)}")
        self._save(self._finite_values())

    def _write(self, logs: Mapping[str, float], is_best: bool) -> None:
        if self._writes:
            if is_best:
                with (
                    self._weights.as_validated(self.model),
                    replacing(self._folder.model) as partial,
                ):
                    unwrapped(self.model).save(partial)
            write_json(self._folder.history, self._whole_history())
        if self._add_to_curves:
            self._add_to_curves(logs)

    def _whole_history(self) -> list[dict[str, int | float]]:
        return [*filter(None, [self._state.start]), *self._state.history]

    def _take_model(self) -> None:
        side = self._image_side
        if not side and unwrapped(self.model) is not self.model:
            # A wrapper is built by its first batch, whatever loads that.
            side = square_side(built_inputs(self.model).get("image"))
        spec = self._latest_spec()
        if self._framing:
            spec = spec.with_framing(self._framing)
        self._spec = spec = spec.with_model(self.model, image_side=side, is_fitting=True)
        if (
            spec.begun
            and (began := spec.begun.settings.learning_rate) != spec.settings.learning_rate
        ):
            _log.warning(
                f"{self._folder.path} began with learning_rate {began}, and goes on at its "
                f"checkpoint's rate, not at {spec.settings.learning_rate}"
            )

    def _take_folder(self) -> None:
        spec = self._spec
        manifest = None if spec.begun else spec.manifest(keras.backend.backend())
        self._held.enter_context(self._folder.locked())
        if self._folder.stamp() != spec.stamp:
            raise InputError(f"{self._folder.path}: another process has written there meanwhile")
        if manifest:
            self._folder.create(spec.table, manifest, spec.parent.lineage)
        elif spec.images_moved:
            write_rows(self._folder.rows, spec.table, source_of(spec.settings))
        if spec.settings.tensorboard:
            curves = _writing_curves(self._folder.tensorboard, self._whole_history())
            self._add_to_curves = self._held.enter_context(curves)

    def _save_if_due(self) -> None:
        minutes = (time.monotonic() - self._saved_at) / 60
        if self._stopper.asked or minutes >= self._spec.settings.checkpoint_minutes:
            self._read_logs()
            self._state = replace(self._state, seconds=self._seconds())
            self._save(self._finite_values())

    def _save(self, values: checkpoint.Values) -> None:
        if self._writes:
            checkpoint.save_checkpoint(self._folder.checkpoint, values, self._state)
            self._folder.starting.unlink(missing_ok=True)
        self._saved_at, self._stopper.unsaved = time.monotonic(), False
        if self._stopper.asked:
            self._pace.close()
            if self._writes:
                _log.info(f"{self._folder.path} is saved. Go on with --resume, or resume=True.")
            self._stopper.stop()

    def _finite_values(self) -> checkpoint.Values:
        """The last update can spoil the weights while the loss before it was still finite."""
        values = self._weights.as_trained(self.model)
        self._require_finite(values.values(), "the weights")
        return values

    def _require_finite(self, values: Iterable[Any], name: str) -> None:
        if not all(np.isfinite(value).all() for value in values):
            epoch = len(self._state.history) + 1
            message = f"{self._folder.path}: {name} stopped being finite in epoch {epoch}."
            if self._folder.checkpoint.exists():
                message += " The last good checkpoint is kept."
            raise InputError(
                f"{message} Start a new run, perhaps with --init-from this one, at a lower "
                "learning rate or in float32"
            )

    def _seconds(self) -> float:
        return self._began.seconds + time.monotonic() - self._started

    def _best_epoch(self) -> int:
        """From 0, or -1 for the model before training."""
        if not self._spec.table.val_split:
            return len(self._state.history) - 1
        return best_epoch(self._whole_history(), self._spec.score) - 1


@contextmanager
def _writing_curves(folder: Path, history: Sequence[_Logs]) -> Iterator[Callable[[_Logs], None]]:
    """Gives a function that adds an epoch. It starts anew from `history`, so none comes twice."""
    from tensorboard.summary import Writer

    shutil.rmtree(folder, ignore_errors=True)
    with closing(Writer(str(folder))) as writer:

        def add(logs: _Logs) -> None:
            for name in logs.keys() - {"epoch"}:
                writer.add_scalar(name, logs[name], int(logs["epoch"]))
            writer.flush()

        for logs in history:
            add(logs)
        yield add


def _shown(figures: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in figures.items())


def _mean(before: TrainingState, logs: Mapping[str, Any], batches: int) -> dict[str, float]:
    """Of an epoch's batches from before a stop, and of so many since."""
    share = batches / (before.batches + batches)
    return {
        name: share * float(value) + (1 - share) * before.logs.get(name, float(value))
        for name, value in logs.items()
    }


def _inputs_of(x: Any) -> Any:
    """Of `fit`'s `x`, if that is arrays or a `tf.data.Dataset`."""
    inputs = getattr(x, "element_spec", [x])
    return inputs[0] if isinstance(inputs, tuple | list) else inputs


def _input_names(x: Any) -> Collection[str]:
    return list(inputs) if isinstance(inputs := _inputs_of(x), Mapping) else ()


def _image_side(x: Any) -> int | None:
    inputs = _inputs_of(x)
    images = inputs.get("image") if isinstance(inputs, Mapping) else inputs
    return square_side(tuple(getattr(images, "shape", None) or ()))
