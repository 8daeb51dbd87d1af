"""A classifier's head, fitted to the features of its backbone as it stands.

That is a linear probe if fine-tuning follows, and the whole of training with the setting `folds`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy
from keras import ops
from numpy.typing import NDArray

from relvit_keras.choices import reads_text
from relvit_keras.data.cache import Store, batch_size, in_full_batches, store_outputs
from relvit_keras.data.tables.records import TRAIN, Record, Table, multi_hot
from relvit_keras.data.tables.splits import folds_of
from relvit_keras.errors import InputError
from relvit_keras.metrics.exact import mean_average_precision
from relvit_keras.models.pooling import Embedder
from relvit_keras.progress import progress
from relvit_keras.tasks.prompts import candidates
from relvit_keras.tasks.regression import Choice, Regression, Split, most_rows

if TYPE_CHECKING:
    from relvit_keras.settings import Settings


_USUAL_PENALTY = 10.0
_KEPT_FOR_TRAINING = 0.1


@contextmanager
def probed(
    classifier: Any, table: Table, settings: "Settings", tokens: Store | None
) -> Iterator[Callable[[], None]]:
    """In the block, the head is the probe. After it, the head is ready to train on from there."""

    def scale(factor: float) -> None:
        for weight in classifier.scorer.dense.weights:
            weight.assign(weight.numpy() * factor)

    fit_probe(classifier, table, settings, tokens)
    yield lambda: scale(0)
    # Whole, the probe already fits the training rows, which leaves the backbone little to learn.
    scale(_KEPT_FOR_TRAINING)


def fit_probe(
    classifier: Any, table: Table, settings: "Settings", tokens: Store | None = None
) -> None:
    """Set the head to a logistic regression, with the L2 penalty that suits the `val` rows."""
    table, head, title = _affordable(table, settings.seed), classifier.scorer, "Fitting the probe"
    store = _features(classifier, table, settings, tokens)
    features = np.stack([store[row.image] for row in table.records])
    targets = multi_hot(table.records, classifier.labels)
    regression = Regression.of(head, features, targets, _pos_weight(classifier, settings))
    train, val = split = _by_split(table.records)
    if len(val):
        (weights,) = regression.choose([split], title).weights
    else:
        (weights,) = regression.fits(train, [_USUAL_PENALTY], title)
    weights.assign_to(head)


class CrossValidation(NamedTuple):
    """What `cross_validate` chose, and how that scored.

    Attributes:
        logs: As an epoch's.
        outputs: Each training row's from the fit that left it out, or NaN if none could. None if
            the table has validation rows.
    """

    prompt: str
    folds: int
    logs: dict[str, float]
    outputs: NDArray[np.float32] | None


def cross_validate(classifier: Any, table: Table, settings: "Settings") -> CrossValidation:
    """Choose the head's penalty and any prompt on held-out rows, and fit it to `train`."""
    table, head = _affordable(table, settings.seed), classifier.scorer
    rows, store = table.records, _features(classifier, table, settings, None)
    features = np.stack([store[row.image] for row in rows])
    targets, pos_weight = multi_hot(rows, classifier.labels), _pos_weight(classifier, settings)
    splits = [_by_split(rows)]
    if not table.val_split:
        by_content = [replace(row, image=store.contents[row.image]) for row in rows]
        if not (splits := folds_of(by_content, settings.folds or 0, settings.seed)):
            raise InputError(f"{table.source}: too few images or groups for folds. Give --folds 1")

    plain = Regression.of(head, features, targets, pos_weight)

    def regression(text: NDArray[Any] | None) -> Regression:
        if text is None:
            return plain
        head.text.assign(text)
        return replace(plain, offsets=head.linearized(features.astype(float))[1])

    texts: dict[str | None, Any] = {settings.prompt: None}
    if reads_text(classifier.head):
        texts = candidates(classifier.labels, table, settings)
    choices = {key: regression(x).choose(splits, "Cross-validating") for key, x in texts.items()}
    prompt, choice = min(choices.items(), key=lambda item: item[1].loss)
    chosen = regression(texts[prompt])
    held, outputs = held_out_outputs(head, features, splits, choice)
    (weights,) = chosen.fits(_by_split(rows)[0], [choice.penalty], "Fitting the head")
    weights.assign_to(head)

    ranks = scipy.special.log_softmax(outputs.astype(float), 1) if pos_weight is None else outputs
    score = mean_average_precision(targets[held], ranks)
    logs = {"penalty": choice.penalty, "val_loss": float(choice.loss), "val_map": score}
    if reads_text(classifier.head):
        logs["has_words"] = float(np.ptp(texts[prompt], axis=0).any())
    out_of_fold = np.full(targets.shape, np.nan, np.float32)
    out_of_fold[held] = outputs
    stored = None if table.val_split else out_of_fold
    return CrossValidation(prompt or settings.prompt, len(splits), logs, stored)


def held_out_outputs(
    head: Any, features: NDArray[Any], splits: Sequence[Split], choice: Choice
) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """The rows that any split held out, in order, and the head's logits from that split's fit."""
    parts = []
    for (_, held), weights in zip(splits, choice.weights, strict=True):
        weights.assign_to(head)
        parts.append(ops.convert_to_numpy(head(ops.convert_to_tensor(features[held]))))
    rows = np.concatenate([held for _, held in splits])
    return np.sort(rows), np.concatenate(parts)[np.argsort(rows)]


def _pos_weight(classifier: Any, settings: "Settings") -> float | None:
    is_softmax = settings.exclusive == "on" or reads_text(classifier.head)
    return None if is_softmax else settings.pos_weight


def _by_split(rows: Sequence[Record]) -> Split:
    is_train = np.array([row.split == TRAIN for row in rows])
    return np.flatnonzero(is_train), np.flatnonzero(~is_train)


def _features(classifier: Any, table: Table, settings: "Settings", tokens: Store | None) -> Any:
    """By each image's path. Stored tokens have only the last blocks left to go through."""
    embedder = Embedder(classifier, policy=settings.features_dtype)
    if tokens is None:
        return store_outputs(embedder, table, settings.image_side, None, str(settings.framing))
    images, embed = list({row.image: None for row in table.records}), in_full_batches(embedder)
    starts = progress(range(0, len(images), size := batch_size()), "Pooling features")
    parts = [embed([tokens[one] for one in images[n : n + size]]) for n in starts]
    return dict(zip(images, np.concatenate(parts), strict=True))


def _affordable(table: Table, seed: int) -> Table:
    """Its training and validation rows, or a draw of them if they are too many."""
    rows = [row for row in table.records if row.split in (TRAIN, table.val_split)]
    drawn = np.random.default_rng(seed).permutation(len(rows))[: most_rows(len(table.labels))]
    return Table(table.source, tuple(rows[index] for index in sorted(drawn)))
