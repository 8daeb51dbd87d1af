"""Question answering: which of the known answers fits a question about an image."""

import logging
import math
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from relvit_keras import backbones, limits
from relvit_keras.choices import MAX_CONCEPTS, PARSER
from relvit_keras.data.examples import Examples, Reader
from relvit_keras.data.queries import Queries
from relvit_keras.data.tables.checks import require_known_val_label
from relvit_keras.data.tables.records import TRAIN, Record, Table, locate
from relvit_keras.data.tables.sheets import read_text
from relvit_keras.data.tables.splits import SEEN, UNSEEN, with_test_rows, without_long_questions
from relvit_keras.errors import InputError, require_positive, some_of
from relvit_keras.language.encoder import QuestionEncoder, WordPieces
from relvit_keras.language.parser import content_lemmas, frequent_concepts, parse, parser_version
from relvit_keras.language.words import FIRST_WORD, build_vocabulary, read_glove, split_words
from relvit_keras.metrics.bootstrap import FEW_ROWS, Bootstrap
from relvit_keras.tasks import questions
from relvit_keras.tasks.models import ANSWERING, KINDS, ROUTED_MODELS
from relvit_keras.tasks.sources import Source
from relvit_keras.tasks.task import Outputs, Task

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run
    from relvit_keras.settings import Settings


_log = logging.getLogger(__name__)
_Table = TypeVar("_Table", bound=Table)
_LEAST_MAX_WORDS = 14
_CUT_ON_PURPOSE = "Shorten such a question, or give --max-words to have it cut"


