"""What a kind of problem must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from relvit_keras.backbones import sources
from relvit_keras.choices import FRAMING, FRAMINGS
from relvit_keras.data.cache import Store
from relvit_keras.data.examples import Examples, Reader
from relvit_keras.data.queries import Queries
from relvit_keras.data.tables.records import OutOfFold, Record, Table
from relvit_keras.errors import InputError, require_choice
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.tasks.sources import Source

if TYPE_CHECKING:
    from relvit_keras.runs.run import Run
    from relvit_keras.settings import Settings
    from relvit_keras.tasks.probe import CrossValidation


# Each row's place, with the model's outputs for it, in any order.
Outputs = Iterable[tuple[int, NDArray[Any]]]
_ROWS_AT_ONCE = 200_000  # GQA's server wants four million answers.


class Task(ABC):
    """All that differs by kind of problem. Code elsewhere asks this, and never which kind it is.

    Attributes:
        name: As the table of models has it.
        is_guided: Whether RelViT guides a trainable backbone unasked.
        suits_dictionary: Whether that projection is the default for a pretrained backbone.
        on_siglip: The settings that go with frozen SigLIP 2, where that is the default backbone.
        has_thresholds: Whether each label is present or not, by its score.
        takes: Ends "a model that ...", in the refusal of another task's query.
        hub_tag: Its name on the Hugging Face hub.
        activation: What makes scores of the logits, unless a model or its loss says otherwise.
        metric: The key of the score that chooses an epoch.
        metric_title: That score's name for people, as `class_metric_title` is one class's.
        blind_metric: The key of the score that ignoring the image would get.
    """

    name: ClassVar[str]
    default_model: ClassVar[str]
    is_guided: ClassVar[bool] = True
    suits_dictionary: ClassVar[bool] = False
    on_siglip: ClassVar[dict[str, Any]] = {}
    has_thresholds: ClassVar[bool] = False
    takes: ClassVar[str]
    hub_tag: ClassVar[str]
    activation: ClassVar[str]
    metric: ClassVar[str]
    metric_title: ClassVar[str]
    class_metric_title: ClassVar[str]
    blind_metric: ClassVar[str]

    # Settings.

    @abstractmethod
    def settle(self, settings: "Settings", table: Table) -> dict[str, Any]:
        """The values of the settings that depend on the task, given or not."""

    def choose_framing(self, framing: str | None) -> str:
        framing = framing or FRAMING
        require_choice("framing", framing, FRAMINGS)
        return framing

    def _trainable_blocks(self, settings: "Settings", if_pretrained: int) -> int | None:
        if settings.trainable_blocks is not None:
            return settings.trainable_blocks
        name = settings.backbone
        whole = name in sources.UNTRAINED or name.endswith(".keras") or name.startswith(sources.OWN)
        return None if whole or settings.recipe or settings.init_from else if_pretrained

    # Tables.

    @abstractmethod
    def warnings(self, table: Table, unseen: Sequence[str]) -> list[str]:
        """What may not be meant. `unseen` holds the labels that no training row has."""

    def cut_warnings(self, table: Table, settings: "Settings") -> list[str]:
        """What of the table the model will not see."""
        return []

    @abstractmethod
    def hold_out_unseen(
        self, table: Table, share: float, pairs: Collection[str] | None, val_pairs: float, seed: int
    ) -> tuple[Record, ...]:
        """The rows of `systematic_split`."""

    @abstractmethod
    def describe_unseen(self, table: Table) -> tuple[dict[str, Any], str]:
        """What such a split keeps from training, as values and as a sentence."""

    def with_concepts(self, table: Table, settings: "Settings") -> Table:
        """The table, with the concepts that training needs."""
        return table

    def count_concepts(self, table: Table, settings: "Settings") -> tuple[int, bool]:
        """How many `with_concepts` would give, and whether that is only a bound."""
        return len(table.concepts), False

    def concepts_of_rows(self, table: Table, rows: Table, parser: str) -> Table:
        """Held-out `rows`, marked `train`, with concepts as a run's `table` got its own."""
        return rows

    @abstractmethod
    def require_ready(self, table: Table, settings: "Settings") -> None:
        """Raise if training would lack its concepts, or a parser that it needs."""

    def parser_version(self, table: Table, settings: "Settings", lays_out: bool) -> str | None:
        """Of the parser that makes the model's layouts, if it `lays_out` and needs one."""
        return None

    # Training.

    @abstractmethod
    def reader(
        self, examples: Examples, encoder: QuestionEncoder | None, text_encoder: Any, training: bool
    ) -> Reader:
        """Makes one row's arrays. `batches` explains the arguments."""

    @abstractmethod
    def encoder_of(self, model: Any, given: QuestionEncoder | None) -> QuestionEncoder | None:
        """What turns text into this task model's inputs. Raises if it needs one and has none."""

    @abstractmethod
    def build_model(self, backbone: Any, table: Table, settings: "Settings") -> Any:
        """One of this package's task models."""

    def starts_trained(self, model: Any) -> bool:
        """Whether this task model is worth keeping before any update."""
        return False

    def probe(
        self, model: Any, table: Table, settings: "Settings", tokens: Store | None = None
    ) -> AbstractContextManager[Callable[[], None]] | None:
        """A block in which the head is fitted to the frozen backbone, if it is to start so.

        It gives a function that undoes the fit. `tokens` are the frozen blocks' stored output.
        """
        return None

    def can_cross_validate(self, table: Table, settings: "Settings") -> bool:
        """Whether a regression on stored features can take the place of this run's epochs."""
        return False

    def cross_validate(self, model: Any, table: Table, settings: "Settings") -> "CrossValidation":
        """Fit this task model so."""
        raise NotImplementedError

    @abstractmethod
    def loss(self, model: Any, table: Table, settings: "Settings") -> Any:
        """The one that this task model trains on, unless it is given another."""

    @abstractmethod
    def keras_metric(self, table: Table, activation: str) -> Any:
        """Logs `metric`."""

    @abstractmethod
    def arguments_for(self, old: Any, table: Table, settings: "Settings") -> dict[str, Any]:
        """What changes in a model's arguments when it is carried over to another table."""

    @abstractmethod
    def named_units(self, model: Any) -> dict[int, tuple[int, Sequence[Any]]]:
        """By a weight's id: the axis that runs over labels or words, and the name of each place."""

    # Predicting and scoring.

    @abstractmethod
    def queries(self, rows: Sequence[Record]) -> Queries: ...

    @abstractmethod
    def accepts(self, queries: Queries) -> bool: ...

    @abstractmethod
    def accepts_unlabelled(self, table: Table) -> bool: ...

    def prepared(self, run: "Run", queries: Queries) -> Queries:
        """With all that the run knows of them, such as its own questions' trees."""
        return queries

    def check_queries(self, encoder: QuestionEncoder | None, queries: Queries) -> None:
        """Refuse a caller's queries that the model can't take whole, and warn of odd ones."""
        return

    @abstractmethod
    def outputs(self, run: "Run", queries: Queries, source: Source, title: str) -> Outputs: ...

    def all_outputs(
        self, run: "Run", rows: Sequence[Record], source: Source, title: str
    ) -> NDArray[Any]:
        """(rows, labels), with no bias added."""
        found = np.empty((len(rows), len(run.labels)), np.float32)
        unknown = []
        for index, row in enumerate(rows):
            if isinstance(row, OutOfFold):
                found[index] = row.outputs
            else:
                unknown.append(index)
        if unknown:
            queries = self.queries([rows[index] for index in unknown])
            for place, outputs in self.outputs(run, queries, source, title):
                found[unknown[place]] = outputs
        return found

    def best_labels(
        self, run: "Run", rows: Sequence[Record], source: Source, title: str
    ) -> list[str]:
        best = [""] * len(rows)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            queries = self.queries(rows[start : start + _ROWS_AT_ONCE])
            for index, outputs in self.outputs(run, queries, source, title):
                best[start + index] = run.labels[outputs.argmax()]
        return best

    @abstractmethod
    def score(
        self, run: "Run", rows: Sequence[Record], source: Source, title: str
    ) -> dict[str, Any]:
        """One split's scores."""

    @abstractmethod
    def headline(self, rows: Sequence[Record], labels: Sequence[str], ranks: NDArray[Any]) -> float:
        """`metric` alone, from each row's outputs for these labels."""

    # Serving.

    def require_new_labels(self, model: Any, labels: Sequence[str]) -> None:
        """Raise unless the model can be given outputs for exactly these labels."""
        raise InputError("only this package's classifier can score labels of your choice")
