import numpy as np
import pytest
import torch

from relvit_keras.losses import InteractionLoss


@pytest.mark.parametrize(("options", "weight"), [({}, 10.0), ({"pos_weight": 2.5}, 2.5)])
def test_equals_pytorchs_weighted_cross_entropy(options, weight):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (6, 5)).astype("float32")
    logits[0, :2] = 200, -200
    targets = (rng.random((6, 5)) < 0.3).astype("float32")
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        torch.tensor(logits), torch.tensor(targets), pos_weight=torch.tensor(weight)
    )
    loss = InteractionLoss.from_config(InteractionLoss(**options).get_config())
    assert float(loss(targets, logits)) == pytest.approx(float(expected), rel=1e-5)
