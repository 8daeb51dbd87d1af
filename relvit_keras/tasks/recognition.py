"""Recognition: which labels an image has."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from relvit_keras._typing import Filled
from relvit_keras.choices import DEFAULT_THRESHOLD, choose_head
from relvit_keras.data.batching.examples import Example, Examples, Reader
from relvit_keras.data.images.decoding import prepare_image
from relvit_keras.data.images.queries import Queries
from relvit_keras.data.images.views import training_image
from relvit_keras.data.tables.records import TRAIN, Record, Table, multi_hot
from relvit_keras.data.tables.systematic import with_test_rows, without_pairs
from relvit_keras.errors import InputError, some_of
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.tasks.models import KINDS, RECOGNITION
from relvit_keras.tasks.predictor import Predictor, image_batches
from relvit_keras.tasks.task import Outputs, Task


class Recognition(Task):
    name = RECOGNITION
    default_model, default_framing = "classifier", "crop"
    takes = "takes no questions"
    activation = "sigmoid"
    metric, metric_title, class_metric_title = "map", "mAP", "average precision"
    blind_metric = "chance"

    def settle(self, settings: Filled, table: Table) -> dict[str, Any]:
        has_head = "head" in KINDS[settings.model].arguments
        return {
            "trainable_blocks": self._trainable_blocks(settings, 2),
            "batch_size": settings.batch_size or 16,
            "learning_rate": settings.learning_rate or 3e-3,
            "head": choose_head(table.labels, settings.head) if has_head else None,
        }

    def warnings(self, table: Table, unseen: Sequence[str]) -> list[str]:
        advice = (
            "only the factored head, the default for verb:object labels, can learn such a label"
        )
        return [f"no training row has {some_of(unseen)}; {advice}"] * bool(unseen)

    def hold_out_unseen(
        self, table: Table, share: float, pairs: Collection[str] | None, seed: int
    ) -> tuple[Record, ...]:
        return without_pairs(table, with_test_rows(table, seed, by_class=True), share, pairs, seed)

    def describe_unseen(self, table: Table) -> tuple[dict[str, Any], str]:
        unseen = sorted(set(table.labels) - _trained_labels(table))
        return {"unseen": unseen}, f"Training never sees {some_of(unseen, most=20)}"

    def require_ready(self, table: Table, settings: Filled) -> None:
        if settings.uses_concepts and table.labels and not table.concepts:
            raise InputError(f"{table.source}: the 'concepts' column is empty; fill or remove it")

    def reader(
        self,
        examples: Examples,
        encoder: QuestionEncoder | None,
        features: Any,
        training: bool,
        jitter: bool,
    ) -> Reader:
        if encoder or features:
            source = examples.table.source
            raise InputError(f"{source} holds no questions, so it takes no encoder or features")
        shared, size, framing = examples.shared(), examples.image_size, examples.framing

        def read(epoch: int, place: int, index: int) -> Example:
            picture = examples.open(index)
            if training:
                seed = (examples.seed, epoch, place, 1)
                image = training_image(picture, size, seed, framing, examples.skip, jitter)
            else:
                image = prepare_image(picture, size, framing)
            return {"image": image} | shared(epoch, place, index, picture)

        return read

    def encoder_of(self, model: Any, given: QuestionEncoder | None) -> None:
        if given:
            raise InputError("an encoder is for a table of questions, and this one holds labels")

    def build_model(self, backbone: Any, table: Table, settings: Filled) -> Any:
        kind = KINDS[settings.model]
        return kind.model_class(backbone, table.labels, **kind.options(settings))

    def loss(self, settings: Filled) -> Any:
        from relvit_keras.losses import InteractionLoss

        return InteractionLoss(settings.pos_weight)

    def keras_metric(self, table: Table, activation: str) -> Any:
        from relvit_keras.metrics.streaming import MeanAveragePrecision

        return MeanAveragePrecision(len(table.labels), activation=activation)

    def config_for(self, old: Any, table: Table) -> dict[str, Any]:
        return {"labels": table.labels}

    def named_units(self, model: Any) -> dict[int, tuple[int, Sequence[Any]]]:
        return {id(w): (-1, model.scorer.unit_names()) for w in model.scorer.dense.weights}

    def queries(self, rows: Sequence[Record]) -> Queries:
        images = [row.image for row in rows]
        return Queries(images, images, None)

    def accepts(self, queries: Queries) -> bool:
        return queries.questions is None

    def accepts_unlabelled(self, table: Table) -> bool:
        return True

    def outputs(self, predictor: Predictor, queries: Queries, title: str) -> Outputs:
        for part in image_batches(len(queries.images), title):
            pixels = predictor.source.pixels(queries.images[part])
            yield from enumerate(predictor({"image": pixels}), part.start)

    def score(self, predictor: Predictor, rows: Sequence[Record], title: str) -> dict[str, Any]:
        from relvit_keras.metrics.exact import summarize

        ranks = predictor.ranks(self.all_outputs(predictor, rows, title))
        trained = _trained_labels(predictor.own_rows())
        return summarize(multi_hot(rows, predictor.labels), ranks, predictor.labels, trained)

    def served_thresholds(
        self, given: Mapping[str, float] | None, labels: Sequence[str]
    ) -> list[float]:
        given = given or {}
        if unknown := sorted(set(given) - set(labels)):
            raise InputError(f"thresholds names {some_of(unknown)}, which the labels don't hold")
        return [float(given.get(label, DEFAULT_THRESHOLD)) for label in labels]


def _trained_labels(table: Table) -> set[str]:
    return {label for row in table.rows(TRAIN) for label in row.labels}
