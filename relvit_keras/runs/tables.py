"""Reading a table for a run, in the way that the run read its own. This loads no backend."""

import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from relvit_keras.data.tables.locating import walk
from relvit_keras.data.tables.reading import read_table, with_val_rows
from relvit_keras.data.tables.records import Record, Table
from relvit_keras.data.tables.sheets import Hints
from relvit_keras.errors import InputError
from relvit_keras.runs.folder import Manifest, RunFolder
from relvit_keras.runs.migrate import TABLE_RULES
from relvit_keras.runs.rows import read_rows
from relvit_keras.tasks.sources import source_of

_log = logging.getLogger(__name__)
PATHS = ("images", "val", "test")


def read_other_table(
    path: str | os.PathLike[str],
    hints: Hints,
    run: Manifest | None,
    labels: Sequence[str] = (),
    need_labels: bool = True,
) -> Table:
    """One that is given to a trained run. Its rows have a split only where it names one."""
    table = _read(path, hints, run, default_split="", need_labels=need_labels, known=labels)
    for note in table.notes:
        warnings.warn(f"{table.source}: {note}", stacklevel=4)
    return table


def read_training_table(
    path: str | os.PathLike[str], reading: Mapping[str, Any], seed: int, resumed: Path | None
) -> Table:
    """`resumed` is the folder of any run that is to go on."""
    hints, folder = Hints(**reading), resumed and RunFolder(resumed)
    begun = folder.read_manifest() if folder and folder.has_progress else None
    if not (folder and begun) or begun.table_rules == TABLE_RULES:
        return with_val_rows(_read(path, hints, begun), seed=seed)

    # A run that began under other rules needs its table only to find images that have moved.
    stored, source = read_rows(folder.rows), source_of(begun.settings)
    try:
        table = with_val_rows(_read(path, hints, begun), seed=seed)
    except InputError as error:
        _log.warning(
            f"{resumed} goes on with its own rows. A new run would be refused: {error.problems[0]}"
        )
        table = replace(stored.table, source=Path(os.path.abspath(path)))
    lacking = set(stored.identities).difference(source.found(table).values())
    if lacking and not lacking <= set(source.found(stored.table).values()):
        nearby = [Record(image, (), (), "") for image in _images_near(table.source, hints)]
        return stored.found_in(replace(table, records=(*table.records, *nearby)), source)
    return table


def _images_near(path: Path, hints: Hints) -> list[str]:
    """Those that a table names, whatever its labels, and all that are under its folder."""
    images = list(map(str, walk(path if path.is_dir() else path.parent).images))
    with suppress(InputError):
        images += [row.image for row in read_table(path, hints, need_labels=False).records]
    return images


def _read(path: str | os.PathLike[str], hints: Hints, run: Manifest | None, **how: Any) -> Table:
    """All that a run remembers holds for its own table. For another, only what fits does."""
    recalled = run.reading if run else {}
    if run and os.path.realpath(os.path.expanduser(path)) == os.path.realpath(run.table):
        still = {name: x for name, x in recalled.items() if name not in PATHS or os.path.exists(x)}
        hints, recalled = Hints(**still | hints.given), {}
    return read_table(path, hints, recalled=recalled, **how)
