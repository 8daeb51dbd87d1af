"""What the backends share, and what holds unless one of them says otherwise."""

import hashlib
import inspect
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any, Literal, NamedTuple

import keras
from keras import ops

from relvit_keras._typing import Tensor
from relvit_keras.backend.cpu_forms import cpu_has
from relvit_keras.backend.fine_tuning import fine_tuning_in
from relvit_keras.backend.internals import compiled_metrics
from relvit_keras.errors import InputError, some_of

# A batch's key whose width is one more than the rows that only pad it. See `OneDevice.pads`.
PADDING = "padding"
# `tf.data` passes on a reader's error only as text, inside one of its own.
_FROM_TF_DATA = re.compile(r"^relvit_keras\.errors\.InputError: (.+)", re.MULTILINE)
_MEMORY_FROM_TF_DATA = re.compile(r"^MemoryError: (.+)", re.MULTILINE)
_AMPERE = 8  # The first GPUs with bfloat16.
_descriptions: dict[str, "Described"] = {}

Logs = dict[str, Any]
Step = Literal["train", "test"]
Weights = Sequence[keras.Variable]
# A loss's gradient for each of some weights, or None where it has none.
Gradients = Sequence[Tensor | None]
# Runs a part of a forward pass, and returns its tensor. See `CommonModel._backpropagate`.
Apart = Callable[[Callable[[], Tensor]], Tensor]
# (x, y, sample_weight, apart) -> (loss, y_pred).
ForwardPass = Callable[[Any, Any, Any, Apart], tuple[Tensor, Any]]
# apart -> (the loss to differentiate, anything else).
Objective = Callable[[Apart], tuple[Tensor, Any]]