class Answering(Task):
    name = ANSWERING
    default_model = "mcan"
    on_siglip: ClassVar[dict[str, Any]] = {"pooling": "class"}
    takes = "needs a question"
    hub_tag = "visual-question-answering"
    activation = "softmax"
    metric = metric_title = class_metric_title = "accuracy"
    blind_metric = "question_only"

    def settle(self, settings: "Settings", table: Table) -> dict[str, Any]:
        if settings.prune and any(row.heads is not None for row in table.records):
            raise InputError(f"{table.source}: pruning needs the parser's tags; remove 'heads'")
        kind, preset = KINDS[str(settings.model)], settings.preset or "small"
        blocks = 0 if settings.aux in (None, "none") else 2
        return {
            "parser": anchored(settings.parser),
            "preset": preset if kind.class_name else None,
            "max_words": _max_words(table, settings),
            "trainable_blocks": self._trainable_blocks(settings, blocks),
            "batch_size": settings.batch_size or 64,
            "learning_rate": settings.learning_rate or kind.rates[preset],
            "framing": self.choose_framing(settings.framing),
        }

    def choose_framing(self, framing: str | None) -> str:
        if framing == "crop":
            raise InputError("a question's image is never cropped, as that could change the answer")
        return super().choose_framing(framing)

    def warnings(self, table: Table, unseen: Sequence[str]) -> list[str]:
        found = []
        if unseen:
            found.append(f"no training row has {some_of(unseen)}; no model can learn such a label")
        if empty := [
            str(row.line or row.image) for row in table.records if not questions.words_of(row)
        ]:
            found.append(f"no words in the question of row {some_of(empty)}")
        splits = defaultdict(set)
        for row in table.records:
            splits[row.image].add(row.split)
        if shared := [image for image, found in splits.items() if len(found) > 1]:
            found.append(f"{some_of(shared, 1)} have questions in more than one split")
        return found

    def cut_warnings(self, table: Table, settings: "Settings") -> list[str]:
        most = settings.max_words or math.inf
        cut = [row for row in table.records if len(questions.words_of(row)) > most]
        return [
            f"{locate(table.source, row.line)}: this question will be cut to {settings.max_words} "
            f"words ({len(cut):,} in all)"
            for row in cut[:1]
        ]

    def hold_out_unseen(
        self, table: Table, share: float, pairs: Collection[str] | None, val_pairs: float, seed: int
    ) -> tuple[Record, ...]:
        if {SEEN, UNSEEN} & set(table.splits):
            raise InputError(f"{table.source} is already split; give the table that it came from")
        if pairs is not None or val_pairs:
            raise InputError(f"{table.source} holds questions, which are held out by length")
        rows = with_test_rows(table, seed, by_class=False)
        return without_long_questions(table, rows, share)

    def describe_unseen(self, table: Table) -> tuple[dict[str, Any], str]:
        most = _longest(table.rows(TRAIN))
        return {"most_words": most}, f"No training question has over {most} words"

    def with_concepts(self, table: Table, settings: "Settings") -> Table:
        if not _takes_concepts_from_questions(table, settings):
            return table
        allowed = read_text(Path(settings.concepts)).split() if settings.concepts else None
        return with_question_concepts(
            table, allowed, max_concepts=settings.max_concepts, parser=settings.parser
        )

    def count_concepts(self, table: Table, settings: "Settings") -> tuple[int, bool]:
        if table.concepts or TRAIN not in table.splits:
            return super().count_concepts(table, settings)
        # The parser would tell, but it imports PyTorch.
        return min(settings.max_concepts, len(build_vocabulary(table.questions(TRAIN)))), True

    def concepts_of_rows(self, table: Table, rows: Table, parser: str) -> Table:
        if not table.concepts or any(row.concepts for row in rows.records):
            return rows
        return with_question_concepts(rows, table.concepts, parser=parser)

    def require_ready(self, table: Table, settings: "Settings") -> None:
        if KINDS[str(settings.model)].class_name:
            require_known_val_label(table)
        if settings.max_words == limits.MAX_WORDS:
            _require_uncut(table, settings, QuestionEncoder((), limits.MAX_WORDS))
        if _takes_concepts_from_questions(table, settings):
            parser_version(settings.parser)
        self.parser_version(table, settings, settings.model in ROUTED_MODELS)

    def parser_version(self, table: Table, settings: "Settings", lays_out: bool) -> str | None:
        unparsed = lays_out and any(row.heads is None for row in table.records)
        return parser_version(settings.parser) if unparsed else None

    def reader(
        self, examples: Examples, encoder: QuestionEncoder | None, text_encoder: Any, training: bool
    ) -> Reader:
        if not encoder:
            source = examples.table.source
            raise InputError(f"{source} holds questions: pass encoder=, the model's encoder")
        return questions.reader(examples, encoder, text_encoder)

    def encoder_of(self, model: Any, given: QuestionEncoder | None) -> QuestionEncoder:
        if not isinstance(encoder := given or getattr(model, "encoder", None), QuestionEncoder):
            raise InputError(
                f"{model.name} doesn't say how questions become its word ids. Pass encoder=, a "
                "relvit_keras.language.QuestionEncoder, to rk.train"
            )
        return encoder

    def build_model(self, backbone: Any, table: Table, settings: "Settings") -> Any:
        kind, vocabulary = KINDS[str(settings.model)], build_vocabulary(table.questions(TRAIN))
        options = kind.options(settings)
        vectors = read_glove(settings.glove, vocabulary) if settings.glove else {}
        if vectors:
            options["embedding_dim"] = len(next(iter(vectors.values())))
            _log.info(f"GloVe has {len(vectors):,} of the {len(vocabulary):,} words.")
        if settings.text_encoder:
            options["text_encoder"] = backbones.text_encoder(
                settings.text_encoder, dtype=settings.dtype
            )
            pieces = options["text_encoder"].pieces
            options["max_words"] = _room_for(pieces, options["max_words"], table, settings)
        model = kind.model_class.from_preset(
            settings.preset, backbone, vocabulary, table.labels, **options
        )
        if not settings.text_encoder:
            model.set_word_vectors(vectors)
        return model

    def loss(self, model: Any, table: Table, settings: "Settings") -> Any:
        from relvit_keras.losses import AnswerLoss

        return AnswerLoss()

    def keras_metric(self, table: Table, activation: str) -> Any:
        from relvit_keras.metrics.streaming import AnswerAccuracy

        return AnswerAccuracy()

    def arguments_for(self, old: Any, table: Table, settings: "Settings") -> dict[str, Any]:
        words = sorted({*old.encoder.vocabulary, *build_vocabulary(table.questions(TRAIN))})
        max_words = settings.max_words or old.encoder.max_words
        return {
            "answers": table.labels,
            "vocabulary": words,
            "text_encoder": old.text_encoder,
            "max_words": _room_for(old.encoder.pieces, max_words, table, settings),
        } | ({"parser": old.encoder.parser} if old.encoder.num_layers else {})

    def named_units(self, model: Any) -> dict[int, tuple[int, Sequence[Any]]]:
        words = [*range(FIRST_WORD), *model.encoder.vocabulary]
        answers = {id(weight): (-1, model.labels) for weight in model.logits.weights}
        if model.text_encoder:
            return answers
        return {id(model.reader.embedding.embeddings): (0, words), **answers}

    def queries(self, rows: Sequence[Record]) -> Queries:
        images, texts = [row.image for row in rows], [row.question or "" for row in rows]
        return Queries(images, images, texts, [row.heads for row in rows])

    def accepts(self, queries: Queries) -> bool:
        return queries.questions is not None

    def accepts_unlabelled(self, table: Table) -> bool:
        return table.has_questions

    def prepared(self, run: "Run", queries: Queries) -> Queries:
        return queries._replace(heads=questions.trees(run, queries))

    def check_queries(self, encoder: QuestionEncoder | None, queries: Queries) -> None:
        assert encoder and queries.questions is not None
        encoder.require_whole(queries.questions)
        known = set(encoder.vocabulary)
        foreign = [text for text in queries.questions if known.isdisjoint(split_words(text))]
        if foreign and not encoder.pieces:  # A text encoder reads any word.
            warnings.warn(f"the model knows no word of {some_of(foreign, 1)}", stacklevel=7)

    def outputs(self, run: "Run", queries: Queries, source: Source, title: str) -> Outputs:
        return questions.outputs(run, queries, source, title)

    def score(
        self, run: "Run", rows: Sequence[Record], source: Source, title: str
    ) -> dict[str, Any]:
        blind = None if run.manifest.packed else BlindGuesser(run.rows.rows(TRAIN))
        return summarize_answers(rows, self.best_labels(run, rows, source, title), blind)

    def headline(self, rows: Sequence[Record], labels: Sequence[str], ranks: NDArray[Any]) -> float:
        pairs = zip(rows, ranks.argmax(axis=1), strict=True)
        return 100 * float(np.mean([row.credit.get(labels[best], 0) for row, best in pairs]))


