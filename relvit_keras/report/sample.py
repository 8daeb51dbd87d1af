"""Some of a run's held-out rows, or of another table's, and what its model makes of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from relvit_keras.data.tables.records import TEST, TRAIN, Record
from relvit_keras.errors import InputError
from relvit_keras.metrics.cosine import unit_length
from relvit_keras.runs.evaluation import evaluate, with_own_splits
from relvit_keras.runs.prediction import as_scores
from relvit_keras.runs.run import Run

_ROWS, _BATCH = 512, 32
_ROUNDING = 1e-5
_samples: WeakKeyDictionary[Run, "Sample"] = WeakKeyDictionary()


class NotApplicable(InputError):
    """This kind of run has nothing for a plot to show."""


def sample_of(run: Run) -> "Sample":
    """One for each run, so that its plots share the work."""
    if run not in _samples:
        _samples[run] = Sample(run)
    return _samples[run]


class Sample:
    def __init__(self, run: Run) -> None:
        self._run, other = run, run.other_table
        self.table = table = with_own_splits(run, other, TEST).table if other else run.scored_rows
        rows = [row for row in table.records if row.split != TRAIN] or list(table.records)
        self.rows = [rows[i] for i in np.random.default_rng(0).permutation(len(rows))[:_ROWS]]
        if not other:
            run.require_unchanged(self.rows)

    @cached_property
    def has_tokens(self) -> bool:
        return self._run.source.has_pixels and self._run.backbone_of(self._run.model) is not None

    def pixels(self, rows: Sequence[Record]) -> NDArray[np.float32]:
        if not self._run.source.has_pixels:
            raise NotApplicable("this run reads region features, and has no pixels")
        return self._run.source.pixels([row.image for row in rows])

    def tokens(self, rows: Sequence[Record]) -> NDArray[np.float32]:
        """The backbone's, (rows, N, C)."""
        from keras import ops

        pixels = self.pixels(rows)
        if not self.has_tokens:
            raise NotApplicable("this run's model names no backbone")
        backbone = self._run.backbone_of(self._run.model)
        call = getattr(backbone, "predict_on_batch", lambda x: backbone(ops.convert_to_tensor(x)))
        tokens = np.asarray(ops.convert_to_numpy(call(pixels)), np.float32)
        return tokens.reshape(len(rows), -1, tokens.shape[-1])

    @cached_property
    def label_scores(self) -> NDArray[Any]:
        """(rows, labels), from 0 to 1."""
        run = self._run
        source = run.source if run.other_table else run.own_source
        outputs = run.task.all_outputs(run, self.rows, source, "Predicting")
        return as_scores(run.biased(outputs), run.activation)

    @cached_property
    def concepts(self) -> dict[str, set[str]]:
        """Each image's, from all of its rows. In a run that has none, the answers stand in."""
        wanted = {row.image for row in self.rows}
        found: dict[str, set[str]] = defaultdict(set)
        table = self._run.rows
        own = tuple(replace(row, split=TRAIN) for row in self.table.records if row.image in wanted)
        parser = self._run.settings.parser
        rows = self._run.task.concepts_of_rows(table, replace(table, records=own), parser).records
        has_concepts = any(row.concepts for row in rows)
        for row in rows:
            found[row.image].update(row.concepts if has_concepts else row.labels)
        return dict(found)

    @cached_property
    def scores(self) -> dict[str, dict[str, Any]]:
        """Over all held-out rows."""
        return evaluate(self._run, self._run.other_table)

    @cached_property
    def images(self) -> list[Record]:
        """One row for each image."""
        return list({row.image: row for row in self.rows}.values())

    @cached_property
    def features(self) -> NDArray[np.float32]:
        """Of `images`: max-pooled as for the global loss, centred, and of length 1 or 0."""
        starts = range(0, len(self.images), _BATCH)
        pooled = np.concatenate([self.tokens(self.images[i : i + _BATCH]).max(1) for i in starts])
        centred = pooled - pooled.mean(axis=0, dtype=np.float64).astype(np.float32)
        # Identical images leave only rounding, which has no direction, and crashes the t-SNE.
        differs = np.abs(centred).max(axis=1, keepdims=True) > _ROUNDING * np.abs(pooled).max()
        return unit_length(np.where(differs, centred, 0))
