"""A batched Newton solver for small logistic regressions: calibration, stacking and ridge."""

import numpy as np

from brainvote.utils.typing import FloatArray, IntArray

_MAX_NEWTON_STEP_COUNT = 50
_MAX_STEP_HALVING_COUNT = 30


def compute_sigmoid(logits: FloatArray) -> FloatArray:
    """Return the logistic function of `logits`, without overflow."""
    return np.exp(-np.logaddexp(0, -logits))


def compute_binary_log_loss(
    logits: FloatArray, targets: FloatArray | IntArray, weights: FloatArray
) -> FloatArray:
    """Return the weighted mean log loss over the last axis of `logits`."""
    return (np.logaddexp(0, logits) - targets * logits) @ weights / weights.sum()


def fit_logistic_regression(
    design: FloatArray,
    targets: FloatArray | IntArray,
    weights: FloatArray,
    penalty: FloatArray,
    offset: FloatArray | float = 0,
) -> FloatArray:
    """Minimize the summed log loss plus ½ Σ penalty · coefficient² by damped Newton steps.

    Parameters
    ----------
    design : shape (problem_count, scan_count, term_count)
    targets, weights : shape (scan_count,)
        Targets in [0, 1] and sample weights, shared by all problems.
    penalty : shape (term_count,)
    offset : scalar or shape (problem_count, scan_count)
        Added to the logits.

    Returns
    -------
    FloatArray of shape (problem_count, term_count)
    """

    def compute_logits(coefficients: FloatArray) -> FloatArray:
        return (design @ coefficients[..., None])[..., 0] + offset

    def compute_objective(coefficients: FloatArray) -> FloatArray:
        mean_loss = compute_binary_log_loss(compute_logits(coefficients), targets, weights)
        return mean_loss * weights.sum() + coefficients**2 @ penalty / 2

    coefficients = np.zeros((len(design), design.shape[2]))
    objective = compute_objective(coefficients)
    for _ in range(_MAX_NEWTON_STEP_COUNT):
        probabilities = compute_sigmoid(compute_logits(coefficients))
        gradient = design.mT @ (weights * (probabilities - targets))[..., None]
        gradient += (penalty * coefficients)[..., None]
        hessian = design.mT * (weights * probabilities * (1 - probabilities))[:, None] @ design
        step = np.linalg.solve(hessian + np.diag(penalty + 1e-9), gradient)[..., 0]
        for _ in range(_MAX_STEP_HALVING_COUNT):
            next_objective = compute_objective(coefficients - step)
            has_increased = next_objective > objective + 1e-10
            if not has_increased.any():
                break
            step[has_increased] /= 2
        coefficients -= step
        if (objective - next_objective).max() < 1e-9:
            break
        objective = next_objective
    return coefficients
