"""A trained run: its model, predictions and scores."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from relvit_keras.data.images import ImageLike, digest
from relvit_keras.data.queries import Images, Queries, make_queries, query_parts
from relvit_keras.data.tables.records import TRAIN, Record, Table
from relvit_keras.data.tables.sheets import NO_HINTS, Hints
from relvit_keras.datasets.benchmark import Benchmark
from relvit_keras.errors import InputError
from relvit_keras.files import read_json, write_json
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.metrics.thresholds import Thresholds
from relvit_keras.runs import calibration, evaluation, familiar, prediction
from relvit_keras.runs.folder import RunFolder, require_outside
from relvit_keras.runs.lineage import Lineage, read_lineage
from relvit_keras.runs.loading import load_saved
from relvit_keras.runs.out_of_fold import Folds, read_folds
from relvit_keras.runs.relabelling import relabelled
from relvit_keras.runs.rows import StoredRows, read_rows
from relvit_keras.runs.tables import read_other_table
from relvit_keras.tasks.sources import Source, image_batches, source_of
from relvit_keras.tasks.tables import task_of_kind


def load_run(
    folder: str | os.PathLike[str], custom_objects: Mapping[str, Any] | None = None
) -> "Run":
    """Open a run folder, on any backend.

    Args:
        folder: From `train`, from a script with an `Experiment` or a `RunRecorder`, or from
            `Run.pack`. A packed run on the Hugging Face hub is `"hf://USER/NAME"`.
        custom_objects: Your own classes by name, unless they are registered with Keras.
    """
    return Run(folder, custom_objects)


class Run:
    """A run folder, opened by `load_run`.

    Attributes:
        settings: The run's `Settings`, with its defaults filled in.
        labels: The label or answer of each of the model's outputs.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | RunFolder,
        custom_objects: Mapping[str, Any] | None = None,
    ) -> None:
        self.folder = folder if isinstance(folder, RunFolder) else RunFolder.named(folder)
        self.manifest = self.folder.read_manifest()
        self.settings, self.labels = self.manifest.settings, self.manifest.labels
        if self.settings.model is None:
            raise InputError(f"{self.folder.manifest}: its settings name no model")
        self.task, self.source = task_of_kind(self.settings.model), source_of(self.settings)
        self.rivals: list[str] = []  # Outputs after those of `labels`: see `with_labels`.
        self.other_table: Table | None = None  # See `on_table`.
        self.custom_objects = custom_objects
        self._input_keys: dict[tuple[str, ...], Any] = {}
        self._relabelled: Run | None = None  # The last one, which is slow to make.
        if self.folder.history.exists() and not self.folder.model.exists():
            raise InputError(f"{self.folder.model}: no such file, though the run has trained")
        if not self.folder.model.exists():
            raise InputError(f"{self.folder.path} has no model yet: its first epoch did not finish")
        require_outside(self.settings.parser, self.folder.path)

    def __repr__(self) -> str:
        return f"Run({self.folder.hub_name or str(self.folder.path)!r})"

    @cached_property
    def model(self) -> Any:
        """The task model from the epoch that did best on the validation rows.

        It computes in float32, however it trained, so that every backend and a server agree.
        """
        from relvit_keras.models.wrapping import use_policy

        model, before = None, self.model_sha256
        while model is None or before != self.model_sha256:  # Training may replace the file.
            self.model_sha256, model = before, self.load_model()
            before = digest(str(self.folder.model))
        use_policy(model, "float32")
        return model

    def predict(
        self,
        images: Images,
        questions: Iterable[str] | str | None = None,
        *,
        top: int = 5,
        labels: Iterable[str] | None = None,
        skip_bad_images: bool = False,
    ) -> list[dict[str, Any]]:
        """The `top` labels or answers of each image, best first, with scores from 0 to 1.

        Args:
            images: Paths of files or folders, Pillow images, or arrays or tensors of pixels from 0
                to 255; or just one. A generator is read a few images at a time. For a model of
                region features: COCO ids or file names, `.npy` files, or a list of arrays.
            questions: For a question model, one for each image. One question serves for every
                image, and one image for every question.
            top: How many labels, at most.
            labels: Score exactly these. A factored head takes any pair of a verb and an object
                that it knows, and a text head any words. Under a softmax they also compete with the
                run's own labels, so their scores need not sum to 1.
            skip_bad_images: Leave out the images that can't be read, with a warning.

        Returns:
            `[{"image": ..., "predictions": [{"label": ..., "score": ...}, ...]}, ...]`, where
            `"image"` is the path, or else the image's place in `images`. Each has its
            `"question"` too, if there is one. Otherwise it has the labels that are `"present"`,
            and whether it is `"unfamiliar"`: unlike any that the run trained on, so that none is.
        """
        run = self.with_labels(labels)
        parts = prediction.predict(run, query_parts(images, questions), top, skip_bad_images)
        return [result for results in parts for result in results]

    def embed(self, images: Images) -> NDArray[np.float32]:
        """Each image's pooled features, (images, C), as the signature `embed` of an export gives.

        Args:
            images: As for `predict`. A folder's images come in the order of their paths.
        """
        return prediction.embed(self, query_parts(images))[0]

    def evaluate(
        self, table: str | os.PathLike[str] | None = None, **reading: Any
    ) -> dict[str, dict[str, Any]]:
        """Score each split apart, leaving out `train` unless there is no other.

        Args:
            table: By default the run's own rows. In another table, a row with no split is
                `test`, unless the run had that image, with that question if there is one. A row
                that the run trained on, or a run that it started from, is never a held-out one.
            **reading: How to read `table`: `label_column` and the like, as for `data.load_table`.
                The run's own apply too, wherever they fit.

        Returns:
            For each split, the scores that `docs/commands.md` lists under `evaluate`.
        """
        return evaluation.evaluate(self, self._given_table(table, reading))

    def record_metrics(self) -> dict[str, dict[str, Any]]:
        """`evaluate` the run's own rows, and keep the result in its `metrics.json`.

        A run for labels is also calibrated, and notes what is familiar, unless it has already.
        """
        calibration.calibrate_unless_done(self)
        results = self.evaluate()
        familiar.record_familiarity(self)
        write_json(self.folder.metrics, results)
        return results

    def record_benchmark(self, benchmark: Benchmark) -> dict[str, dict[str, Any]]:
        """Score each of a benchmark's test splits by its own rules, and keep that as the metrics.

        The predictions go to the run's `predictions/`, in the format of the benchmark's server.
        """
        results = evaluation.score_benchmark(self, benchmark)
        write_json(self.folder.metrics, results)
        return results

    def write_submissions(self, benchmark: Benchmark) -> list[Path]:
        """Answer the questions whose answers the benchmark keeps to itself. Returns the files."""
        return evaluation.write_submissions(self, benchmark)

    def calibrate(
        self,
        table: str | os.PathLike[str] | None = None,
        *,
        recall: float | None = None,
        precision: float | None = None,
        unseen_bias: bool = False,
        **reading: Any,
    ) -> dict[str, Any]:
        """Choose and store each label's threshold on the validation rows, for the best F1.

        Training ends with this. Labels with under 20 positive rows share one threshold.

        Args:
            table: The run's table in a new place, or another. Its validation rows are those that
                it names so or that the run held out; failing those, its new rows with no split.
            recall: Instead, reach this recall, a fraction, with the best precision.
            precision: Or reach this precision with the best recall.
            unseen_bias: First fit a number to add to the logit of each label that training never
                saw, for the best harmonic mean of top-1 accuracy on seen and on unseen labels.
            **reading: As for `evaluate`.

        Returns:
            What `docs/commands.md` lists under `calibrate`.
        """
        other = self._given_table(table, reading)
        return calibration.calibrate(self, other, recall, precision, unseen_bias)

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        format: str = "savedmodel",
        top: int = 5,
        labels: Iterable[str] | None = None,
        move_labels: bool = False,
        quantize: str | None = None,
    ) -> Path:
        """Export the model as the next version in `folder`, and return that version's folder.

        The first SavedModel of a routed model takes a few minutes more, to fit the parser of the
        signature `ask`. The run keeps that for later exports.

        Args:
            folder: The model's folder, such as `savedmodels/photos`.
            format: `"savedmodel"` for TF Serving, `"onnx"` or `"litert"`. See `serving.export`.
            top: How many of the best labels a SavedModel's reply holds.
            labels: As for `predict`.
            move_labels: Allow the new version to move or drop a label of the last one.
            quantize: `"int8"` makes an ONNX export smaller and faster. It is refused unless it
                scores as the float32 one does on a sample of the run's rows.
        """
        from relvit_keras.runs.exporting import export

        return export(self.with_labels(labels), Path(folder), top, format, move_labels, quantize)

    def audit(self) -> list[dict[str, Any]]:
        """List the rows whose labels are most likely wrong, and near-duplicates across splits.

        Each row is scored by a linear layer on frozen features that was fitted without it.

        Returns:
            `[{"image", "split", "labels", "suggested", "score", "duplicate_of"}, ...]`, the most
            doubtful first. `docs/commands.md` explains the keys, under `audit`.
        """
        from relvit_keras.runs.audit import audit

        return audit(self)

    def explain(
        self, image: ImageLike, label: str | None = None, question: str | None = None
    ) -> NDArray[np.float32]:
        """Return a heat map of the parts of an image that a label's score depends on.

        It hides one window of the image at a time, so it takes as long as predicting 50 images.

        Args:
            image: One image, in any form that `predict` takes.
            label: A label or an answer, or a new label as for `predict`. By default, the best one.
            question: For a question model, the question.

        Returns:
            An array of shape (size, size), to lay over the image as `data.prepare_image` frames it.
            It is 1 where hiding the image lowers the score most, and near 0 where that doesn't.
        """
        from relvit_keras.runs.explanation import explain

        if not self.task.accepts(query := make_queries(image, question)):
            raise self.refusal()
        self.task.check_queries(self.encoder, query)
        return explain(self, query, label)

    def pack(self, folder: str | os.PathLike[str]) -> Path:
        """Write what prediction needs to a new folder, with a model card, and return the folder.

        It holds no checkpoint, row or path, so it can be shared. `load_run` opens it.
        """
        from relvit_keras.runs.packing import pack

        return pack(self, Path(folder))

    # What follows is for the rest of the package.

    @property
    def activation(self) -> str:
        """What makes scores of `outputs`. With rivals, those are the scores' logarithms."""
        return "exp" if self.rivals else self.manifest.model.activation

    @cached_property
    def model_sha256(self) -> str:
        """Of the file that `model` was read from."""
        return digest(str(self.folder.model))

    @cached_property
    def stored_rows(self) -> StoredRows:
        if self.manifest.packed:
            raise InputError(
                f"{self.folder.hub_name or self.folder.path} is packed, and so has no rows. Use "
                "the run that it came from, or where the command takes one, give a table"
            )
        return read_rows(self.folder.rows)

    @cached_property
    def rows(self) -> Table:
        return self.stored_rows.table

    @cached_property
    def inherited(self) -> Lineage:
        """What the runs that this one started from have seen."""
        return read_lineage(self.folder.inherited)

    @cached_property
    def lineage(self) -> Lineage:
        """The same, with this run's own rows."""
        if self.manifest.packed:
            return self.inherited
        return self.inherited.followed_by(self.stored_rows)

    @cached_property
    def trained_labels(self) -> set[str]:
        return set(self.lineage.labels)

    @cached_property
    def unseen_rows(self) -> Table:
        """`rows`, but with each copy of a row that its line trained on marked `train`."""
        rows = zip(self.rows.records, self.stored_rows.identities, strict=True)
        records = tuple(
            replace(row, split=TRAIN)
            if row.split != TRAIN == self.lineage.split_of(row, identity)
            else row
            for row, identity in rows
        )
        return replace(self.rows, records=records)

    @cached_property
    def folds(self) -> Folds:
        return read_folds(self)

    @cached_property
    def scored_rows(self) -> Table:
        """`unseen_rows`, and as `val` any that were scored out of fold."""
        rows = zip(self.rows.records, self.stored_rows.identities, strict=True)
        return self.folds.added_to(self.unseen_rows, {row.image: x for row, x in rows})

    @cached_property
    def own_source(self) -> Source:
        """`source`, for the run's own rows alone, whose features may be stored."""
        return self.source.for_rows(self.model, self.rows)

    @cached_property
    def encoder(self) -> QuestionEncoder | None:
        return self.task.encoder_of(self.model, self.manifest.model.encoder)

    @cached_property
    def embedder(self) -> Any:
        """From pixels to their pooled features. It is kept, so that it compiles once."""
        from relvit_keras.models.pooling import Embedder
        from relvit_keras.models.wrapping import find_backbone

        if (backbone := self.backbone_of(self.model)) is None:
            raise InputError(
                f"the model in {self.folder.path} names no backbone, so it has no features to "
                "give. Train it with rk.train(..., backbone=...)"
            )
        return Embedder(self.model, find_backbone(self.model, backbone) or [])

    @cached_property
    def _with_features(self) -> Any:
        from relvit_keras.models.familiarity import WithFeatures

        return WithFeatures(self.model, self.embedder)

    def load_model(self) -> Any:
        """A copy of its own, as it was saved."""
        return load_saved(self)

    def backbone_of(self, model: Any) -> Any:
        """Of `model` or of `load_model`'s copy; None if the run knows of none."""
        from relvit_keras.models.wrapping import find_backbone, layer_at

        if (path := self.manifest.model.backbone_path) is None:
            path = find_backbone(model)
        try:
            return None if path is None else layer_at(model, path)
        except (IndexError, AttributeError) as error:
            raise InputError(f"{self.folder.manifest}: its model has no layer at {path}") from error

    def forward(self, batch: Mapping[str, NDArray[Any]]) -> NDArray[np.float64]:
        """The model's outputs, with no bias added."""
        return np.asarray(self._predicted(self.model, batch), float)

    def forward_with_features(self, batch: Mapping[str, NDArray[Any]]) -> tuple[Any, Any]:
        """The same, and the backbone's pooled output in that pass."""
        outputs, features = self._predicted(self._with_features, batch)
        return np.asarray(outputs, float), features

    def _predicted(self, model: Any, batch: Mapping[str, NDArray[Any]]) -> Any:
        from relvit_keras.models.wrapping import keys_for, pick, predict_rows

        if (names := tuple(batch)) not in self._input_keys:  # Finding them may trace the model.
            self._input_keys[names] = keys_for(self.model, batch)
        return predict_rows(model, pick(batch, self._input_keys[names]))

    def outputs(self, queries: Queries, title: str) -> prediction.Replies:
        """For a caller's queries, once those are checked."""
        if not self.task.accepts(queries):
            raise self.refusal()
        self.task.check_queries(self.encoder, queries)
        offsets = self.offsets()
        for row, outputs, is_unfamiliar in self._unbiased_replies(queries, title):
            outputs = outputs if offsets is None else outputs + offsets
            if self.rivals:
                outputs = scipy.special.log_softmax(outputs)[: len(self.labels)]
            yield row, outputs, is_unfamiliar

    def _unbiased_replies(self, queries: Queries, title: str) -> prediction.Replies:
        if not (known := familiar.read_familiarity(self)):
            yield from ((*x, False) for x in self.task.outputs(self, queries, self.source, title))
            return
        from keras import ops

        for part in image_batches(len(queries.images), title):
            batch = self.source.inputs(self.model, queries.images[part])
            outputs, features = self.forward_with_features(batch)
            verdicts = ops.convert_to_numpy(known.is_unfamiliar(features)).tolist()
            yield from zip(count(part.start), outputs, verdicts)

    def require_readable(self, image: ImageLike) -> None:
        self.source.require_readable(self.model, image)

    def require_unchanged(self, rows: Sequence[Record]) -> None:
        """Raise unless these of the run's own `rows` have the very images that it began with."""
        self.stored_rows.require_unchanged(rows, self.source)

    def offsets(self) -> NDArray[np.float64] | None:
        """What is added to each of the model's outputs, if `calibrate` has stored a bias by now."""
        return calibration.read_offsets(self)

    def biased(self, outputs: NDArray[Any]) -> NDArray[Any]:
        return outputs if (offsets := self.offsets()) is None else outputs + offsets

    def ranks(self, outputs: NDArray[Any]) -> NDArray[Any]:
        """In the order of the scores, across images too, but with no ties where those saturate.

        They take the place of `outputs`, (rows, labels), of which there may be billions.
        """
        if (offsets := self.offsets()) is not None:
            outputs += offsets
        if self.activation == "softmax":
            for row in outputs:
                row[:] = scipy.special.log_softmax(row.astype(float))
        return outputs

    def thresholds(self) -> Thresholds | None:
        """None for questions."""
        _ = self.model  # Opening it settles `model_sha256`.
        return calibration.read_thresholds(self) if self.task.has_thresholds else None

    def stored_scores(self) -> Any:
        """Those from the end of training; None if a bias or other labels have outdated them."""
        is_same = self.labels == self.manifest.labels and self.offsets() is None
        is_same = is_same and self.other_table is None
        return read_json(self.folder.metrics) if is_same and self.folder.metrics.exists() else None

    def with_labels(self, labels: Iterable[str] | None) -> "Run":
        """The run as it would be with an output for exactly these labels, known or new."""
        names = self.labels if labels is None else prediction.distinct_names(labels)
        if names == self.labels:
            return self
        if self._relabelled is None or self._relabelled.labels != names:
            other = Run(self.folder, self.custom_objects)
            other.model, other.rivals = relabelled(self, names)
            other.labels, other.model_sha256 = names, self.model_sha256
            self._relabelled = other
        return self._relabelled

    def on_table(self, table: str | os.PathLike[str], reading: Mapping[str, Any]) -> "Run":
        """The run, to report on this table in place of its own rows."""
        run = Run(self.folder, self.custom_objects)
        run.other_table = self._given_table(table, reading)
        return run

    def refusal(self, detail: str = "") -> InputError:
        """For a query or a table of another task."""
        return InputError(f"{self.folder.path} holds a model that {self.task.takes}{detail}")

    def _given_table(
        self, path: str | os.PathLike[str] | None, reading: Mapping[str, Any]
    ) -> Table | None:
        if (hints := Hints(**reading)) != NO_HINTS and not path:
            raise InputError("the options for reading a table need a table")
        return read_other_table(path, hints, self.manifest, self.labels) if path else None