class CommonModel(keras.Model):
    """The half of `BaseModel` that is the same on every backend."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Keras would not pass `training` to an override that takes `**kwargs`, even to evaluate.
        if inspect.getfullargspec(self.compute_loss).varkw:
            self._compute_loss_has_training_arg = True

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Not in `compile`: Keras won't restore the optimizer of a model that overrides that.
        if name == "optimizer" and (rates := fine_tuning_in(value)) and self._knows_backbone():
            rates.follow(lambda: getattr(self._backbone(), "weights", []))

    @wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(keras.Model.fit).bind(self, *args, **kwargs)
        given = bound.arguments
        for data in (given.get("x"), given.get("validation_data")):
            _require_aligned(data, self._output_labels())
        callbacks = given.get("callbacks") or []
        if not isinstance(callbacks, keras.callbacks.CallbackList):  # `fit` tells those nothing.
            given["callbacks"] = [*self._own_callbacks(), *keras.tree.flatten(callbacks)]
        if rates := fine_tuning_in(getattr(self, "optimizer", None)):
            rates.warn_if_spent(more_steps=1)
        with ExitStack() as until_the_end:
            for callback in keras.tree.flatten(getattr(callbacks, "callbacks", callbacks)):
                if isinstance(callback, FitWatcher):
                    callback._before_fit(self, given.get("x"), until_the_end)
            if _can_run_ahead(given):
                given["callbacks"] = _RunningAhead(
                    given["callbacks"],
                    add_history=True,
                    model=self,
                    verbose=0,
                    epochs=given.get("epochs", 1),
                    steps=given["steps_per_epoch"],
                )
            with readers_errors():
                return super().fit(*bound.args[1:], **bound.kwargs)

    @wraps(keras.Model.evaluate)
    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        _require_aligned(x, self._output_labels())
        return super().evaluate(x, *args, **kwargs)

    def make_train_function(self, force: bool = False) -> None:
        self._before_training()
        super().make_train_function(force)

    # A train step, and the parts that any other is made of.

    def train_step(self, data: Any) -> Logs:
        def forward(x: Any, y: Any, sample_weight: Any, _: Any) -> tuple[Tensor, Any]:
            y_pred, x = self._training_outputs(self._call, x)
            return self._compute_loss(x, y, y_pred, sample_weight, training=True), y_pred

        gradients, _, logs = self._backpropagate(forward, data)
        self._on_each_replica(self._apply, gradients)
        return logs

    def _backpropagate(
        self, forward: ForwardPass, data: Any, split: Weights = (), share: Tensor = 1.0
    ) -> tuple[Gradients, Gradients, Logs]:
        """Run `forward` on a batch and go back through it, once. This also updates the metrics.

        Args:
            split: Weights whose gradient is wanted in two shares. `forward` is given a function,
                `apart`, and the second share is what comes back through the parts that it runs.
            share: The part of the whole batch that `data` is.

        Returns:
            The gradients of the trainable weights, the second share of `split`'s, and the logs.
        """
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)

        def objective(apart: Apart) -> tuple[Tensor, Any]:
            loss, y_pred = forward(x, y, sample_weight, apart)
            return self.optimizer.scale_loss(share * loss), (loss, y_pred)

        gradients, set_apart, (loss, y_pred) = self._gradients(objective, split)
        self._loss_tracker.update_state(loss, sample_weight=count_rows(data))
        return gradients, set_apart, self.compute_metrics(x, y, y_pred, sample_weight)

    def _apply(self, gradients: Gradients) -> Tensor:
        """Step the optimizer, and say whether that moved the weights."""
        if not gradients:
            warnings.warn("The model does not have any trainable weights.", stacklevel=2)
            return ops.array(False)
        before = _count_updates(self.optimizer)
        self._run_optimizer(gradients)
        return ops.not_equal(_count_updates(self.optimizer), before)

    # What a backend supplies.

    def _gradients(self, objective: Objective, split: Weights) -> tuple[Gradients, Gradients, Any]:
        """The two lists of `_backpropagate`, and what else `objective` returned."""
        raise NotImplementedError

    def _run_optimizer(self, gradients: Gradients) -> None:
        self.optimizer.apply(gradients, self.trainable_weights)

    def _on_each_replica(self, change: Callable[..., Any], *tensors: Any) -> None:
        """Make the same change to every copy of the variables."""
        change(*tensors)

    def _call(self, x: Any, **options: Any) -> Any:
        """The model, called as the backend's own steps call it."""
        return self(x, **options)

    # What a model may supply.

    def _training_outputs(self, call: Callable[..., Any], x: Any) -> tuple[Any, Any]:
        """`y_pred` and the `x` for `compute_loss`. `call` runs this model or one around it."""
        return call(x, training=True), x

    def _training_loss(
        self, compiled: keras.Model, x: Any, y: Any, logits: Tensor, sample_weight: Any
    ) -> Tensor:
        """This model's, by the loss of `compiled`, which is this model or one around it."""
        return keras.Model.compute_loss(compiled, x, y, logits, sample_weight)

    def _knows_backbone(self) -> bool:
        return True

    def _backbone(self) -> keras.Layer | None:
        return self.backbone

    def _own_callbacks(self) -> list[keras.callbacks.Callback]:
        """They come before those that `fit` is given."""
        return []

    def _before_training(self) -> None:
        """The last chance to add variables."""

    def _evaluation_logs(self, logs: Logs) -> Logs:
        return logs

    def _output_labels(self) -> Sequence[str] | None:
        model = self
        while isinstance(model, CommonModel) and hasattr(model, "task_model"):
            model = model.task_model
        return getattr(model, "labels", None) if isinstance(model, CommonModel) else None

    # A step's logs lack the costly metrics. Those of an epoch or an evaluation have them.

    def compute_metrics(self, *args: Any, **kwargs: Any) -> Logs:
        logs = super().compute_metrics(*args, **kwargs)
        unread = {metric.name for metric in self._costly_metrics() if metric.step}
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

    @contextmanager
    def _deferring_metrics(self, step: Step) -> Iterator[None]:
        costly = self._costly_metrics()
        for metric in costly:
            metric.step = step
        try:
            yield
        finally:
            for metric in costly:
                metric.step = None

    def _costly_metrics(self) -> list["Deferrable"]:
        """None if two share a name, since Keras then logs one under another."""
        given = [*compiled_metrics(self), *compiled_metrics(self, weighted=True)]
        costly = [one for one in given if isinstance(one, Deferrable) and one.is_costly]
        return costly if len({one.name for one in costly}) == len(costly) else []

    def _get_metrics_result_or_logs(self, logs: Logs) -> Logs:
        if not self._costly_metrics():
            return super()._get_metrics_result_or_logs(logs)
        return self._with_deferred(logs)

    def _with_deferred(self, logs: Logs) -> Logs:
        unread = [metric for metric in self._costly_metrics() if metric.name not in logs]
        return logs | {metric.name: metric._final_result() for metric in unread}

    def _batch_result(self, logs: Logs, return_dict: bool) -> Any:
        logs = self._with_deferred(logs)
        return logs if return_dict else self._flatten_metrics_in_order(logs)


