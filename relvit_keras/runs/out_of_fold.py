"""`out_of_fold.safetensors`: the validation rows of a run that was fitted to all of its rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.data.tables.records import TRAIN, OutOfFold, Table
from relvit_keras.errors import InputError
from relvit_keras.files import read_arrays

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run


@dataclass(frozen=True)
class Folds:
    """`outputs` has each training image's, by its identity. With no fields, there are no folds."""

    count: int = 0
    outputs: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    def added_to(self, table: Table, identities: Mapping[str, str]) -> Table:
        """If `table` has all of those images and no `val` rows, they are its `val` rows too."""
        rows = [(row, identities.get(row.image, "")) for row in table.records if row.split == TRAIN]
        if table.val_split or not self.outputs.keys() <= {identity for _, identity in rows}:
            return table
        known = ((row, self.outputs[key]) for row, key in rows if key in self.outputs)
        val = [OutOfFold.of(row, outputs) for row, outputs in known if not np.isnan(outputs[0])]
        return replace(table, records=(*table.records, *val))


def read_folds(run: "Run") -> Folds:
    if (run.settings.folds or 0) < 2 or run.manifest.packed:
        return Folds()
    stored, (table, identities) = read_arrays(run.folder.out_of_fold), run.stored_rows
    trained = [x for row, x in zip(table.records, identities, strict=True) if row.split == TRAIN]
    shapes = {"folds": (1,), "outputs": (len(trained), len(run.manifest.labels))}
    if {name: array.shape for name, array in stored.items()} != shapes:
        raise InputError(f"{run.folder.out_of_fold}: it is not of this run's rows and labels")
    return Folds(int(stored["folds"][0]), dict(zip(trained, stored["outputs"], strict=True)))
