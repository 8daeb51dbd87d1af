"""HICO (Chao et al., ICCV 2015): 600 interactions between people and objects."""

import io
import json
import os
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from relvit_keras.choices import HICO_PROTOCOLS
from relvit_keras.data.downloads import Download, PathLike, absolute, look_for
from relvit_keras.data.tables.records import TEST, TRAIN, Record
from relvit_keras.datasets.benchmark import Benchmark, with_validation
from relvit_keras.datasets.scorer import Predicting, Scorer, Scores, chosen
from relvit_keras.errors import InputError, require_choice
from relvit_keras.files import replacing

CLASSES = 600
PRESENT, AMBIGUOUS = 1, 0  # In anno.mat, where -1 is absent and NaN unchecked.
TEST_JSON = "instances_test2015.json"
HICO = Download("hico_20160224_det.tar.gz", "https://umich-ywchao-hico.github.io/")
HICODET = Download(TEST_JSON, "https://github.com/fredzzhang/hicodet")

# Each split's unseen classes, and RelViT's count of its training images.
_SPLITS = {
    "original": (None, 38_118),
    "systematic-easy": ("unseen_easy", 37_820),
    "systematic-hard": ("unseen_hard", 9_903),
}
_CONCEPTS = {"class": slice(None), "verb": slice(1), "object": slice(1, None)}
_Array = NDArray[Any]


class Marks(NamedTuple):
    """One half of the annotations. `values` is (images, 600), and `labels` names its columns."""

    images: list[str]
    values: NDArray[np.float64]
    labels: list[str]


class _Boxes(msgspec.Struct):
    hoi: list[Annotated[int, msgspec.Meta(ge=0, lt=CLASSES)]]


class _Instances(msgspec.Struct):
    annotation: list[_Boxes]
    filenames: list[str]
    verbs: list[str]
    objects: list[str]
    correspondence: list[tuple[int, int, int]]


def load_hico(
    folder: PathLike,
    split: str = "original",
    concepts: str = "class",
    *,
    val_share: float = 0.0,
    seed: int = 0,
) -> Benchmark:
    """Read HICO's `train` and `test` rows, with `verb:object` labels in the benchmark's order.

    Args:
        folder: Holds `anno.mat` and `images/`.
        split: `"original"`; or `"systematic-easy"` or `"systematic-hard"`, which leave out every
            training image that shows one of 120 unseen classes.
        concepts: What RelViT uses as a label's concept: its `"class"`, `"verb"` or `"object"`.
        val_share: The fraction of training images to hold out as `val`.
        seed: The random seed that picks those images.
    """
    require_choice("split", split, list(_SPLITS))
    require_choice("concepts", concepts, list(_CONCEPTS))
    path = HICO.find(folder, "anno.mat")
    halves = read_mat(path)
    labels = halves[TRAIN].labels
    unseen, published = _SPLITS[split]
    left_out = set(class_lists()[unseen] if unseen else ())

    records = []
    for half, marks in halves.items():
        for name, values in zip(marks.images, marks.values, strict=True):
            classes = np.flatnonzero(values == PRESENT).tolist()
            if half == TRAIN and left_out.intersection(classes):
                continue
            names = tuple(sorted(labels[index] for index in classes))
            guides = {":".join(label.split(":")[_CONCEPTS[concepts]]) for label in names}
            image = str(path.parent / "images" / f"{half}2015" / name)
            # A concept that only the test rows have would take a queue, and never fill it.
            records.append(
                Record(image, names, tuple(sorted(guides)) * (half == TRAIN), half, id=name)
            )
    return Benchmark(
        absolute(folder),
        with_validation(records, val_share, seed, by_class=True),
        outputs=tuple(labels),
        scorer="hico",
        annotations={TEST: path},
        published={TRAIN: published, TEST: 9_658},
        _images=HICO,
    )


@cache
def class_lists() -> dict[str, list[int]]:
    """The `rare`, `unseen_easy` and `unseen_hard` classes, from 0. The file credits each list."""
    lists = json.loads(resources.files(__package__).joinpath("hico_classes.json").read_bytes())
    return {name: entry["classes"] for name, entry in lists.items()}


