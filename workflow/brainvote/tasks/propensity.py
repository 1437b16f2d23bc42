"""Propensity scores and overlap weights, which match the classes in their covariates.

Overlap weights (Li, Morgan and Zaslavsky 2018) give two classes the same weighted mean of every
column of a logistic propensity model. Li and Li (2019) generalize them to more classes.

Throughout, `terms` has shape (scan_count, term_count): a column for each numeric covariate, with
NaN where it is missing, and a 0/1 column for each level of a categorical one.
"""

import numpy as np

from brainvote.utils.typing import BoolArray, FloatArray, IntArray

# Only keeps the coefficients finite if a term separates the classes; more would undo the balance.
PROPENSITY_PENALTY = 1e-3
_FENCE_IQR_COUNT = 3
_SCANS_PER_KNOT = 200
_MAX_KNOT_COUNT = 5
_MAX_NEWTON_STEP_COUNT = 100
_MAX_STEP_HALVING_COUNT = 30
_CONVERGENCE_TOLERANCE = 1e-10
# Bounds the inverse propensities, and keeps every weight positive.
_MIN_PROPENSITY = 1e-12


def build_spline_design(terms: FloatArray, fit_mask: BoolArray | None = None) -> FloatArray:
    """Expand `terms` into the columns of a regression on the covariates, without an intercept.

    A column of two values becomes an indicator. Any other is winsorized and becomes a quadratic
    spline with an interior knot at the median, or up to five at quantiles in a large cohort.
    Missing values take the median, and get an indicator of their own.

    Parameters
    ----------
    terms : shape (scan_count, term_count)
    fit_mask : shape (scan_count,)
        The scans whose values set the limits, the scale and the knots; by default, all.

    Returns
    -------
    FloatArray of shape (scan_count, column_count)
    """
    fit_mask = np.ones(len(terms), bool) if fit_mask is None else fit_mask
    is_indicator = ((terms == 0) | (terms == 1)).all(axis=0)
    columns = list(terms.T[is_indicator])
    for term in terms.T[~is_indicator]:
        columns += _expand_numeric_term(term, fit_mask)
    return np.array(columns, np.float64).reshape(len(columns), len(terms)).T


