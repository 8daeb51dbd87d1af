"""`familiar.safetensors`: what a run's images look like, so that it can say "none of these"."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.choices import SOMETHING_ELSE, is_pair, parts_of, reads_text
from relvit_keras.data.tables.checks import labels_in
from relvit_keras.data.tables.records import TRAIN, VAL, Record, multi_hot
from relvit_keras.errors import InputError
from relvit_keras.files import read_arrays, write_arrays
from relvit_keras.metrics.cosine import unit_length
from relvit_keras.runs.folder import RunFolder
from relvit_keras.tasks.regression import MOST_LABELS
from relvit_keras.tasks.sources import image_batches

if TYPE_CHECKING:
    from relvit_keras.models.familiarity import Familiarity
    from relvit_keras.runs.run import Run


_TURNED_AWAY = 0.02  # Of images like the run's own.
_LEAST_UNITS = 30  # Images or groups. With fewer, the least familiar of them says little.
_ROWS, _LEAST_A_LABEL = 1000, 3  # To look at, as a fine-tuned backbone must see each again.


def record_familiarity(run: "Run") -> None:
    """As training ends, for a run that has the rows and the backbone to tell by."""
    if not (run.task.has_thresholds and run.source.has_pixels) or _stored(run):
        return
    if run.manifest.format_version == 1:  # A resumed one goes on as it began.
        return
    if len(run.labels) > MOST_LABELS or run.backbone_of(run.model) is None:
        return
    rows = _some_of_each(run.rows.rows(TRAIN), len(run.labels))
    if (
        len({row.unit for row in rows}) < _LEAST_UNITS
        or not (features := _features(run, rows)).size
    ):
        return
    words = run.model.scorer.text.numpy() if reads_text(run.settings.head) else None
    (prototypes, least), are_words = fit_familiarity(features, rows, run.labels, words)
    if not (are_words or run.trained_labels <= labels_in(run.rows, TRAIN)):
        return  # It knows labels from an earlier run, whose images would all seem unfamiliar.
    if run.unseen_rows.val_split:
        # Fine-tuning draws its own rows towards their labels, and new images less so.
        new = _features(run, _some_of_each(run.unseen_rows.rows(VAL), len(run.labels)))
        least = min(least, _low_bound((unit_length(new) @ prototypes.T).max(axis=1)))
    arrays = {
        "prototypes": prototypes,
        "least": np.array([least]),
        "are_words": np.array([are_words]),
    }
    _write(run.folder, arrays, run.model_sha256)


def fit_familiarity(
    features: NDArray[Any],
    rows: Sequence[Record],
    labels: Sequence[str],
    words: NDArray[Any] | None,
) -> tuple["Familiarity", bool]:
    """From training rows, and whether it judges by the labels' `words` or by those rows."""
    from relvit_keras.models.familiarity import Familiarity

    features, targets = unit_length(features), multi_hot(rows, labels)

    def by_rows() -> Familiarity:
        centres, cosines = _centres(features, targets, labels, [row.unit for row in rows])
        return Familiarity(centres.astype(np.float32), float(np.quantile(cosines, _TURNED_AWAY)))

    if words is None or not _words_suit(words := unit_length(words), features, targets):
        return by_rows(), False
    cosines = (features @ words.T).max(axis=1)
    least = float(np.quantile(cosines, _TURNED_AWAY))
    # A label whose name means nothing, such as a code, could be all that is turned away.
    if (is_lost := 2 * targets[cosines >= least].sum(axis=0) < targets.sum(axis=0)).any():
        if all(map(is_pair, np.compress(~targets.any(axis=0), labels))):
            return by_rows(), False
        # Only words know the unseen labels. So add its centre, scaled to share their cut.
        scale = abs(least) / max(by_rows().least, 1e-6)
        words = np.r_[words, scale * unit_length(targets.T[is_lost] @ features)]
    return Familiarity(words.astype(np.float32), least), True


def read_familiarity(run: "Run") -> "Familiarity | None":
    """None if the run can't tell, as for new words unless it judges by words."""
    from relvit_keras.models.familiarity import Familiarity

    if not (stored := _stored(run)):
        return None
    prototypes = stored["prototypes"]
    if reads_text(run.settings.head) and not set(run.labels) <= set(run.manifest.labels):
        if not stored["are_words"][0]:
            return None
        is_label = np.not_equal(run.model.labels, SOMETHING_ELSE)
        centres = prototypes[len(run.manifest.labels) :]
        prototypes = np.r_[unit_length(run.model.scorer.text.numpy()[is_label]), centres]
    return Familiarity(prototypes, float(stored["least"][0]))


