"""A trained model, with all that stands between a query and its scores."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from relvit_keras.data.tables.records import Table
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.progress import progress
from relvit_keras.tasks.sources import Source

IMAGES_IN_A_BATCH = 32


@dataclass(frozen=True)
class Predictor:
    """What a task needs of a run.

    Attributes:
        activation: What makes scores of the model's outputs.
        is_exclusive: Whether it trained to choose one label.
        parser_version: Of the parser that made its training layouts, if one did.
        own_rows: Reads the table that it trained on.
        offsets: Added to the model's outputs.
        replay: Gives those from pixels, in place of `model`.
    """

    model: Any
    labels: list[str]
    source: Source
    activation: str
    is_exclusive: bool
    encoder: QuestionEncoder | None
    parser_version: str | None
    own_rows: Callable[[], Table]
    offsets: NDArray[Any] | None = None
    replay: Callable[[NDArray[Any]], NDArray[Any]] | None = None
    _input_keys: dict[tuple[str, ...], Any] = field(default_factory=dict)

    def __call__(self, batch: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        outputs = self.replay(batch["image"]) if self.replay else self._model_outputs(batch)
        outputs = np.asarray(outputs, float)
        return outputs if self.offsets is None else outputs + self.offsets

    def _model_outputs(self, batch: Mapping[str, NDArray[Any]]) -> Any:
        from relvit_keras.models import wrapping

        if (names := tuple(batch)) not in self._input_keys:  # Finding them may trace the model.
            self._input_keys[names] = wrapping.keys_for(self.model, batch)
        return wrapping.predict_rows(self.model, wrapping.pick(batch, self._input_keys[names]))

    def scores(self, outputs: NDArray[Any]) -> NDArray[Any]:
        """From 0 to 1."""
        if self.activation == "softmax":
            return scipy.special.softmax(outputs, axis=-1)
        return scipy.special.expit(outputs) if self.activation == "sigmoid" else outputs

    def ranks(self, outputs: NDArray[Any]) -> NDArray[Any]:
        """In the order of the scores, across images too, but with no ties where those saturate."""
        if self.activation == "softmax":
            return scipy.special.log_softmax(outputs, axis=-1)
        return outputs


def image_batches(count: int, title: str) -> Iterator[slice]:
    starts = progress(range(0, count, IMAGES_IN_A_BATCH), title)
    return (slice(start, start + IMAGES_IN_A_BATCH) for start in starts)