def _expand_numeric_term(values: FloatArray, fit_mask: BoolArray) -> list[FloatArray]:
    """Return the columns of `build_spline_design` for one term."""
    is_missing = np.isnan(values)
    known_values = values[fit_mask & ~is_missing]
    if not len(known_values):
        return []
    columns = [is_missing.astype(np.float64)] if is_missing[fit_mask].any() else []
    values = np.where(is_missing, np.median(known_values), values)
    distinct_values = np.unique(known_values)
    if len(distinct_values) <= 2:
        return [*columns, (values > distinct_values[0]).astype(np.float64)]
    # Ties cannot collapse the quartiles of the distinct values.
    low, high = np.quantile(distinct_values, [0.25, 0.75])
    margin = _FENCE_IQR_COUNT * (high - low)
    values = np.clip(values, low - margin, high + margin)
    values = (values - values[fit_mask].mean()) / values[fit_mask].std()
    knot_count = np.clip(len(known_values) // _SCANS_PER_KNOT, 1, _MAX_KNOT_COUNT)
    knots = np.quantile(values[fit_mask], np.arange(1, knot_count + 1) / (knot_count + 1))
    return [*columns, values, values**2, *(np.maximum(values - knot, 0) ** 2 for knot in knots)]


def fit_propensities(
    design: FloatArray, labels: IntArray, penalty: float = PROPENSITY_PENALTY
) -> FloatArray:
    """Fit a multinomial logistic regression with an unpenalized intercept, by damped Newton steps.

    Parameters
    ----------
    design : shape (scan_count, column_count)
    labels : shape (scan_count,)
        Class indices; each of 0 to their maximum must occur.
    penalty
        The summed log loss is increased by ½ `penalty` times each class's squared coefficients.

    Returns
    -------
    FloatArray of shape (scan_count, class_count)
        The fitted probability of each class.
    """
    class_count = int(labels.max()) + 1
    # Logits that sum to zero over the classes make the intercepts identifiable.
    basis = np.linalg.svd(np.eye(class_count) - 1 / class_count)[0][:, :-1]
    design = np.column_stack([np.ones(len(design)), design - design.mean(axis=0)])
    penalties = np.append(0, np.full(design.shape[1] - 1, penalty))
    targets = np.eye(class_count)[labels]

    def compute_objective(coefficients: FloatArray) -> tuple[float, FloatArray]:
        logits = design @ (basis @ coefficients).T
        logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
        return (coefficients**2 * penalties).sum() / 2 - (targets * logits).sum(), np.exp(logits)

    coefficients = np.zeros((class_count - 1, design.shape[1]))
    objective, probabilities = compute_objective(coefficients)
    ridge = np.diag(np.tile(penalties, class_count - 1) + 1e-10)
    for _ in range(_MAX_NEWTON_STEP_COUNT):
        gradient = ((probabilities - targets) @ basis).T @ design + penalties * coefficients
        centered = basis - (probabilities @ basis)[:, None]
        curvatures = np.einsum("nk,nka,nkb->abn", probabilities, centered, centered)
        blocks = design.T * curvatures[:, :, None] @ design
        hessian = blocks.swapaxes(1, 2).reshape(ridge.shape) + ridge
        step = np.linalg.solve(hessian, gradient.ravel()).reshape(gradient.shape)
        for _ in range(_MAX_STEP_HALVING_COUNT):
            next_objective, probabilities = compute_objective(coefficients - step)
            if next_objective <= objective + _CONVERGENCE_TOLERANCE:
                break
            step /= 2
        coefficients -= step
        if objective - next_objective < _CONVERGENCE_TOLERANCE:
            break
        objective = next_objective
    return np.maximum(probabilities, _MIN_PROPENSITY)


def compute_overlap_weights(terms: FloatArray, labels: IntArray) -> FloatArray:
    """Return the weights under which the classes match in `terms`.

    With two classes, a scan's weight is its propensity for the other class, and both classes have
    the same total weight, with or without terms. With more, it is the inverse propensity for its
    own class, divided by the sum of the inverse propensities for all classes.

    Parameters
    ----------
    terms : shape (scan_count, term_count)
    labels : shape (scan_count,)

    Returns
    -------
    FloatArray of shape (scan_count,)
        Positive and at most 1. If `terms` separate the classes, all are near 0 and balance
        nothing; `compute_effective_sizes` detects that.
    """
    labels = np.unique(labels, return_inverse=True)[1]
    if not labels.any():
        return np.ones(len(labels))
    inverses = 1 / fit_propensities(build_spline_design(terms), labels)
    return inverses[np.arange(len(labels)), labels] / inverses.sum(axis=1)


def compute_effective_sizes(
    weights: FloatArray, labels: IntArray, cluster_indices: IntArray
) -> FloatArray:
    """Return Kish's effective number of clusters in each class, (Σw)² / Σw².

    Kish's formula ignores the scale of the weights, so it would count the equal, vanishing weights
    of separated classes in full. If the classes overlap, their weighted mean weights
    sum to about 1; the sizes are reduced in proportion where that sum is below ½.

    Parameters
    ----------
    weights, labels, cluster_indices : shape (scan_count,)
        `weights` are those of `compute_overlap_weights`, unscaled.

    Returns
    -------
    FloatArray of shape (class_count,)
    """
    totals = np.zeros((labels.max() + 1, cluster_indices.max() + 1))
    np.add.at(totals, (labels, cluster_indices), weights)
    sums = totals.sum(axis=1)
    scale = (np.bincount(labels, weights**2) / sums).sum()
    return sums**2 / (totals**2).sum(axis=1) * min(1, 2 * scale)