def anchored(parser: str) -> str:
    """Predicting needs the parser too, from any directory."""
    return os.path.abspath(parser) if os.path.isdir(parser) else parser


def _max_words(table: Table, settings: "Settings") -> int:
    """Unless it is given, enough for every split: a systematic one holds its longest out."""
    least = settings.max_words or _LEAST_MAX_WORDS  # That of the run that this one starts from.
    fitted = min(max(least, _longest(table.records)), limits.MAX_WORDS)
    return settings.given.get("max_words") or fitted


def _room_for(pieces: WordPieces | None, max_words: int, table: Table, settings: "Settings") -> int:
    """`max_words`, which also limits a question's word pieces. Unless given, it grows for them."""
    if not pieces or "max_words" in settings.given:
        return max_words
    texts = {row.question or "" for row in table.records}
    needed = max(pieces.words_needed(split_words(text)) for text in texts)
    max_words = min(max(needed, max_words), limits.MAX_WORDS)
    _require_uncut(table, settings, QuestionEncoder((), max_words, pieces=pieces))
    return max_words


def _require_uncut(table: Table, settings: "Settings", encoder: QuestionEncoder) -> None:
    if "max_words" not in settings.given:
        questions.require_whole_rows(encoder, table.source, table.records, _CUT_ON_PURPOSE)


def _longest(rows: Sequence[Record]) -> int:
    return max(len(split_words(text or "")) for text in {row.question for row in rows})


def _takes_concepts_from_questions(table: Table, settings: "Settings") -> bool:
    return bool(settings.uses_concepts and (settings.concepts or not table.concepts))