def read_mat(path: Path) -> dict[str, Marks]:
    """The `train` and `test` halves of `anno.mat`."""
    from scipy.io import loadmat  # Late, as `relvit --help` imports this module.

    file = io.BytesIO(HICO.read(path))
    try:
        content = loadmat(file, squeeze_me=True)
        labels = [f"{action['vname']}:{action['nname']}" for action in content["list_action"]]
        halves = {
            half: Marks(
                list(map(str, np.atleast_1d(content[f"list_{half}"]))),
                np.atleast_2d(content[f"anno_{half}"].T),
                labels,
            )
            for half in (TRAIN, TEST)
        }
    except KeyError as error:
        raise HICO.fault(path, f"not anno.mat, as it has no {error}") from error
    except Exception as error:  # SciPy's reader fails in many ways on another kind of file.
        raise HICO.fault(path, f"not a whole anno.mat ({error})") from error
    if len(set(labels)) != CLASSES:
        raise HICO.fault(path, f"it names {len(set(labels))} classes, and not {CLASSES}")
    for half, marks in halves.items():
        if marks.values.T.shape != (shape := (CLASSES, len(marks.images))):
            raise HICO.fault(path, f"anno_{half} is of shape {marks.values.T.shape}, not {shape}")
    return halves


def read_instances(path: Path) -> Marks:
    """HICO-DET's boxes as marks: a class is present where it has a box, and else absent."""
    content = HICODET.decode(path, _Instances)
    values = np.full((len(content.filenames), CLASSES), -1.0)
    try:
        for row, boxes in zip(values, content.annotation, strict=True):
            row[boxes.hoi] = PRESENT
        labels = [
            f"{content.verbs[verb]}:{content.objects[thing]}"
            for _, thing, verb in sorted(content.correspondence)
        ]
    except (IndexError, ValueError) as error:
        raise HICODET.fault(path, f"its lists don't agree ({error})") from error
    return Marks(content.filenames, values, labels)


def score_hico(
    annotations: PathLike,
    predictions: PathLike | ArrayLike,
    protocol: str | None = None,
    *,
    details: bool = False,
    ids: Collection[str] | None = None,
) -> dict[str, Any]:
    """Score predictions on HICO's test images.

    The result has `map`, `map_rare`, `map_unseen_easy` and `map_unseen_hard`, in percent.

    The protocols differ by some three points on the same predictions: `docs/reproducing.md` has
    their rules. A class with no positive among the images is left out of each mean.

    Args:
        annotations: `anno.mat` for `"official"`, and `instances_test2015.json` for the other two.
        predictions: (test images, 600) scores in the annotations' order, or a `.npy` file of them.
        protocol: `"official"`, `"relvit"` or `"sklearn"`. By default the first that suits the file.
        details: Add `map_non_rare`, `map_seen_easy` and `map_seen_hard`; and for `"official"`, all
            of these again under `known_object`.
        ids: The predictions are for these images only, by file name and in this order.
    """
    protocol = choose_protocol(annotations, protocol)
    path, is_official = Path(annotations), protocol == "official"
    marks = read_mat(path)[TEST] if is_official else read_instances(path)
    places = {name: place for place, name in enumerate(marks.images)}
    values = marks.values[[places[name] for name in chosen(places, ids, path)]]
    scores = _scores(predictions, len(values))
    if not is_official:
        has_boxes = (values == PRESENT).any(axis=1)
        values, scores = values[has_boxes], scores[has_boxes]

    result = _means(_each_class(_AREAS[protocol], values, scores), details)
    if details and is_official:
        # Unchecked is NaN, or -2 in the anno_iccv.mat that the benchmark's code derives.
        unchecked_last = np.where(np.abs(values) == 1, scores, -np.inf)
        result["known_object"] = _means(_each_class(_eleven_points, values, unchecked_last), True)
    return result


def choose_protocol(annotations: PathLike, protocol: str | None) -> str:
    is_mat = ".mat" in Path(annotations).suffixes
    protocol = protocol or ("official" if is_mat else "relvit")
    require_choice("the protocol", protocol, HICO_PROTOCOLS)
    if is_mat != (protocol == "official"):
        name, source = (TEST_JSON, HICODET) if is_mat else ("anno.mat", HICO)
        raise InputError(f"{annotations}: the {protocol} protocol needs {name}, from {source.site}")
    return protocol


def _curve(truth: _Array, scores: _Array) -> tuple[_Array, _Array]:
    """The positives found, and the precision, after each image. Ties keep their order.

    scikit-learn's curve takes tied images in one step, which neither benchmark's own code does.
    """
    found = truth[np.argsort(-scores, kind="stable")].cumsum()
    return found, found / np.arange(1, len(found) + 1)


