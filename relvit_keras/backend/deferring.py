"""Metrics that are too costly to read after every step, and are read once, at the end."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Literal

import keras

from relvit_keras.backend.internals import compiled_metrics

Step = Literal["train", "test"]
_step: ContextVar[Step | None] = ContextVar("step", default=None)


class Deferrable(keras.metrics.Metric):
    """If it `is_costly`, nobody reads its `result` during a `present_step`."""

    is_costly = False

    def _final_result(self) -> float:
        """`result`, where it is known that nothing is being traced."""
        return float(self.result())


def present_step() -> Step | None:
    """The kind of step that a `Deferring` model is in, if any."""
    return _step.get()


@contextmanager
def _within(step: Step) -> Iterator[None]:
    token = _step.set(step)
    try:
        yield
    finally:
        _step.reset(token)


class Deferring(keras.Model):
    """Its steps' logs lack the costly metrics. Those of an epoch or an evaluation have them."""

    def compute_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        logs = super().compute_metrics(*args, **kwargs)
        unread = {metric.name for metric in self._costly_metrics()} if present_step() else ()
        return {name: value for name, value in logs.items() if name not in unread}

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        logs = super().train_on_batch(x, y, sample_weight, class_weight, return_dict=True)
        return self._batch_result(logs, return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        logs = super().test_on_batch(x, y, sample_weight, return_dict=True)
        return self._batch_result(logs, return_dict)

    def _stepping(self, step: Step) -> AbstractContextManager[None]:
        return _within(step) if self._costly_metrics() else nullcontext()

    def _costly_metrics(self) -> list[Deferrable]:
        """None if two share a name, since Keras then logs one under another."""
        given = [*compiled_metrics(self), *compiled_metrics(self, weighted=True)]
        costly = [one for one in given if isinstance(one, Deferrable) and one.is_costly]
        return costly if len({one.name for one in costly}) == len(costly) else []

    def _get_metrics_result_or_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        if not self._costly_metrics():
            return super()._get_metrics_result_or_logs(logs)
        return self._with_deferred(logs)

    def _with_deferred(self, logs: dict[str, Any]) -> dict[str, Any]:
        unread = [metric for metric in self._costly_metrics() if metric.name not in logs]
        return logs | {metric.name: metric._final_result() for metric in unread}

    def _batch_result(self, logs: dict[str, Any], return_dict: bool) -> Any:
        logs = self._with_deferred(logs)
        return logs if return_dict else self._flatten_metrics_in_order(logs)
