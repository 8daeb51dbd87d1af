"""What the package needs of Keras that Keras keeps private."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import keras

from relvit_keras._typing import Tensor

_ONE_LOADER = threading.RLock()


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """`layer` and every layer inside it, parents first."""
    return layer._flatten_layers()


def avoid_cudnn_attention(model: keras.Layer) -> None:
    """On JAX. Its backward pass rejects an odd count of tokens, and Keras logs each traceback."""
    if keras.backend.backend() == "jax":
        for layer in all_layers(model):
            if isinstance(layer, keras.layers.MultiHeadAttention):
                layer._flash_attention = False


@contextmanager
def skipping_random_kernels() -> Iterator[None]:
    """For layers whose weights are about to be loaded. Drawing them takes as long as that does."""

    def zeros_here(initializer: Any, shape: Any, dtype: Any = None, **options: Any) -> Tensor:
        is_here = threading.get_ident() == loader
        return (
            keras.ops.zeros(shape, dtype) if is_here else draw(initializer, shape, dtype, **options)
        )

    with _ONE_LOADER:
        loader, draw = threading.get_ident(), keras.initializers.VarianceScaling.__call__
        with patch.object(keras.initializers.VarianceScaling, "__call__", zeros_here):
            yield


def own_statistics(layer: keras.Layer) -> list[keras.Variable]:
    """The weights that `layer` itself made to be changed without a gradient."""
    return layer._non_trainable_variables


def compiled_loss(model: keras.Model, y: Tensor, outputs: Tensor, sample_weight: Tensor) -> Tensor:
    """The loss given to `compile`, without the regularisers that `compute_loss` adds."""
    return model._compile_loss(y, outputs, sample_weight)


def compiled_metrics(model: keras.Model, weighted: bool = False) -> list[Any]:
    """As they were given to `compile`: its `metrics`, or its `weighted_metrics`."""
    name = "_user_weighted_metrics" if weighted else "_user_metrics"
    given = getattr(getattr(model, "_compile_metrics", None), name, None)
    return keras.tree.flatten(given or [])
