import numpy as np
import pytest
from sklearn.calibration import _sigmoid_calibration
from sklearn.metrics import log_loss

from brainvote.splits import compute_balanced_weights
from brainvote.tasks.base import find_first_minimum
from brainvote.tasks.classification import MIN_CALIBRATION_SLOPE, PlattCalibrator
from brainvote.tasks.logistic import compute_binary_log_loss, compute_sigmoid

LABELS = (np.arange(60) % 4 == 0).astype(int)
NOISE = np.random.default_rng(0).normal(size=60)


@pytest.mark.parametrize("weights", [np.ones(60), compute_balanced_weights(LABELS)])
def test_sigmoids_and_log_loss_match_scikit_learn(weights):
    outputs = np.array([NOISE + LABELS, 5 + (NOISE + 10 * LABELS), (NOISE + 2 * LABELS) / 50])
    logits = PlattCalibrator.fit(outputs, LABELS, weights).compute_logits(outputs)
    for row, row_logits in zip(outputs, logits, strict=True):
        slope, intercept = _sigmoid_calibration(row, LABELS, weights)
        np.testing.assert_allclose(
            compute_sigmoid(row_logits), compute_sigmoid(-slope * row - intercept), atol=1e-4
        )
        expected = log_loss(LABELS, compute_sigmoid(row_logits), sample_weight=weights)
        assert compute_binary_log_loss(row_logits, LABELS, weights) == pytest.approx(expected)


@pytest.mark.parametrize("output", [NOISE - 2 * LABELS, np.full(60, -1.0), 1e-5 * LABELS])
def test_inverted_or_flat_output_gives_base_rate_with_positive_slope(output):
    calibrator = PlattCalibrator.fit(output[None], LABELS, np.ones(60))
    assert calibrator.slopes == [MIN_CALIBRATION_SLOPE]
    np.testing.assert_allclose(compute_sigmoid(calibrator.compute_logits(output)), 0.25, atol=0.02)


def test_find_first_minimum_breaks_ties_by_order():
    assert find_first_minimum(np.array([0.6, 0.5 + 1e-12, 0.5])) == 1
