import numpy as np
import pytest
import torch

from relvit_keras.losses import SoftmaxLoss


def test_is_pytorchs_cross_entropy_over_the_seen_labels():
    logits = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")
    targets = np.float32([[1, 0, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0]])
    shares = torch.tensor([[1, 0, 0], [0.5, 0, 0.5], [0, 0, 0]])
    expected = torch.nn.functional.cross_entropy(torch.tensor(logits[:, [0, 1, 3]]), shares)
    loss = SoftmaxLoss.from_config(SoftmaxLoss(unseen=[2]).get_config())
    assert float(loss(targets, logits)) == pytest.approx(float(expected), abs=1e-6)