class Deferrable(keras.metrics.Metric):
    """A metric that may be too costly to read after every step.

    Attributes:
        step: If it `is_costly`, the kind of step that its `BaseModel` is in. Nobody then reads
            its `result`.
    """

    is_costly = False
    step: Step | None = None

    def _final_result(self) -> float:
        """`result`, where it is known that nothing is being traced."""
        return float(self.result())


class FitWatcher(keras.callbacks.Callback):
    """A callback that needs more of `fit` than Keras tells. Only a `BaseModel` tells it.

    A training batch's logs may come to it as tensors, which the device may not have computed yet.
    """

    def _before_fit(self, model: keras.Model, x: Any, until_the_end: ExitStack) -> None:
        """Comes before anything is built. The stack is closed even after an exception."""


class _RunningAhead(keras.callbacks.CallbackList):
    """Keras's own turns each step's logs into floats, so the next step waits for the device."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        for callback in self.callbacks:
            callback.on_train_batch_end(batch, logs)


def _can_run_ahead(fit: Mapping[str, Any]) -> bool:
    """Whether `fit`'s arguments have a watcher, and nothing else that reads a step's logs."""
    if not isinstance(callbacks := fit["callbacks"], list):
        return False
    others = [one for one in callbacks if not isinstance(one, FitWatcher)]
    reads_logs = any(
        getattr(getattr(one, name), "__func__", None) is not getattr(keras.callbacks.Callback, name)
        for one in others
        for name in ("on_batch_end", "on_train_batch_end")
    )
    is_quiet = fit.get("verbose") == 0 and bool(fit.get("steps_per_epoch"))
    return is_quiet and others != callbacks and not reads_logs


@contextmanager
def readers_errors() -> Iterator[None]:
    """Raise an `InputError` or a `MemoryError` from inside `tf.data` as itself."""
    try:
        yield
    except Exception as error:
        if wrapped := _FROM_TF_DATA.findall(str(error)):
            raise InputError(wrapped[-1]) from error
        if wrapped := _MEMORY_FROM_TF_DATA.findall(str(error)):
            raise MemoryError(wrapped[-1]) from error
        raise


class Described(NamedTuple):
    """What `data.batches` tells of a dataset: its target columns, and how it frames images."""

    labels: list[str]
    framing: str


def dataset_name(description: Described) -> str:
    """The description is kept under this name, which `map`, `take` and the like pass on."""
    name = f"batches_{hashlib.sha256(json.dumps(description).encode()).hexdigest()}"
    _descriptions[name] = description
    return name


def description_of(dataset: Any) -> Described | None:
    name = dataset.options().dataset_name if hasattr(dataset, "element_spec") else None
    return _descriptions.get(name or "")


def _require_aligned(dataset: Any, labels: Sequence[str] | None) -> None:
    """Raise if a model with these outputs would be scored against other labels' columns."""
    description = description_of(dataset)
    if labels is None or description is None or (columns := description.labels) == list(labels):
        return
    message = (
        f"the model's labels are {some_of(list(labels))}, and the batches' are {some_of(columns)}. "
        "Make them with batches(..., labels=model.labels)"
    )
    if len(columns) != len(labels) or not set(columns).isdisjoint(labels):
        raise InputError(message)
    warnings.warn(message, stacklevel=3)  # These may be other names for the same classes.


