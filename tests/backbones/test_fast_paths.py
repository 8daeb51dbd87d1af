"""PVTv2's cheaper forms give the values and gradients of the plain ones."""

import numpy as np
import pytest
import torch
from keras import ops

from relvit_keras.models import pvt
from relvit_keras.models.pvt import ReducedAttention
from tests.helpers import BACKEND, assert_all_close, compiled, gradients, to_numpy

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("float32")


def with_random_weights(layer, shape):
    layer.build(shape)
    layer.set_weights([normal(*weight.shape) / 3 for weight in layer.weights])
    return layer


@pytest.mark.quick_on("tensorflow")
@pytest.mark.skipif(BACKEND == "torch", reason="it has its own convolution, and never XLA")
def test_shifted_products_have_the_gradients_of_a_convolution():
    x, kernel, probe = normal(2, 4, 5, 3), normal(3, 3, 3), normal(2, 4, 5, 3)
    maps, filters = (torch.tensor(array, requires_grad=True) for array in (x, kernel))
    mixed = torch.conv2d(
        maps.permute(0, 3, 1, 2), filters.permute(2, 0, 1)[:, None], padding=1, groups=3
    )
    expected = torch.autograd.grad(mixed.permute(0, 2, 3, 1), [maps, filters], torch.tensor(probe))

    weighed = compiled(lambda x, kernel: ops.sum(pvt._by_shifts(x, kernel) * probe))
    assert_all_close(gradients(weighed, x, kernel), [part.numpy() for part in expected], atol=1e-4)


@pytest.mark.parametrize("heads", [1, 2])
def test_folded_attention_equals_the_plain_one(heads, monkeypatch):
    x, probe = normal(2, 8, 8, 16), normal(2, 8, 8, 16)
    layer = with_random_weights(ReducedAttention(16, heads, 4, 1e-6), x.shape)
    assert layer._folding_pays(64, 4)

    def outcome():
        return [to_numpy(layer(x)), *gradients(lambda x: ops.sum(ops.multiply(layer(x), probe)), x)]

    folded = outcome()
    monkeypatch.setattr(ReducedAttention, "_folding_pays", lambda *_: False)
    assert_all_close(folded, outcome(), atol=1e-4)
