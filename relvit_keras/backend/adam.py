"""Keras's Adam, with TensorFlow's single kernel for its update where that can serve."""

from typing import Any

import keras
from keras import ops

from relvit_keras._typing import Tensor


class Adam(keras.optimizers.Adam):
    """It has no `amsgrad`. Its name is in the paths of a saved optimizer's variables."""

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        if keras.backend.backend() != "tensorflow":
            return super().update_step(gradient, variable, learning_rate)
        import tensorflow as tf

        index = self._get_variable_index(variable)
        mean, square = self._momentums[index].value, self._velocities[index].value
        if isinstance(gradient, tf.IndexedSlices) or isinstance(
            mean, tf.distribute.DistributedValues
        ):
            return super().update_step(gradient, variable, learning_rate)
        rate, step, beta_1, beta_2, epsilon, gradient = (
            ops.cast(value, mean.dtype)
            for value in (
                learning_rate, self.iterations + 1, self.beta_1, self.beta_2, self.epsilon, gradient
            )
        )  # fmt: skip
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=mean.handle,
            v=square.handle,
            beta1_power=beta_1**step,
            beta2_power=beta_2**step,
            lr=rate,
            beta1=beta_1,
            beta2=beta_2,
            epsilon=epsilon,
            grad=gradient,
        )