def _eleven_points(truth: _Array, scores: _Array) -> float:
    """The mean of the best precision at or past each tenth of recall."""
    found, precision = _curve(truth, scores)
    return float(np.mean([precision[10 * found >= n * found[-1]].max() for n in range(11)]))


def _trapezoids(truth: _Array, scores: _Array) -> float:
    """From a precision of 1 at no recall, up to but without the last positive."""
    found, precision = _curve(truth, scores)
    early = found < found[-1]
    return float(np.trapezoid(np.r_[1, precision[early]], np.r_[0, found[early] / found[-1]]))


def _steps(truth: _Array, scores: _Array) -> float:
    from sklearn.metrics import average_precision_score

    return float(average_precision_score(truth, scores))


_AREAS = {"official": _eleven_points, "relvit": _trapezoids, "sklearn": _steps}


def _each_class(area: Callable[[_Array, _Array], float], values: _Array, scores: _Array) -> _Array:
    precisions = np.full(CLASSES, np.nan)
    for index in np.flatnonzero((values == PRESENT).any(axis=0)):
        clear = values[:, index] != AMBIGUOUS
        precisions[index] = 100 * area(values[clear, index] == PRESENT, scores[clear, index])
    return precisions


def _means(precisions: _Array, details: bool) -> dict[str, Any]:
    parts = {"map": precisions}
    for name, classes in class_lists().items():
        parts[f"map_{name}"] = precisions[classes]
        if details:
            others = "non_rare" if name == "rare" else name.removeprefix("un")
            parts[f"map_{others}"] = np.delete(precisions, classes)
    return {
        name: None if np.isnan(part).all() else float(np.nanmean(part))
        for name, part in parts.items()
    }


def _scores(predictions: PathLike | ArrayLike, images: int) -> _Array:
    name = "the predictions"
    if isinstance(predictions, str | os.PathLike):
        name = os.fspath(predictions)
        try:
            with open(name, "rb") as file:
                predictions = np.lib.format.read_array(file, allow_pickle=False)
        except OSError as error:
            raise InputError(f"{name}: {error.strerror}") from error
        except Exception as error:  # A damaged header fails in whatever parses it.
            raise InputError(f"{name}: not a whole .npy file of numbers ({error})") from error
    scores = np.asarray(predictions)
    if scores.shape != (images, CLASSES) or scores.dtype.kind not in "biuf":
        raise InputError(
            f"{name}: need numbers of shape {images, CLASSES}, a row for each test image, "
            f"with or without boxes; got {scores.dtype} of shape {scores.shape}"
        )
    if len(unusable := np.argwhere(~np.isfinite(scores))):
        row, column = unusable[0]
        raise InputError(f"{name}: row {row}, class {column} is {scores[row, column]}")
    return scores.astype(np.float64)


class _Scorer(Scorer):
    def write(
        self, model: Predicting, benchmark: Benchmark, rows: Sequence[Record], folder: Path
    ) -> Path:
        # Logits: in float32, sigmoids of the surest ones would tie.
        logits = model.outputs(rows, benchmark.labels)
        with replacing(path := folder / f"{rows[0].split}.npy") as partial:
            np.save(partial, logits.astype(np.float32))
        return path

    def score_split(self, benchmark: Benchmark, split: str, predictions: Path) -> Scores:
        scores = {"protocol": "official"} | super().score_split(benchmark, split, predictions)
        if not (boxes := look_for(benchmark.source, TEST_JSON)):
            warnings.warn(
                f"RelViT's figures are under the relvit protocol. To score by it too, put "
                f"{TEST_JSON} from {HICODET.site} in {benchmark.source}",
                stacklevel=4,
            )
            return scores
        ids = [row.id for row in benchmark.rows(split)]
        return scores | {
            f"{protocol}_protocol": score_hico(boxes, predictions, protocol, details=True, ids=ids)
            for protocol in ("relvit", "sklearn")
        }

    def remark(self, annotations: str, **options: Any) -> str:
        return f" ({choose_protocol(annotations, options['protocol'])} protocol)"


_PROTOCOL_HELP = (
    "For hico: the rules to compute mAP by. "
    "(default: official for anno.mat, relvit for the JSON annotations)"
)
SCORER = _Scorer(score_hico, {"protocol": {"choices": HICO_PROTOCOLS, "help": _PROTOCOL_HELP}})