class BlindGuesser:
    """Answers from the training rows alone."""

    def __init__(self, training: Iterable[Record]) -> None:
        counts: dict[object, Counter[str]] = defaultdict(Counter)
        for row in training:
            for key in _likenesses(row):
                counts[key].update(row.credit)
        self._best = {
            key: max(sorted(count), key=count.__getitem__) for key, count in counts.items()
        }
        self.most_frequent = self._best[None]

    def guess(self, row: Record) -> str:
        """The most frequent answer to the same words, else to the same type, else of all."""
        return next(self._best[key] for key in _likenesses(row) if key in self._best)


def _likenesses(row: Record) -> tuple[object, ...]:
    return tuple(split_words(row.question or "")), row.question_type, None


def summarize_answers(
    rows: Sequence[Record], answers: Sequence[str], blind: BlindGuesser | None
) -> dict[str, Any]:
    """One split's scores, in percent. An accepted answer earns its score, by default 1."""
    by_type, by_answer = defaultdict(list), defaultdict(list)
    for index, row in enumerate(rows):
        by_type[row.question_type].append(index)
        for label in row.labels:
            by_answer[label].append(index)
    guesses = {"accuracy": answers}
    if blind:
        guesses["most_frequent"] = [blind.most_frequent] * len(rows)
        guesses["question_only"] = list(map(blind.guess, rows))
    earned = {
        name: np.array([100.0 * row.credit.get(x, 0) for row, x in zip(rows, own, strict=True)])
        for name, own in guesses.items()
    }
    bootstrap = Bootstrap([row.unit for row in rows])

    def scores(some: list[int]) -> dict[str, Any]:
        means = {name: float(values[some].mean()) for name, values in earned.items()}
        interval = bootstrap.of_mean(earned["accuracy"][some], some)
        baselines = dict.fromkeys(("most_frequent", "question_only"))
        return {"accuracy": None, "interval": interval, **baselines, "rows": len(some)} | means

    by_class = {label: scores(by_answer[label]) for label in sorted(by_answer)}
    return scores(list(range(len(rows)))) | {
        "per_type": {kind: scores(by_type[kind]) for kind in sorted(by_type) if kind},
        "per_class": {label: found["accuracy"] for label, found in by_class.items()},
        "per_class_interval": {label: found["interval"] for label, found in by_class.items()},
        "few_rows": [label for label, found in by_class.items() if found["rows"] < FEW_ROWS],
    }


def with_question_concepts(
    table: _Table,
    allowed: Collection[str] | None = None,
    *,
    max_concepts: int = MAX_CONCEPTS,
    parser: str = PARSER,
) -> _Table:
    """Return the table with each training row's concepts taken from its question.

    They are the lemmas of its nouns, verbs and adjectives. A question answered "no" has none, since
    the image may well lack what it names.

    Args:
        table: A table of questions.
        allowed: The lemmas that count as concepts. By default, the `max_concepts` most frequent in
            training, except generic words such as "color" and "object".
        max_concepts: How many lemmas to take. The dictionary's memory grows with this.
        parser: A spaCy model's name or folder.
    """
    require_positive(max_concepts=max_concepts)
    if not table.has_questions:
        raise InputError(f"{table.source} holds no questions")
    texts = [
        row.question if row.split == TRAIN and "no" not in map(str.lower, row.labels) else None
        for row in table.records
    ]
    distinct = [text for text in dict.fromkeys(texts) if text is not None]
    lemmas = dict(zip(distinct, map(content_lemmas, parse(distinct, parser)), strict=True))
    mentioned = [set() if text is None else lemmas[text] for text in texts]
    if allowed is None:
        allowed = frequent_concepts(mentioned, max_concepts)
    wanted = {lemma.lower() for lemma in allowed}
    records = tuple(
        replace(row, concepts=tuple(sorted(wanted & found)))
        for row, found in zip(table.records, mentioned, strict=True)
    )
    if not any(row.concepts for row in records):
        raise InputError(
            f"{table.source}: no training question mentions a concept. Add a 'concepts' column, "
            "or train with aux 'none'"
        )
    return replace(table, records=records)
