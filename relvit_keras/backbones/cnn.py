"""A few convolutions, for small drawn images."""

from typing import Any

import keras
from keras import layers

from relvit_keras.backbones.sources import CNN_WIDTHS


def tiny_cnn(dtype: Any = None) -> keras.Model:
    """Three blocks of a stride-2 convolution, batch norm and ReLU."""
    x = images = keras.Input((None, None, 3))
    for index, width in enumerate(CNN_WIDTHS):
        x = layers.Conv2D(width, 3, 2, "same", use_bias=False, dtype=dtype, name=f"conv_{index}")(x)
        x = layers.BatchNormalization(momentum=0.9, dtype=dtype, name=f"norm_{index}")(x)
        x = layers.ReLU(dtype=dtype, name=f"relu_{index}")(x)
    model = keras.Model(images, x, name="tiny_cnn")
    model.dtype_policy = model.layers[-1].dtype_policy
    return model


def block_groups(model: keras.Model) -> list[list[keras.Layer]]:
    return [
        [model.get_layer(f"{kind}_{index}") for kind in ("conv", "norm")]
        for index in range(len(CNN_WIDTHS))
    ]
