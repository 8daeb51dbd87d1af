"""A run's best labels for images, its answers to questions, and its features."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from unicodedata import normalize

import numpy as np
import scipy
from numpy.typing import NDArray

from relvit_keras.data.images import ImageLike
from relvit_keras.data.queries import Queries
from relvit_keras.data.tables.records import Table
from relvit_keras.errors import InputError, counted, require_positive, some_of
from relvit_keras.metrics.thresholds import Thresholds
from relvit_keras.progress import progress
from relvit_keras.tasks.sources import image_batches

if TYPE_CHECKING:
    from relvit_keras.runs.onnx_export import OnnxExport
    from relvit_keras.runs.run import Run


Result = dict[str, Any]
# In any order: each row's place, what `as_scores` takes, and whether its image is unfamiliar.
Replies = Iterable[tuple[int, NDArray[Any], bool]]
_Found = TypeVar("_Found")


class Predicts(Protocol):
    """What `predict` needs of a `Run`, or of an export that stands in for one."""

    labels: list[str]

    @property
    def activation(self) -> str: ...

    def outputs(self, queries: Queries, title: str) -> Replies: ...

    def thresholds(self) -> Thresholds | None: ...

    def require_readable(self, image: ImageLike) -> None: ...


def predict(
    run: Predicts,
    parts: Iterable[Queries],
    top: int,
    skip_bad_images: bool = False,
    total: int | None = None,
) -> Iterator[list[Result]]:
    """Each part's results as `Run.predict` returns them, as soon as they are known."""
    require_positive(top=top)

    def results(queries: Queries, title: str) -> list[Result]:
        found = queries.blank_results()
        for row, outputs, is_unfamiliar in run.outputs(queries, title):
            found[row] |= _result(run, outputs, top, thresholds, is_unfamiliar)
        return found

    thresholds = run.thresholds()
    return _each_part(run, parts, results, "Predicting", skip_bad_images, total)


def distinct_names(labels: Iterable[str]) -> list[str]:
    given = [labels] if isinstance(labels, str) else list(labels)
    names = [normalize("NFC", str(label).strip()) for label in given]
    if isinstance(labels, str) or not all(names) or not 0 < len(set(names)) == len(names):
        raise InputError(f"labels must be a list of distinct names; got {labels!r:.200}")
    return names


def as_scores(outputs: NDArray[Any], activation: str) -> NDArray[Any]:
    """From 0 to 1."""
    if activation == "softmax":
        return scipy.special.softmax(outputs, axis=-1)
    if activation == "exp":
        return np.exp(outputs)
    return scipy.special.expit(outputs) if activation == "sigmoid" else outputs


def table_queries(run: "Run | OnnxExport", table: Table) -> Queries:
    if not run.task.accepts_unlabelled(table):
        raise run.refusal(f", and {table.source} has no such column")
    return run.task.queries(table.records)


def embed(
    run: "Run",
    parts: Iterable[Queries],
    skip_bad_images: bool = False,
    total: int | None = None,
) -> tuple[NDArray[np.float32], list[str | int]]:
    """The features, (images, C), and the name of each row's image."""
    from keras import ops

    from relvit_keras.models.pooling import embed_regions
    from relvit_keras.models.wrapping import predict_rows

    def of_batch(images: Any) -> Any:
        if run.source.has_pixels:
            return predict_rows(run.embedder, run.source.pixels(images))
        regions = run.source.inputs(run.model, images)["features"]
        return ops.convert_to_numpy(embed_regions(ops.convert_to_tensor(regions)))

    def features(queries: Queries, title: str) -> tuple[list[Any], Sequence[str | int]]:
        parts = image_batches(len(queries.images), title)
        return [of_batch(queries.images[part]) for part in parts], queries.names

    batches: list[Any] = []
    names: list[str | int] = []
    for some, named in _each_part(run, parts, features, "Embedding", skip_bad_images, total):
        batches += some
        names += named
    return np.concatenate(batches or [np.empty((0, 0))], dtype=np.float32), names


def _result(
    run: Predicts, outputs: NDArray[Any], top: int, thresholds: Thresholds | None, unfamiliar: bool
) -> Result:
    labels, scores = run.labels, as_scores(outputs, run.activation)
    best = np.argsort(-outputs, kind="stable")[:top]
    result: Result = {
        "predictions": [{"label": labels[i], "score": float(scores[i])} for i in best]
    }
    if thresholds:
        result["present"] = [] if unfamiliar else list(compress(labels, thresholds.present(scores)))
        result["unfamiliar"] = unfamiliar
    return result


def _each_part(
    run: Predicts,
    parts: Iterable[Queries],
    work: Callable[[Queries, str], _Found],
    title: str,
    skip_bad_images: bool,
    total: int | None,
) -> Iterator[_Found]:
    """`work` takes a part, and a title for its own progress if that part is all there is."""
    faults: dict[str | int, str] = {}
    with progress(None, title, total) as bar:
        for queries in parts:
            inner_title = title if len(queries.names) == total else ""
            try:
                found = work(queries, inner_title)
            except InputError:  # Looking for bad images beforehand would decode each twice.
                if not (skip_bad_images and (bad := _faults(run, queries))):
                    raise
                faults |= bad
                good = [row for row, name in enumerate(queries.names) if name not in bad]
                found = work(queries.take(good), inner_title)
            bar.update(len(queries.names))
            yield found
    by_cause = defaultdict(list)
    for name, fault in faults.items():
        by_cause[fault.removeprefix(f"{name}: ")].append(str(name))
    for cause, names in by_cause.items():
        message = f"passed over {counted(len(names), 'image')} ({some_of(names, 20)}): {cause}"
        warnings.warn(message, stacklevel=3)


def _faults(run: Predicts, queries: Queries) -> dict[str | int, str]:
    faults = {}
    for name, image in dict(zip(queries.names, queries.images, strict=True)).items():
        try:
            run.require_readable(image)
        except InputError as error:
            faults[name] = str(error)
    return faults
