"""The TensorFlow backend."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from relvit_keras._typing import Tensor
from relvit_keras.backend import base, mirrored
from relvit_keras.backend.base import (
    CommonModel,
    ForwardPass,
    Gradients,
    Logs,
    Objective,
    OneDevice,
    Step,
    Weights,
    as_train_step,
)
from relvit_keras.backend.cpu_forms import in_cpu_forms
from relvit_keras.errors import InputError


class BaseModel(CommonModel):
    train_step = as_train_step(CommonModel.train_step)

    def test_step(self, data: Any) -> Logs:
        if self._is_mirrored():
            mirrored.on_any_rows(self, super().test_step, data)
            return self._evaluation_logs(mirrored.joint_logs(self))
        with self._deferring_metrics("test"):
            return self._evaluation_logs(super().test_step(data))

    def make_train_function(self, force: bool = False) -> None:
        with self.distribute_strategy.scope():
            super().make_train_function(force)

    def _gradients(self, objective: Objective, split: Weights) -> tuple[Gradients, Gradients, Any]:
        outputs, cuts = [], []

        def apart(part: Callable[[], Tensor]) -> Tensor:
            """The gradient stops at its output, and is taken on from there afterwards."""
            outputs.append(part())
            cuts.append(tf.stop_gradient(outputs[-1]))
            tape.watch(cuts[-1])
            return cuts[-1]

        with tf.GradientTape(persistent=bool(split)) as tape:
            loss, more = objective(apart)
        gradients, at_cuts = tape.gradient(loss, (self.trainable_weights, cuts))
        reached = [(x, g) for x, g in zip(outputs, at_cuts, strict=True) if g is not None]
        if not reached:
            return gradients, [None] * len(split), more
        ends, upstream = zip(*reached, strict=True)
        return gradients, tape.gradient(ends, split, upstream), more

    def _backpropagate(
        self, forward: ForwardPass, data: Any, split: Weights = (), share: Tensor = 1.0
    ) -> tuple[Gradients, Gradients, Logs]:
        if self._is_mirrored():
            return mirrored.backpropagate(self, forward, data, split)
        return super()._backpropagate(forward, data, split, share)

    def _on_each_replica(self, change: Callable[..., Any], *tensors: Any) -> None:
        if self._is_mirrored():
            mirrored.on_each_replica(self, change, *tensors)
        else:
            change(*tensors)

    def _run_optimizer(self, gradients: Gradients) -> None:
        if self._is_mirrored():
            mirrored.apply_summed(self.optimizer, gradients, self.trainable_weights)
        else:
            super()._run_optimizer(gradients)

    def _deferring_metrics(self, step: Step) -> Any:
        """Replicas keep a metric's state apart, and `mirrored` joins it after every step."""
        return nullcontext() if self._is_mirrored() else super()._deferring_metrics(step)

    def _make_function(self, step_function: Callable[[Any], Any]) -> Any:
        jit_compile = self.jit_compile
        if not (jit_compile or self.run_eagerly):
            step_function = in_cpu_forms(self._backbone())(step_function)
        # XLA can't span replicas, so `mirrored` compiles the parts that each runs alone.
        self._jit_compile = jit_compile and not self._is_mirrored()
        function = super()._make_function(step_function)
        self._jit_compile = jit_compile
        return function

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras would leave this to the first trace of the step, and then trace all of it again."""
        if iterator is not None:
            dataset = iterator.data_adapter.get_tf_dataset()
            if not isinstance(dataset, tf.data.Dataset):
                return super()._maybe_symbolic_build(iterator)
            data_batch = dataset.element_spec
        with self.distribute_strategy.scope():
            self._symbolic_build(data_batch=data_batch)

    @property
    def _default_save_signature(self) -> Any:
        """Every export traces it. Keras's has only the built shapes, and so lacks the question."""
        return None if hasattr(self, "encoder") else super()._default_save_signature

    def _resolve_auto_jit_compile(self) -> bool:
        return bool(tf.config.list_logical_devices("GPU")) and mirrored.model_supports_jit(self)

    def _is_mirrored(self) -> bool:
        strategy = self.distribute_strategy
        if isinstance(strategy, tf.distribute.MirroredStrategy):
            return True
        if strategy.num_replicas_in_sync > 1:
            raise InputError(
                f"{type(strategy).__name__} would not keep the replicas' state equal. On one host "
                "use MirroredStrategy, and over several the JAX backend"
            )
        return False


class Devices(OneDevice):
    def distribute(self) -> AbstractContextManager[None]:
        found = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        return tf.distribute.MirroredStrategy(found).scope()

    def count(self) -> int:
        return tf.distribute.get_strategy().num_replicas_in_sync

    def gpu_generation(self) -> int:
        if not (gpus := tf.config.get_visible_devices("GPU")):
            return 0
        return tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", [0])[0]

    def loss_divisor(self) -> int:
        return self.count()

    def with_whole_batch(self, change: Callable[..., None], *tensors: Tensor) -> None:
        if self.count() == 1 or tf.distribute.in_cross_replica_context():
            change(*tensors)
        else:
            mirrored.with_whole_batch(change, tensors)

    def local_predictor(self, model: keras.Model) -> Callable[[Any], Any]:
        predict = model.predict_on_batch
        if self.count() > 1:
            predict = tf.function(lambda inputs: model(inputs, training=False))
        return in_cpu_forms(model)(predict)


outside_trace = tf.init_scope
depthwise_conv = base.depthwise_conv
move_towards = base.move_towards
repeatable_draws = base.repeatable_draws


def values_of(variable: keras.Variable) -> Any:
    return np.asarray(tf.convert_to_tensor(variable.value))  # A variable copies before it changes.


def read_rows(variable: keras.Variable, indices: Tensor) -> Tensor:
    return tf.gather(variable.value, indices)  # `ops.take` would first copy the whole variable.


def read_cells(variable: keras.Variable, rows: Tensor, columns: Tensor) -> Tensor:
    # XLA can gather cells only from a tensor. Outside XLA, making one would copy the variable.
    is_compiled = tf.__internal__.get_enclosing_xla_context() is not None
    source = tf.convert_to_tensor(variable.value) if is_compiled else variable.value
    return tf.gather_nd(source, tf.stack([rows, columns], axis=1))


def write_rows(variable: keras.Variable, indices: Tensor, rows: Tensor) -> None:
    if isinstance(variable.value, tf.Variable):
        variable.value.scatter_update(tf.IndexedSlices(rows, indices))
    else:  # In a stateless scope the value is a plain tensor.
        variable.assign(tf.tensor_scatter_nd_update(variable.value, indices[:, None], rows))


def add_to_rows(variable: keras.Variable, indices: Tensor, rows: Tensor) -> None:
    variable.value.scatter_add(tf.IndexedSlices(rows, indices))


def compiling_for_cpu() -> bool:
    if tf.executing_eagerly() or tf.config.list_logical_devices("GPU"):
        return False
    return tf.__internal__.get_enclosing_xla_context() is not None


def free_gpu_memory() -> float:
    if not tf.config.list_logical_devices("GPU"):
        return math.inf
    # Only a session tells the size of the pool.
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        first = next(device for device in session.list_devices() if device.device_type == "GPU")
    return first.memory_limit_bytes - tf.config.experimental.get_memory_info("GPU:0")["current"]