class OneDevice:
    """The devices that the present distribution trains on. These are the answers without one."""

    def distribute(self) -> AbstractContextManager[None]:
        """A scope in which models are replicated on every device."""
        raise InputError(
            "Keras can't spread a model over devices on PyTorch. Use TensorFlow or JAX"
        )

    def count(self) -> int:
        return 1

    def process(self) -> int:
        return 0

    def shards(self) -> int:
        """How many processes each read their own part of a batch."""
        return 1

    def pads(self) -> bool:
        """Whether every batch must divide among the devices, even evaluation's last."""
        return False

    def gpu_generation(self) -> int:
        """The major number of the first GPU's compute capability, or 0 on a CPU."""
        raise NotImplementedError

    def is_faster_in_bfloat16(self) -> bool:
        if generation := self.gpu_generation():
            # Whoever turns TF32 off wants all of float32's digits.
            return generation >= _AMPERE and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
        return cpu_has("avx512_bf16") or cpu_has("amx_bf16")

    def loss_divisor(self) -> int:
        """What Keras has divided a loss by, since it sums the replicas' gradients."""
        return 1

    def from_all_hosts(self, number: int) -> list[int]:
        """Each process's number, once all have come this far."""
        return [number]

    def with_whole_batch(self, change: Callable[..., None], *tensors: Tensor) -> None:
        """Call `change` with every replica's rows of these tensors, by the end of the step."""
        change(*tensors)

    def local_predictor(self, model: keras.Model) -> Callable[[Any], Any]:
        """`predict_on_batch`, on one device and with no other process taking part."""
        return model.predict_on_batch


def as_train_step(step: Callable[[Any, Any], Logs]) -> Callable[..., Any]:
    @wraps(step)
    def train_step(model: Any, data: Any) -> Logs:
        with model._deferring_metrics("train"):
            return step(model, data)

    return train_step


def repeatable_draws(seed: int, batches_done: int) -> list[keras.callbacks.Callback]:
    """None: every draw comes from a seed generator, which a checkpoint holds."""
    return []


def hide_gpus_from_tensorflow() -> None:
    """On another backend it only reads files, and would claim all of the GPU's memory."""
    if keras.backend.backend() != "tensorflow" and (tf := sys.modules.get("tensorflow")):
        with suppress(RuntimeError):  # Too late: the user's own code has started it.
            tf.config.set_visible_devices([], "GPU")


def values_of(variable: keras.Variable) -> Any:
    return variable.numpy()


def move_towards(averages: Weights, weights: Weights, rate: Tensor) -> None:
    for average, weight in zip(averages, weights, strict=True):
        average.assign_add(ops.cast(rate, average.dtype) * ops.subtract(weight, average))


def depthwise_conv(x: Tensor, kernel: Tensor) -> Tensor:
    return ops.depthwise_conv(x, kernel, padding="same", data_format="channels_last")


def optimizers_in(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers that move weights, inside any that only scale the loss or share them out."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return optimizers_in(optimizer.inner_optimizer)
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):
        return list(optimizer.optimizers)
    return [optimizer]


def accumulated_parts(optimizer: keras.Optimizer | None) -> int:
    """How many batches make one update."""
    return (optimizer and optimizers_in(optimizer)[0].gradient_accumulation_steps) or 1


def count_rows(data: Any) -> Tensor:
    return ops.shape(next(part for part in keras.tree.flatten(data) if part is not None))[0]


def _count_updates(optimizer: keras.Optimizer) -> Tensor:
    """A number that grows when the weights move: not on an overflow, nor while accumulating."""
    return ops.sum(ops.stack([ops.copy(inner.iterations) for inner in optimizers_in(optimizer)]))
