"""A few convolutions, for small drawn images. Importing this loads no backend."""

from typing import Any

from relvit_keras.backbones.family import Blocks, Config, Family
from relvit_keras.backbones.sources import strided

_WIDTHS = (16, 32, 64)


def tiny_cnn(dtype: Any = None) -> Any:
    """Three blocks of a stride-2 convolution, batch norm and ReLU."""
    import keras
    from keras import layers

    x = images = keras.Input((None, None, 3))
    for index, width in enumerate(_WIDTHS):
        x = layers.Conv2D(width, 3, 2, "same", use_bias=False, dtype=dtype, name=f"conv_{index}")(x)
        x = layers.BatchNormalization(momentum=0.9, dtype=dtype, name=f"norm_{index}")(x)
        x = layers.ReLU(dtype=dtype, name=f"relu_{index}")(x)
    model = keras.Model(images, x, name="tiny_cnn")
    model.dtype_policy = model.layers[-1].dtype_policy
    return model


class TinyCNN(Family):
    name = "tiny_cnn"

    def token_shape(self, name: str, config: Config, image_size: int) -> tuple[int, int] | None:
        shape = strided(image_size, 2 ** len(_WIDTHS)) ** 2, _WIDTHS[-1]
        return shape if name == self.name else None

    def holds(self, extractor: Any) -> bool:
        return bool(extractor.name == self.name)

    def block_groups(self, extractor: Any) -> Blocks:
        return [
            [extractor.get_layer(f"{kind}_{index}") for kind in ("conv", "norm")]
            for index in range(len(_WIDTHS))
        ]
