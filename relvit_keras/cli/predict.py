"""The commands that take many images, `predict` and `embed`."""

import os
from argparse import Namespace
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from relvit_keras.cli import spreadsheet, text
from relvit_keras.cli.arguments import reading_options
from relvit_keras.cli.startup import keep_torch_out_of_spacy
from relvit_keras.cli.text import Outcome
from relvit_keras.data.images import decode_file
from relvit_keras.data.queries import make_queries
from relvit_keras.data.tables.sheets import Hints
from relvit_keras.errors import InputError, counted, require_positive
from relvit_keras.files import replacing, write_json
from relvit_keras.runs import prediction
from relvit_keras.runs.onnx_export import OnnxExport, find_export
from relvit_keras.runs.run import Run, load_run
from relvit_keras.runs.tables import read_other_table
from relvit_keras.tasks.questions import require_whole_rows

_SKIP_HINT = "To pass over such images, add --skip-bad-images"


def predict(arguments: Namespace) -> Outcome:
    if bool(arguments.images) == bool(arguments.table):
        raise InputError("give either images or --table")
    if arguments.table and arguments.question is not None:
        raise InputError("with --table, the questions come from its 'question' column")
    if arguments.csv:
        _require_replaceable(arguments.csv, arguments.table)
    run, skips = _open(arguments.run, arguments.parser), arguments.skip_bad_images
    hints = Hints(**reading_options(arguments))
    if arguments.table:
        manifest = run.manifest if isinstance(run, Run) else None
        table = read_other_table(arguments.table, hints, manifest, need_labels=False)
        queries = prediction.table_queries(run, table)
        if not skips:
            run.source.require(table, table.records)
    else:
        queries = make_queries(arguments.images, arguments.question)
        _require_found(run, queries.names, skips)
    require_positive(top=arguments.top)
    if not run.task.accepts(queries):
        raise run.refusal()
    run = run.with_labels(arguments.labels)
    if arguments.table:
        require_whole_rows(run.encoder, table.source, table.records)
    parts = prediction.predict(run, queries.parts(), arguments.top, skips, len(queries.names))
    if not (arguments.csv or arguments.json):
        return Outcome(None, map(text.predictions, filter(None, parts)))
    results = chain.from_iterable(parts)
    kept = list(results) if arguments.json else None
    count = spreadsheet.write_predictions(arguments.csv, kept or results) if arguments.csv else 0
    return Outcome(kept, f"Wrote {counted(count, 'row')} to {arguments.csv}")


def embed(arguments: Namespace) -> Outcome:
    out, skips = arguments.out, arguments.skip_bad_images
    if out.suffix != ".npy":
        raise InputError(f"{out}: the features are a NumPy array; end its name with .npy")
    if find_export(Path(arguments.run)):
        raise InputError(f"{arguments.run} is an export, and embed needs a run. Give its run")
    run, queries = load_run(arguments.run), make_queries(arguments.images)
    _require_found(run, queries.names, skips)
    out.parent.mkdir(parents=True, exist_ok=True)
    features, names = prediction.embed(run, queries.parts(), skips, len(queries.names))
    if not names:
        raise InputError("none of the images could be read")
    with replacing(out) as partial:
        np.save(partial, features)
    write_json(index := out.with_suffix(".images.json"), names)
    return Outcome(
        {"path": str(out), "shape": features.shape, "images": names},
        f"Wrote features of shape {features.shape} to {out}, and each row's image to {index}",
    )


def _open(path: str, parser: str | None) -> Run | OnnxExport:
    if not (file := find_export(Path(path))):
        if parser:
            raise InputError("--parser is for an ONNX export; a run uses its own parser")
        return load_run(path)
    export = OnnxExport(file, parser)
    if export.encoder and export.encoder.num_layers:
        keep_torch_out_of_spacy()
    return export


def _require_found(run: Run | OnnxExport, names: Sequence[str | int], skips: bool) -> None:
    """A mistyped path should not wait for the images before it."""
    if run.source.has_pixels and not skips:
        missing = [name for name in names if not os.path.exists(name)]
        if missing:
            others = len(missing) - 1
            more = f" (likewise {counted(others, 'more image')})" if others else ""
            raise InputError(f"{missing[0]}: No such file or directory{more}", hint=_SKIP_HINT)
        decode_file(str(names[0]))  # Nor should a broken one wait for the backend.


def _require_replaceable(path: Path, table: str | None) -> None:
    if table and path.exists() and os.path.exists(table) and path.samefile(table):
        raise InputError(f"{path} is the table that is being read. Name another file")
    spreadsheet.require_replaceable(path, "predictions")
