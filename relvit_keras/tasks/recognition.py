"""Recognition: which labels an image has."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relvit_keras.backbones.siglip import TextTower, has_text_tower
from relvit_keras.backbones.sources import SIGLIP, is_pretrained
from relvit_keras.choices import (
    HEAD_LEARNING_RATE,
    HEADS,
    POS_WEIGHT,
    PROMPT,
    choose_head,
    reads_text,
)
from relvit_keras.data.cache import Store
from relvit_keras.data.examples import Example, Examples, Reader
from relvit_keras.data.images import prepare_image
from relvit_keras.data.queries import Queries
from relvit_keras.data.tables.checks import labels_in, require_known_val_label
from relvit_keras.data.tables.descriptions import read_descriptions
from relvit_keras.data.tables.records import TRAIN, Record, Table, multi_hot
from relvit_keras.data.tables.splits import with_test_rows, with_validation_pairs, without_pairs
from relvit_keras.data.views import training_image
from relvit_keras.errors import InputError, some_of
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.metrics.bootstrap import Bootstrap
from relvit_keras.metrics.zero_shot import bias_curve, zero_shot_scores
from relvit_keras.tasks.models import KINDS, RECOGNITION, kind_of
from relvit_keras.tasks.prompts import text_embeddings
from relvit_keras.tasks.regression import MOST_LABELS, most_rows
from relvit_keras.tasks.sources import Source, StoredEmbeddings, image_batches, source_of
from relvit_keras.tasks.task import Outputs, Task

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run
    from relvit_keras.settings import Settings
    from relvit_keras.tasks.probe import CrossValidation


_log = logging.getLogger(__name__)


class Recognition(Task):
    name = RECOGNITION
    default_model = "classifier"
    is_guided = False  # It gains a point of mAP at most, and takes twice as long.
    suits_dictionary = True
    has_thresholds = True
    takes = "takes no questions"
    hub_tag = "image-classification"
    activation = "sigmoid"
    metric, metric_title, class_metric_title = "map", "mAP", "average precision"
    blind_metric = "chance"

    def settle(self, settings: "Settings", table: Table) -> dict[str, Any]:
        has_text = has_text_tower(settings.backbone)
        is_ours = bool(KINDS[str(settings.model)].class_name)
        head = choose_head(table.labels, settings.head, has_text) if is_ours else None
        pooling = {}
        # The text head's softmax can't say that an image has none of the labels.
        needs_sigmoids = len(table.labels) == 1 or _has_negatives(table)
        if reads_text(head) and needs_sigmoids and not (settings.head or settings.asks_for_words):
            head = choose_head(table.labels, None, has_text=False)
            pooling = {"pooling": settings.pooling or "class"}
        if not reads_text(head) and (settings.descriptions or settings.prompt != PROMPT):
            raise InputError(
                f"prompt and descriptions are settings of the text head; not of {head}. That "
                f"needs a backbone such as {SIGLIP}"
            )
        blocks = 0 if has_text and not (settings.asks_for_aux or settings.view_loss) else 2
        rate = HEADS[head].learning_rate if head else HEAD_LEARNING_RATE
        return {
            "trainable_blocks": self._trainable_blocks(settings, blocks),
            "batch_size": settings.batch_size or 16,
            "learning_rate": settings.learning_rate or rate,
            "head": head,
            **pooling,
            "view_loss": bool(settings.view_loss),
            "exclusive": _exclusive(settings, table, head),
            "framing": self.choose_framing(settings.framing),
        }

    def warnings(self, table: Table, unseen: Sequence[str]) -> list[str]:
        advice = (
            "only the text head, or for verb:object labels the factored one, can score such a label"
        )
        return [f"no training row has {some_of(unseen)}; {advice}"] * bool(unseen)

    def hold_out_unseen(
        self, table: Table, share: float, pairs: Collection[str] | None, val_pairs: float, seed: int
    ) -> tuple[Record, ...]:
        rows = without_pairs(table, with_test_rows(table, seed, by_class=True), share, pairs, seed)
        return with_validation_pairs(table, rows, val_pairs, seed) if val_pairs else rows

    def describe_unseen(self, table: Table) -> tuple[dict[str, Any], str]:
        unseen = sorted(set(table.labels) - labels_in(table, TRAIN))
        rule = f"Training never sees {some_of(unseen, most=20)}"
        if validation := sorted(labels_in(table, table.val_split).intersection(unseen)):
            rule += f", of which {len(validation):,} are for validation"
            return {"unseen": unseen, "validation": validation}, rule
        return {"unseen": unseen}, rule

    def require_ready(self, table: Table, settings: "Settings") -> None:
        # A text head can score unseen labels, but unasked for, those are likelier a misread table.
        is_asked_for = settings.asks_for_words or "backbone" in settings.given
        if settings.head and not (reads_text(settings.head) and is_asked_for):
            require_known_val_label(table)
        if settings.exclusive == "on" and len(table.labels) == 1:
            remedy = "--head flat and no prompt" if reads_text(settings.head) else "--exclusive off"
            raise InputError(
                f"{table.source} has only the label {some_of(table.labels)}, which a softmax would "
                f"score 1.0 on every image. Give the other rows a label too, or give {remedy}"
            )
        if reads_text(settings.head) and _has_negatives(table):
            _log.warning(
                f"{table.source} has rows with no label, from which the text head's softmax learns "
                "nothing. A new run with no flag gives each label a sigmoid"
            )
        if settings.uses_concepts and table.labels and not table.concepts:
            raise InputError(f"{table.source}: the 'concepts' column is empty; fill or remove it")
        if settings.descriptions and (
            unused := sorted(read_descriptions(settings.descriptions).keys() - set(table.labels))
        ):
            _log.warning(
                f"{settings.descriptions} describes {some_of(unused)}, which {table.source} lacks"
            )

    def reader(
        self, examples: Examples, encoder: QuestionEncoder | None, text_encoder: Any, training: bool
    ) -> Reader:
        if encoder:
            raise InputError(f"{examples.table.source} holds no questions, so it takes no encoder")
        shared, size, framing = examples.shared(), examples.image_size, examples.framing

        def read(epoch: int, place: int, index: int) -> Example:
            if stored := examples.stored(epoch, index):
                return stored | shared(epoch, place, index, None)
            with examples.open(index) as picture:
                if training:
                    seed = examples.seed, epoch, place, 1
                    changes = examples.skip, examples.jitter, examples.mirror
                    image = training_image(picture, size, seed, framing, *changes)
                else:
                    image = prepare_image(picture, size, framing)
                return {"image": image} | shared(epoch, place, index, picture)

        return read

    def encoder_of(self, model: Any, given: QuestionEncoder | None) -> None:
        if given:
            raise InputError("an encoder is for a table of questions, and this one holds labels")

    def build_model(self, backbone: Any, table: Table, settings: "Settings") -> Any:
        kind = KINDS[str(settings.model)]
        text = None
        if reads_text(settings.head) and settings.folds:  # `cross_validate` reads the labels.
            text = np.zeros((len(table.labels), TextTower(settings.backbone).width), np.float32)
        elif reads_text(settings.head):
            text = text_embeddings(table.labels, settings)
        return kind.model_class(
            backbone,
            table.labels,
            **kind.options(settings),
            text_embeddings=text,
            exclusive=settings.exclusive == "on",
        )

    def starts_trained(self, model: Any) -> bool:
        return self._is_ours(model) and reads_text(model.head)

    def probe(
        self, model: Any, table: Table, settings: "Settings", tokens: Store | None = None
    ) -> AbstractContextManager[Callable[[], None]] | None:
        from relvit_keras.tasks.probe import probed

        if settings.probe == "off" or not self._is_ours(model):
            return None
        # On a frozen backbone, the text head's epochs are themselves a probe.
        is_redundant = reads_text(model.head) and settings.trainable_blocks == 0
        can_be_kept = table.val_split and len(table.labels) <= MOST_LABELS
        is_wanted = is_pretrained(settings.backbone) and not (is_redundant or settings.recipe)
        is_usual = is_wanted and can_be_kept
        if not ((settings.probe == "on" or is_usual) and settings.epochs):
            return None
        if not model.built:
            model.build((None, settings.image_size, settings.image_size, 3))
        return probed(model, table, settings, tokens) if model.scorer.awaits_probe() else None

    def can_cross_validate(self, table: Table, settings: "Settings") -> bool:
        rows, labels = sum(x.split in (TRAIN, table.val_split) for x in table.records), table.labels
        is_frozen = isinstance(source_of(settings), StoredEmbeddings)
        return is_frozen and len(labels) <= MOST_LABELS and rows <= most_rows(len(labels))

    def cross_validate(self, model: Any, table: Table, settings: "Settings") -> "CrossValidation":
        from relvit_keras.tasks.probe import cross_validate

        return cross_validate(model, table, settings)

    def loss(self, model: Any, table: Table, settings: "Settings") -> Any:
        from relvit_keras.models.heads import Head

        head, trained = model.scorer if self._is_ours(model) else Head, labels_in(table, TRAIN)
        unseen = [index for index, label in enumerate(table.labels) if label not in trained]
        return head.default_loss(settings.exclusive == "on", settings.pos_weight, unseen)

    def keras_metric(self, table: Table, activation: str) -> Any:
        from relvit_keras.metrics.streaming import MeanAveragePrecision

        return MeanAveragePrecision(len(table.labels), activation=activation)

    def arguments_for(self, old: Any, table: Table, settings: "Settings") -> dict[str, Any]:
        if not reads_text(old.head):
            # The loss of a new run decides how a verb and an object are joined.
            joining = {
                "exclusive": settings.exclusive == "on",
                "factored_loss": settings.factored_loss,
            }
            return {"labels": table.labels, **(joining if settings.init_from else {})}
        known = dict(zip(old.labels, old.scorer.text.numpy(), strict=True))
        if new := [label for label in table.labels if label not in known]:
            known |= zip(new, text_embeddings(new, settings), strict=True)
        return {"labels": table.labels, "text_embeddings": [known[label] for label in table.labels]}

    def named_units(self, model: Any) -> dict[int, tuple[int, Sequence[Any]]]:
        return model.scorer.named_axes()

    def queries(self, rows: Sequence[Record]) -> Queries:
        images = [row.image for row in rows]
        return Queries(images, images, None)

    def accepts(self, queries: Queries) -> bool:
        return queries.questions is None

    def accepts_unlabelled(self, table: Table) -> bool:
        return True

    def outputs(self, run: "Run", queries: Queries, source: Source, title: str) -> Outputs:
        for part in image_batches(len(queries.images), title):
            inputs = source.inputs(run.model, queries.images[part])
            yield from enumerate(run.forward(inputs), part.start)

    def score(
        self, run: "Run", rows: Sequence[Record], source: Source, title: str
    ) -> dict[str, Any]:
        from relvit_keras.metrics.exact import summarize

        ranks = run.ranks(self.all_outputs(run, rows, source, title))
        trained = run.trained_labels
        targets, bootstrap = multi_hot(rows, run.labels), Bootstrap([row.unit for row in rows])
        scores = summarize(targets, ranks, run.labels, bootstrap, trained)
        if run.settings.exclusive == "on":
            hits = 100.0 * targets[np.arange(len(rows)), ranks.argmax(axis=1)]
            scores |= {"top1": float(hits.mean()), "top1_interval": bootstrap.of_mean(hits)}
        if curve := bias_curve(targets, ranks, np.isin(run.labels, list(trained))):
            scores["zero_shot"] = zero_shot_scores(curve, bootstrap)
        return scores

    def headline(self, rows: Sequence[Record], labels: Sequence[str], ranks: NDArray[Any]) -> float:
        from relvit_keras.metrics.exact import mean_average_precision

        return mean_average_precision(multi_hot(rows, labels), ranks)

    def require_new_labels(self, model: Any, labels: Sequence[str]) -> None:
        if not self._is_ours(model):
            super().require_new_labels(model, labels)
        model.scorer.require_scorable(labels)

    def _is_ours(self, model: Any) -> bool:
        return bool(kind_of(model, self.name).class_name)


def _has_negatives(table: Table) -> bool:
    return any(row.split in (TRAIN, table.val_split) and not row.labels for row in table.records)


def _exclusive(settings: "Settings", table: Table, head: str | None) -> str:
    """One that another table filled in is decided again."""
    of_sigmoids = [
        name
        for name, usual in {"pos_weight": POS_WEIGHT, "factored_loss": "product"}.items()
        if getattr(settings, name) != usual
    ]
    one_each = not of_sigmoids and all(len(row.labels) == 1 for row in table.records)
    exclusive = settings.given.get("exclusive") or ("on" if reads_text(head) or one_each else "off")
    if reads_text(head) and exclusive == "off":
        raise InputError(
            "the text head ranks by a softmax over the labels, so exclusive can't be off"
        )
    if exclusive == "on" and of_sigmoids:
        raise InputError(f"{of_sigmoids[0]} is a setting of the sigmoids' loss; not of a softmax's")
    return exclusive
