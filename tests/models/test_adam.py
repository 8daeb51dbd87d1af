import keras
import numpy as np
from keras import ops

from relvit_keras.backend.adam import Adam


def test_it_moves_weights_as_keras_s_own_does():
    gradients = np.random.default_rng(0).normal(size=(5, 4, 3)) * [1, 1e-3, 1e-8]
    ends = []
    for kind in (Adam, keras.optimizers.Adam):
        weight, optimizer = keras.Variable(np.zeros((4, 3), "float32")), kind(0.1, epsilon=1e-8)
        for gradient in gradients:
            optimizer.apply([ops.array(gradient, "float32")], [weight])
        ends.append([variable.numpy() for variable in (weight, *optimizer.variables)])
    for ours, theirs in zip(*ends, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)
