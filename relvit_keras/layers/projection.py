"""The head that the auxiliary losses look through."""

from typing import Any

import keras

from relvit_keras._typing import Shape, Tensor


class ProjectionHead(keras.layers.Layer):
    """Dense(C), GELU, Dense(C), on the last axis."""

    def build(self, input_shape: Shape) -> None:
        def dense(name: str, **kwargs: Any) -> keras.layers.Dense:
            # PyTorch's default. Keras's own is larger, and the temperatures multiply these logits
            # by 10 and by 25; a fixed small scale would leave a narrow head's targets uniform.
            initializer = keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
            layer = keras.layers.Dense(
                input_shape[-1],
                kernel_initializer=initializer,
                dtype=self.dtype_policy,
                name=name,
                **kwargs,
            )
            layer.build(input_shape)
            return layer

        self.hidden = dense("hidden", activation="gelu")
        self.logits = dense("logits")

    def call(self, features: Tensor) -> Tensor:
        return self.logits(self.hidden(features))
