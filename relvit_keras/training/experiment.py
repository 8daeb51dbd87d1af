"""One run in training. `train`, the commands, the studies and the recipes all go through this."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import keras
import numpy as np

from relvit_keras import backend
from relvit_keras.backbones.sources import SIGLIP
from relvit_keras.backend.base import accumulated_parts, hide_gpus_from_tensorflow, readers_errors
from relvit_keras.data import pipeline
from relvit_keras.data.cache import Store
from relvit_keras.data.tables.records import TRAIN, VAL, Table
from relvit_keras.errors import InputError
from relvit_keras.files import write_arrays
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.models import wrapping
from relvit_keras.settings import Settings
from relvit_keras.tasks.batches import batches
from relvit_keras.tasks.sources import StoredEmbeddings, source_of
from relvit_keras.tasks.tables import task_of
from relvit_keras.training.building import build_model, for_this_device
from relvit_keras.training.checkpoint import restore_part
from relvit_keras.training.distribution import distribute
from relvit_keras.training.inspect_model import relvit_in
from relvit_keras.training.recorder import RunRecorder, Start, take_up
from relvit_keras.training.spec import RunSpec

if TYPE_CHECKING:
    from relvit_keras.tasks.probe import CrossValidation

_log = logging.getLogger(__name__)
_SHARED_WITH_BATCHES = (
    "image_size", "batch_size", "view_size", "framing", "mirror", "balance", "accumulate", "seed",
)  # fmt: skip


class Experiment:
    """Lets a script call `fit` itself, and still write a run folder that can be resumed.

    Use it in a `with` block. The block seeds Keras and, if the settings say `distribute`,
    distributes the model that you build in it. While `fit` runs, the experiment locks the folder,
    and saves a checkpoint if you press Ctrl-C.

        with rk.training.Experiment("runs/photos", table, settings, resume=True) as experiment:
            if not experiment.finished:
                model = ...  # Make and compile it here.
                train, val = experiment.batches(model)
                model.fit(train, validation_data=val, **experiment.fit_arguments())

    Args:
        folder: The run folder. It must be new or empty, unless you `resume`. Nothing is written
            until training begins.
        table: The table that the model trains on.
        settings: The training options. Leave out those that can be read from the model, such as its
            backbone and image size.
        resume: Continue the run in `folder`, if there is one, from its checkpoint.

    Attributes:
        is_first: Whether this process keeps the run. Of several hosts, only the first does.
    """

    is_first = True
    _scope: ExitStack | None = None
    _start: Start | None = None

    def __init__(
        self,
        folder: str | os.PathLike[str],
        table: Table,
        settings: Settings | None = None,
        resume: bool = False,
    ) -> None:
        self._resolve = partial(RunSpec.resolve, folder, table, settings or Settings(), resume)
        self._spec = self._resolve()

    @classmethod
    def from_spec(cls, spec: RunSpec) -> Self:
        experiment = cls.__new__(cls)
        experiment._spec = spec
        return experiment

    def __enter__(self) -> Self:
        if self._scope:  # A notebook's cell is run again, and the folder has gone further.
            self._spec = self._resolve()
        hide_gpus_from_tensorflow()
        with ExitStack() as scope:
            if self.settings.distribute:
                self.is_first = scope.enter_context(distribute())
            take_up(self._spec)
            scope.enter_context(readers_errors())
            self._scope = scope.pop_all()
        keras.utils.set_random_seed(self.settings.seed)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._entered().__exit__(*exception)

    @property
    def settings(self) -> Any:
        """Your settings with the defaults filled in. `batches` adds the model's own values."""
        return self._spec.settings

    @property
    def finished(self) -> bool:
        """Whether the folder holds a run with no epoch left, so that there is nothing to `fit`."""
        return self._spec.finished

    @property
    def steps_per_epoch(self) -> int:
        """The steps in an epoch, for a learning rate schedule.

        With the setting `accumulate`, each part of a batch counts as a step.
        """
        rows, parts = len(self._spec.table.rows(TRAIN)), self.settings.accumulate
        size = pipeline.training_batch_size(
            self._spec.table.source, rows, self.settings.batch_size, parts
        )
        return int(rows // size * parts)

    def build_model(self) -> keras.Model:
        # Only inside the block: once JAX has looked for devices, it can't join other hosts.
        self._spec = for_this_device(self._spec)
        return build_model(self._spec, self.steps_per_epoch * (self.settings.epochs or 1))

    def batches(
        self,
        model: keras.Model,
        *,
        backbone: keras.Layer | str | None = None,
        encoder: QuestionEncoder | None = None,
        jitter: bool = False,
        store_views: bool = False,
    ) -> tuple[Any, Any]:
        """Check the model against the settings, and return its training and validation batches.

        The training batches hold the epochs that are left. With no `val` rows, the second is None.
        Where the setting `probe` applies, `fit` will first fit the classifier's untrained head.

        Args:
            model: The compiled model that you will fit, including any `RelViT` around it.
            backbone: Your own model's backbone, as for `RelViT`. Leave it out if the model is
                inside a `RelViT`.
            encoder: For your own question model, the `QuestionEncoder` that makes its `"question"`
                and `"layout"`.
            jitter: As for `data.batches`.
            store_views: Where it pays, let `"image"` and `"views"` hold the stored output of the
                backbone's frozen blocks in place of pixels, as `relvit train` does. The setting
                `stored_views` then says how many augmented copies to store. If the whole of a
                classifier's backbone is frozen, `"features"` may replace `"image"`.
        """
        self._entered()
        table, task_model = self._spec.table, wrapping.unwrapped(model)
        if self.finished:
            raise InputError(f"{self._spec.folder.path} has no epoch left; see experiment.finished")
        encoder = task_of(table).encoder_of(task_model, encoder)
        self._spec = self._spec.with_model(model, backbone, encoder)
        self._require_suited(model)
        stores, settings = self._stores(model, jitter, store_views), self.settings
        shared = {name: getattr(settings, name) for name in _SHARED_WITH_BATCHES}
        shared |= {"encoder": encoder, "text_encoder": wrapping.text_encoder_of(task_model)}
        train = batches(
            table,
            TRAIN,
            features=stores.get(TRAIN),
            views=settings.uses_views,
            jitter=jitter,
            skip=settings.skipped_augmentations,
            epochs=self._spec.epochs or [0],  # Keras looks at a batch even if it trains on none.
            as_floats=not (store_views and wrapping.takes_bytes(model)),
            **shared,
        )
        val = batches(table, VAL, features=stores.get(VAL), **shared) if table.val_split else None
        self._start = partial(self._before_any_update, model, val, stores.get(TRAIN))
        if settings.folds:  # Now, as the run's description has the prompt.
            found = task_of(table).cross_validate(task_model, table, settings)
            self._spec = self._spec.with_found(prompt=found.prompt)
            self._start = lambda _: self._cross_validated(found)
        return _as_taken_by(model, train), None if val is None else _as_taken_by(model, val)

    def fit_arguments(self, callbacks: Iterable[keras.callbacks.Callback] = ()) -> dict[str, Any]:
        """Return the keyword arguments that make `fit` write the run and resume it.

        Pass any `callbacks` of your own here, and not to `fit`.
        """
        spec, scope = self._spec, self._entered()
        if own := list(callbacks):  # They may write into the run as soon as `fit` begins.
            os.makedirs(spec.folder.path, exist_ok=True)
        recorder = RunRecorder.following(lambda: self._spec, self._started, own)
        scope.enter_context(recorder)
        draws = backend.repeatable_draws(self.settings.seed, spec.epochs.batches_done)
        return {
            "initial_epoch": spec.epochs.start,
            "epochs": self.settings.epochs,
            "steps_per_epoch": self.steps_per_epoch,
            "shuffle": False,  # The batches shuffle themselves.
            # The recorder comes last, so that it saves what the others changed or logged.
            "callbacks": [*own, *draws, recorder],
            "verbose": 0,
        }

    def _started(self, settings: Settings) -> AbstractContextManager[dict[str, float] | None]:
        return self._start(settings) if self._start else nullcontext()

    def _entered(self) -> ExitStack:
        if self._scope is None:
            raise InputError("use an Experiment in a `with` block")
        return self._scope

    def _stores(self, model: keras.Model, jitter: bool, store_views: bool) -> dict[str, Store]:
        """For each split that has one. This settles `stored_views` and `features_dtype`."""
        if self._suits_bfloat16():
            self._spec = self._spec.with_found(features_dtype="mixed_bfloat16")
        settings = self.settings
        source = source_of(settings, stays_frozen=store_views)
        frozen = list(wrapping.stored_input_makers(wrapping.unwrapped(model)).values())
        if source.views and (backbone := wrapping.backbone_that_takes_tokens(model)):
            frozen.append(backbone)
        self._restore_frozen_parts(frozen)
        stores = source.stores(model, self._spec.table, jitter)
        if not all(backend.devices.from_all_hosts(bool(stores))):
            stores = {}
        views = source.views if stores else 0
        if settings.stored_views is None:
            self._spec = self._spec.with_found(stored_views=views)
        elif settings.stored_views and not views:
            _log.warning(
                "stored_views has no effect: it needs one of this package's models, on a DINOv2, "
                "ViT or SigLIP whose first blocks are frozen and whose last ones train; and in a "
                "script, batches(store_views=True)"
            )
        return stores

    def _suits_bfloat16(self) -> bool:
        """Only this backbone is known to score as well in it."""
        settings = self.settings
        is_open = not (self._spec.begun or settings.features_dtype or "dtype" in settings.given)
        is_stored = settings.backbone == SIGLIP and isinstance(
            source_of(settings), StoredEmbeddings
        )
        return is_open and is_stored and backend.devices.is_faster_in_bfloat16()

    def _restore_frozen_parts(self, parts: Iterable[keras.Layer]) -> None:
        """Their outputs are stored before `fit` restores the rest, and new ones may be others."""
        if not (path := self._spec.folder.checkpoint).exists():
            return
        size = self.settings.image_size
        for part in parts:
            if not part.built:
                part(keras.KerasTensor((None, size, size, 3)))
            restore_part(path, part)

    @contextmanager
    def _before_any_update(
        self, model: keras.Model, val: Any, store: Store | None, settings: Settings
    ) -> Iterator[dict[str, float] | None]:
        """Fit any linear probe, and give the validation scores if the model is already trained."""
        task, task_model = task_of(self._spec.table), wrapping.unwrapped(model)

        def scores() -> dict[str, float]:
            logs = {} if val is None else model.evaluate(val, verbose=0, return_dict=True)
            return {f"val_{name}": float(value) for name, value in logs.items()}

        words = scores() if task.starts_trained(task_model) else None
        tokens = store if store and store.has_views else None
        if not (probe := task.probe(task_model, self._spec.table, settings, tokens)):
            yield words
            return
        with probe as discard:
            fitted, score = scores(), f"val_{task.metric}"
            if words and words[score] > fitted[score]:
                discard()
                yield words | {f"probe_{name}": value for name, value in fitted.items()}
            else:
                yield {f"words_{name}": value for name, value in (words or {}).items()} | fitted

    @contextmanager
    def _cross_validated(self, found: "CrossValidation") -> Iterator[dict[str, float]]:
        if found.outputs is not None:
            arrays = {"outputs": found.outputs, "folds": np.array([found.folds])}
            write_arrays(self._spec.folder.out_of_fold, arrays)
        yield found.logs

    def _require_suited(self, model: keras.Model) -> None:
        table, relvit = self._spec.table, relvit_in(model)
        labels = getattr(wrapping.unwrapped(model), "labels", table.labels)
        if len(labels) != len(table.labels):
            raise InputError(
                f"the model has {len(labels):,} labels, and {table.source} has "
                f"{len(table.labels):,}. Build it with table.labels"
            )
        if self.settings.uses_concepts and relvit:
            queues, concepts = relvit.auxiliary.dictionary.num_concepts, len(table.concepts)
            if not 0 < concepts <= queues:
                raise InputError(
                    f"RelViT has {queues:,} concepts, and {table.source} has {concepts:,}. Build "
                    "it with len(table.concepts); for questions, see with_question_concepts"
                )
        if (
            model.compiled
            and (parts := accumulated_parts(model.optimizer)) != self.settings.accumulate
        ):
            raise InputError(
                f"the optimizer takes {parts} step(s) for each update, and the setting accumulate "
                f"is {self.settings.accumulate}. Make the two equal; "
                "batch_size counts a whole update's rows"
            )
        if self.settings.distribute and not isinstance(model, backend.BaseModel):
            raise InputError("to distribute your own model, wrap it: RelViT(model, 0, mode='none')")


def _as_taken_by(model: keras.Model, dataset: Any) -> Any:
    """This package's models take the dict. Another may take one tensor, or a list."""
    if isinstance(model, backend.BaseModel):
        return dataset
    shapes = {key: (None, *spec.shape[1:]) for key, spec in dataset.element_spec[0].items()}
    keys = wrapping.input_keys(model, shapes)

    def arranged(inputs: Any, targets: Any) -> Any:
        picked = wrapping.pick(inputs, keys)
        return tuple(picked) if isinstance(picked, list) else picked, targets

    return dataset.map(arranged)
