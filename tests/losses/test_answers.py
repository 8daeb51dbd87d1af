import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

from relvit_keras.losses import AnswerLoss
from relvit_keras.metrics import AnswerAccuracy

LOGITS = np.float32([[2, 0, -1], [0.5, 3, 1], [1, 2, 4]])


def test_softmax_loss_shares_a_row_among_its_answers():
    chances = softmax(LOGITS, axis=1)
    expected = log_loss([0, 0, 2], chances[[0, 1, 1]], sample_weight=[2, 1, 1], labels=range(3))
    scores = np.float32([[1, 0, 0], [1, 0, 1], [0, 0, 0]])
    assert float(AnswerLoss()(scores, LOGITS)) == pytest.approx(expected * 2 / 3, rel=1e-5)


def test_binary_loss_sums_over_answers():
    scores = np.float32([[1, 0, 0.3], [0.6, 0, 1], [0, 0, 0]])
    expected = -(scores * np.log(expit(LOGITS)) + (1 - scores) * np.log(expit(-LOGITS))).sum() / 3
    loss = AnswerLoss.from_config(AnswerLoss(binary=True).get_config())
    assert float(loss(scores, LOGITS)) == pytest.approx(expected, rel=1e-5)


def test_accuracy_is_the_best_answers_score():
    scores = np.float32([[1, 1, 0], [1, 0.5, 0], [1, 0, 0]])
    assert float(AnswerAccuracy()(scores, LOGITS)) == pytest.approx(50)


@pytest.mark.parametrize("score", [AnswerLoss, AnswerAccuracy])
def test_answer_indices_are_refused(score):
    with pytest.raises(ValueError, match="each label or answer needs a target score"):
        score()(np.float32([0, 1, 2]), LOGITS)