def remark(run: "Run") -> str:
    """For people, if a run for labels can't tell."""
    if not run.task.has_thresholds or _stored(run):
        return ""
    return (
        "This model never calls an image unfamiliar. Among other things, that needs "
        f"{_LEAST_UNITS} training images, or as many groups."
    )


def copy_familiarity(run: "Run", folder: RunFolder, model_sha256: str) -> None:
    if stored := _stored(run):
        _write(folder, stored, model_sha256)


def _write(folder: RunFolder, arrays: dict[str, Any], model_sha256: str) -> None:
    owner = np.frombuffer(bytes.fromhex(model_sha256), np.uint8)
    write_arrays(folder.familiar, arrays | {"model_sha256": owner})


def _stored(run: "Run") -> dict[str, Any]:
    """Empty unless it is for the run's model."""
    if not run.folder.familiar.exists():
        return {}
    stored = read_arrays(run.folder.familiar)
    ranks = {name: array.ndim for name, array in stored.items() if array.size}
    if ranks != {"prototypes": 2, "least": 1, "are_words": 1, "model_sha256": 1}:
        raise InputError(f"{run.folder.familiar}: not what a run wrote")
    _ = run.model  # Opening it settles `model_sha256`.
    return stored if stored["model_sha256"].tobytes().hex() == run.model_sha256 else {}


def _some_of_each(rows: Sequence[Record], labels: int) -> list[Record]:
    most, taken, kept = max(_LEAST_A_LABEL, _ROWS // labels), Counter[str](), []
    for index in np.random.default_rng(0).permutation(len(rows)):
        if any(taken[label] < most for label in rows[index].labels or [""]):
            taken.update(rows[index].labels or [""])
            kept.append(rows[index])
    return kept


def _features(run: "Run", rows: Sequence[Record]) -> NDArray[Any]:
    parts = []
    for part in image_batches(len(rows), "Noting what is familiar"):
        inputs = run.own_source.inputs(run.model, [row.image for row in rows[part]])
        stored = inputs.get("features")
        parts.append(run.forward_with_features(inputs)[1] if stored is None else stored)
    return np.concatenate(parts)


def _words_suit(words: NDArray[Any], features: NDArray[Any], targets: NDArray[np.bool_]) -> bool:
    """If they name most images rightly, or are all that is known of some label."""
    hits = targets[np.arange(len(targets)), (features @ words.T).argmax(axis=1)]
    are_distinct = len(np.unique(words, axis=0)) == len(words)
    return are_distinct and bool(hits.mean() > 0.5 or not targets.any(axis=0).all())


def _centres(
    features: NDArray[Any], targets: NDArray[np.bool_], labels: Sequence[str], units: Sequence[str]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each label's mean direction, and each row's best cosine with one that lacks its unit.

    The rows with no label have one too. An unseen pair's is of the rows with its verb or object.
    """
    members, parts = np.c_[targets, ~targets.any(axis=1)], list(map(set, map(parts_of, labels)))
    for column in np.flatnonzero(~targets.any(axis=0)):
        members[:, column] = targets[:, [bool(x & parts[column]) for x in parts]].any(axis=1)
    members = members[:, members.any(axis=0)]
    sums, places = members.T @ features.astype(float), np.unique(units, return_inverse=True)[1]
    cosines, counts = features @ unit_length(sums).T, members.sum(axis=0)
    for place in range(places.max() + 1):
        rows = np.flatnonzero(places == place)
        own = members[rows][:, columns := members[rows].any(axis=0)]
        others = unit_length(sums[columns] - own.T @ features[rows].astype(float))
        has_others = own.sum(axis=0) < counts[columns]
        cosines[np.ix_(rows, columns)] = np.where(has_others, features[rows] @ others.T, -1)
    return unit_length(sums), cosines.max(axis=1)


def _low_bound(cosines: NDArray[Any]) -> float:
    """Few rows have no 2nd percentile, so a normal curve's stands in where that is lower."""
    return float(min(np.quantile(cosines, _TURNED_AWAY), cosines.mean() - 2.3 * cosines.std()))
