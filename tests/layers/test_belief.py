import itertools
import json

import numpy as np
import pytest
from keras import ops

from relvit_keras import InputError
from relvit_keras.layers import LoopyBeliefPropagation
from tests.helpers import compiled, gradients, quick_compiler, to_numpy


def by_equation_5(unary, pairwise, iterations):
    """Message by message, summing over the sender's parents, in float64."""
    count, parents = unary.shape
    messages = np.ones((count, count, parents))
    for _ in range(iterations):
        old = messages.copy()
        for i, j in itertools.permutations(range(count), 2):
            belief = unary[i] * np.delete(old[:, i], [i, j], axis=0).prod(axis=0)
            message = np.exp(pairwise[i, j] * np.eye(parents)) @ belief
            messages[i, j] = message / message.sum()
    beliefs = unary * messages.prod(axis=0)
    return beliefs / beliefs.sum(axis=1, keepdims=True)


def problem(count=4, parents=3, seed=0):
    rng = np.random.default_rng(seed)
    pairwise = rng.normal(size=(count, count))
    return rng.dirichlet(np.ones(parents), count), pairwise + pairwise.T


def batch_of_one(*arrays):
    return [ops.convert_to_tensor(np.float32([array])) for array in arrays]


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(lambda function: function, marks=pytest.mark.slow_on("jax")),
        pytest.param(compiled, marks=pytest.mark.slow_on("torch")),
    ],
    ids=["plain", "compiled"],
)
def test_equals_the_reference(test_data, run):
    cases = json.loads((test_data / "reference" / "belief_propagation.json").read_text())
    layers = [LoopyBeliefPropagation(case["iterations"]) for case in cases]
    inputs = [batch_of_one(case["unary"], case["pairwise"]) for case in cases]

    def route_all(inputs):
        return [layer.call(*pair) for layer, pair in zip(layers, inputs, strict=True)]

    with quick_compiler():
        for routing, case in zip(run(route_all)(inputs), cases, strict=True):
            np.testing.assert_allclose(to_numpy(routing)[0], case["routing"], atol=1e-5, rtol=0)


@pytest.mark.parametrize("iterations", [0, 1, 3])
def test_equals_the_uncollapsed_messages(iterations):
    routing = LoopyBeliefPropagation(iterations)(*batch_of_one(*problem()))
    np.testing.assert_allclose(to_numpy(routing)[0], by_equation_5(*problem(), iterations), 1e-4)


def test_two_capsules_get_their_exact_marginals():
    unary, pairwise = problem(count=2)
    joint = np.outer(*unary) * np.exp(pairwise[0, 1] * np.eye(3))
    routing = to_numpy(LoopyBeliefPropagation()(*batch_of_one(unary, pairwise)))[0]
    np.testing.assert_allclose(routing, [joint.sum(1), joint.sum(0)] / joint.sum(), atol=1e-6)


@pytest.mark.parametrize("tied", [pytest.param(False, marks=pytest.mark.slow_on("jax")), True])
def test_gradient_matches_finite_differences(tied):
    # With two parents, even unaries and no scores, every maximum inside is a tie.
    arrays = (np.full((3, 2), 0.5), np.zeros((3, 3))) if tied else problem()
    probe = np.random.default_rng(1).normal(size=arrays[0].shape).astype("float32")
    layer = LoopyBeliefPropagation()
    actual = gradients(lambda *xs: ops.sum(ops.multiply(layer(*xs), probe)), *batch_of_one(*arrays))

    for which, array in enumerate(arrays):
        for place in np.ndindex(array.shape):
            sides = []
            for step in (1e-6, -1e-6):
                moved = [array.copy() for array in arrays]
                moved[which][place] += step
                sides.append(np.sum(by_equation_5(*moved, 2) * probe))
            expected = (sides[0] - sides[1]) / 2e-6
            assert actual[which][0][place] == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.slow_on("jax")
@pytest.mark.parametrize("dtype", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_stays_finite_at_the_extremes(dtype):
    soft, pairwise = problem()
    unaries = [soft, np.eye(3)[[0, 0, 1, 2]], np.eye(3)[[1, 1, 1, 1]]]
    scores = [np.full((4, 4), 2000), np.full((4, 4), -2000), 2000 * np.sign(pairwise), pairwise]
    unary, pairwise = map(np.float32, zip(*itertools.product(unaries, scores), strict=True))
    layer = LoopyBeliefPropagation(dtype=dtype)

    routing = to_numpy(layer(unary, pairwise))
    np.testing.assert_allclose(routing.sum(axis=-1), 1, atol=1e-5)
    np.testing.assert_allclose(routing[4:], unary[4:], atol=1e-6)  # No score moves a certainty.
    for gradient in gradients(lambda *xs: ops.sum(layer(*xs) ** 2), unary, pairwise):
        assert np.isfinite(gradient).all()


def test_has_no_weights_and_checks_its_argument():
    layer = LoopyBeliefPropagation.from_config(LoopyBeliefPropagation(3).get_config())
    layer(*batch_of_one(*problem()))
    assert (layer.iterations, layer.weights) == (3, [])
    with pytest.raises(InputError, match="0 or more"):
        LoopyBeliefPropagation(-1)
