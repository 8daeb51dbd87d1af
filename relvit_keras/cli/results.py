"""The commands that take a run and many images: `predict` and `embed`."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from itertools import chain

import numpy as np

from relvit_keras.cli import text
from relvit_keras.cli.arguments import reading_options
from relvit_keras.cli.outcome import Outcome
from relvit_keras.cli.spreadsheet import require_replaceable, write_predictions
from relvit_keras.data.images.decoding import decode_file
from relvit_keras.data.images.queries import make_queries
from relvit_keras.data.tables.hints import Hints
from relvit_keras.errors import InputError, counted, require_positive
from relvit_keras.runs import prediction
from relvit_keras.runs.contents import Contents
from relvit_keras.runs.evaluation import read_other_table
from relvit_keras.runs.replay.keeping import can_replay, find_program, keep_program
from relvit_keras.runs.run import contents_of, load_run
from relvit_keras.writing import replacing, write_json

_SKIP_HINT = "To pass over such images, add --skip-bad-images"
_FEW_IMAGES = 16


def predict(arguments: Namespace) -> Outcome:
    if bool(arguments.images) == bool(arguments.table):
        raise InputError("give either images or --table")
    if arguments.table and arguments.question is not None:
        raise InputError("with --table, the questions come from its 'question' column")
    if arguments.csv:
        require_replaceable(arguments.csv, arguments.table)
    contents, skips = contents_of(load_run(arguments.run)), arguments.skip_bad_images
    hints = Hints(**reading_options(arguments))
    if arguments.table:
        table = read_other_table(arguments.table, hints, need_labels=False)
        queries = prediction.table_queries(contents, table)
        if not skips:
            contents.source.require(table, table.records)
    else:
        queries = make_queries(arguments.images, arguments.question)
        _require_found(contents, queries.names, skips)
    require_positive(top=arguments.top)
    if not contents.task.accepts(queries):
        raise contents.refusal()
    if arguments.labels is None and len(queries.names) <= _FEW_IMAGES:
        _start_sooner(contents)
    contents = contents.with_labels(arguments.labels)
    parts = prediction.predict(contents, queries.parts(), arguments.top, skips, len(queries.names))
    if not (arguments.csv or arguments.json):
        return Outcome(None, map(text.predictions, filter(None, parts)))
    results = chain.from_iterable(parts)
    kept = list(results) if arguments.json else None
    count = write_predictions(arguments.csv, kept or results) if arguments.csv else 0
    return Outcome(kept, f"Wrote {counted(count, 'row')} to {arguments.csv}")


def embed(arguments: Namespace) -> Outcome:
    out, skips = arguments.out, arguments.skip_bad_images
    if out.suffix != ".npy":
        raise InputError(f"{out}: the features are a NumPy array; end its name with .npy")
    contents, queries = contents_of(load_run(arguments.run)), make_queries(arguments.images)
    _require_found(contents, queries.names, skips)
    out.parent.mkdir(parents=True, exist_ok=True)
    features, names = prediction.embed(contents, queries.parts(), skips, len(queries.names))
    if not names:
        raise InputError("none of the images could be read")
    with replacing(out) as partial:
        np.save(partial, features)
    write_json(index := out.with_suffix(".images.json"), names)
    return Outcome(
        {"path": str(out), "shape": features.shape, "images": names},
        f"Wrote features of shape {features.shape} to {out}, and each row's image to {index}",
    )


def _start_sooner(contents: Contents) -> None:
    """Loading TensorFlow takes far longer than a few images do, so a second call goes without."""
    is_ahead = os.environ["KERAS_BACKEND"] == "tensorflow" and "keras" not in sys.modules
    if not (is_ahead and can_replay(contents)):
        return
    if (program := find_program(contents)) is None:
        keep_program(contents)
    elif program.steps:
        contents.replay = program


def _require_found(contents: Contents, names: Sequence[str | int], skips: bool) -> None:
    """A mistyped path should not wait for the images before it."""
    if contents.source.has_pixels and not skips:
        missing = [name for name in names if not os.path.exists(name)]
        if missing:
            more = f" (likewise {counted(len(missing) - 1, 'more image')})" * (len(missing) > 1)
            raise InputError(f"{missing[0]}: No such file or directory{more}", hint=_SKIP_HINT)
        decode_file(str(names[0]))  # Nor should a broken one wait for the backend.
