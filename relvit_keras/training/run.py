"""A trained run: its model, predictions and scores."""

import os
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.special import expit

from relvit_keras.data.checks import require_images
from relvit_keras.data.images import ImageLike, prepare_image
from relvit_keras.data.records import TEST, TRAIN, Table, multi_hot
from relvit_keras.data.table import read_table
from relvit_keras.errors import InputError, require_positive
from relvit_keras.metrics.exact import summarize
from relvit_keras.progress import progress
from relvit_keras.training.folder import RunFolder, digest, write_json
from relvit_keras.training.settings import Settings

if TYPE_CHECKING:
    import keras

_BATCH_SIZE = 32


def load_run(folder: str | os.PathLike[str]) -> "Run":
    """Open a run folder, on any backend."""
    return Run(folder)


class Run:
    """A run folder, opened by `load_run`.

    Attributes:
        settings: The run's `Settings`, with its defaults filled in.
        labels: The label of each of the model's outputs.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = RunFolder(Path(folder))
        manifest = self._folder.read_manifest()
        self.settings = Settings(**manifest["settings"])
        self.labels: list[str] = manifest["labels"]
        if not self._folder.model.exists():
            raise InputError(f"{folder} has no model yet: its first epoch did not finish")

    @cached_property
    def model(self) -> "keras.Model":
        """The task model from the epoch that did best on the validation rows."""
        from relvit_keras.saving import load_model

        return load_model(self._folder.model)

    def predict(
        self, images: Iterable[ImageLike] | ImageLike, questions: None = None, *, top: int = 5
    ) -> list[dict[str, Any]]:
        """The `top` labels of each image, best first, with scores from 0 to 1.

        Args:
            images: Paths, Pillow images, or arrays of pixels from 0 to 255; or just one.
            questions: Must be None: a classifier takes none.
            top: How many labels, at most.

        Returns:
            `[{"image": ..., "predictions": [{"label": ..., "score": ...}, ...]}, ...]`, where
            `"image"` is the path, or else the image's place in `images`.
        """
        if questions is not None:
            raise InputError(f"{self._folder.path} holds a classifier, which takes no questions")
        require_positive(top=top)
        items = _as_list(images)
        return [
            {
                "image": os.fspath(image) if isinstance(image, str | os.PathLike) else place,
                "predictions": [
                    {"label": self.labels[index], "score": float(expit(logits[index]))}
                    for index in np.argsort(-logits, kind="stable")[:top]
                ],
            }
            for place, (image, logits) in enumerate(zip(items, self._logits(items), strict=True))
        ]

    def evaluate(self, table: str | os.PathLike[str] | None = None) -> dict[str, dict[str, Any]]:
        """Score each split apart, leaving out `train` unless there is no other.

        Args:
            table: By default the run's own rows. In another table, a row with no split is
                `test`, unless the run knows its image.

        Returns:
            For each split: `map`, its `protocol`, the `chance` level, the number of `rows`,
            the AP `per_class`, the classes with `no_positives`, and the table's
            `unknown_labels`, for which the model has no output.
        """
        rows = read_table(table or self._folder.rows, default_split="")
        require_images(rows, [row for row in rows.records if table or row.split != TRAIN])
        if table:
            rows = self._with_own_splits(rows)
        splits = [split for split in rows.splits if split != TRAIN] or [TRAIN]

        results = {}
        for split in splits:
            records = rows.rows(split)
            logits = self._logits([record.image for record in records], f"Scoring {split}")
            unknown = {label for record in records for label in record.labels} - set(self.labels)
            results[split] = summarize(multi_hot(records, self.labels), logits, self.labels)
            results[split]["unknown_labels"] = sorted(unknown)
        return results

    def record_metrics(self) -> dict[str, dict[str, Any]]:
        """`evaluate` the run's own rows, and keep the result in its `metrics.json`."""
        results = self.evaluate()
        write_json(self._folder.metrics, results)
        return results

    def _with_own_splits(self, table: Table) -> Table:
        """Put each row that is `train` or has no split where this run had its image."""
        known = self._folder.splits_by_digest()
        records, trained_on = [], 0
        for row in table.records:
            own = known.get(digest(row.image))
            split = (own or row.split or TEST) if row.split in ("", TRAIN) else row.split
            trained_on += own == TRAIN != split
            records.append(replace(row, split=split))
        if trained_on:
            message = f"{table.source}: the run trained on {trained_on} of its held-out images"
            warnings.warn(message, stacklevel=3)
        return Table(table.source, tuple(records))

    def _logits(self, images: Sequence[ImageLike], title: str = "Predicting") -> NDArray[Any]:
        prepare = partial(
            prepare_image, size=self.settings.image_size, framing=self.settings.framing
        )
        logits = np.empty((len(images), len(self.labels)))
        with ThreadPoolExecutor() as pool:
            for start in progress(range(0, len(images), _BATCH_SIZE), title):
                part = slice(start, start + _BATCH_SIZE)
                pixels = np.stack(list(pool.map(prepare, images[part])))
                logits[part] = self.model.predict_on_batch(pixels)
        return logits


def _as_list(images: Any) -> list[ImageLike]:
    is_one = isinstance(images, str | os.PathLike | Image.Image) or (
        isinstance(images, np.ndarray) and images.dtype.kind in "uif" and images.ndim < 4
    )
    return [images] if is_one else list(images)
