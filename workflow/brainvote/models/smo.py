"""Compiled sequential minimal optimization of the SVM's dual (Fan, Chen and Lin 2005).

A scan's dual coefficient is signed by its class, so one of its two bounds is 0. Its *residual* is
its class, ±1, minus its decision value without the intercept.
"""

import numpy as np

from brainvote.utils.jit import njit
from brainvote.utils.typing import FloatArray

# With few features, overlapping classes and a high cost, the last digits take most of the time. A
# problem that converges slowly falls back from the strict tolerance to LIBSVM's default.
_STRICT_TOLERANCE, _RELAXED_TOLERANCE, _STRICT_ROUND_COUNT = 1e-5, 1e-3, 30
_SMO_STEPS_PER_ROUND = 300
_MAX_SMO_ROUND_COUNT = 100_000

_compile_solver = njit(cache=True, nogil=True, error_model="numpy")


@_compile_solver
def solve_regularization_path(
    kernel: FloatArray, signs: FloatArray, weights: FloatArray, costs: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Solve the dual problem for each cost, warm-started from the previous solution.

    Parameters
    ----------
    kernel : shape (scan_count, scan_count)
    signs, weights : shape (scan_count,)
        The class of each scan as ±1, and its sample weight.
    costs : shape (cost_count,)
        The values of C, in ascending order.

    Returns
    -------
    coefficients : shape (cost_count, scan_count)
    intercepts : shape (cost_count,)
    """
    scan_count = len(signs)
    coefficients, intercepts = np.empty((len(costs), scan_count)), np.empty(len(costs))
    dual, residuals = np.zeros(scan_count), signs.copy()
    lower_bounds, upper_bounds = np.zeros(scan_count), np.zeros(scan_count)
    for cost_index, cost in enumerate(costs):
        scale = (
            _compute_warm_start_scale(signs, dual, residuals, cost / costs[cost_index - 1])
            if cost_index
            else 1.0
        )
        for index in range(scan_count):
            bound = signs[index] * weights[index] * cost
            lower_bounds[index], upper_bounds[index] = min(bound, 0.0), max(bound, 0.0)
            dual[index] = min(max(scale * dual[index], lower_bounds[index]), upper_bounds[index])
            residuals[index] -= (scale - 1) * (signs[index] - residuals[index])
        intercepts[cost_index] = _solve_dual(kernel, dual, residuals, lower_bounds, upper_bounds)
        for index in range(scan_count):
            coefficients[cost_index, index] = dual[index]
    return coefficients, intercepts


@_compile_solver
def _compute_warm_start_scale(
    signs: FloatArray, dual: FloatArray, residuals: FloatArray, max_scale: float
) -> float:
    """Return the multiple of `dual`, at most `max_scale`, that maximizes the dual objective."""
    linear = quadratic = 0.0
    for index in range(len(signs)):
        linear += dual[index] * signs[index]
        quadratic += dual[index] * (signs[index] - residuals[index])
    optimal_scale = linear / max(quadratic, 1e-300)
    # A solution that the cost did not constrain is not rescaled, so its candidates tie exactly.
    return min(optimal_scale, max_scale) if optimal_scale > 1.01 else 1.0


@_compile_solver
def _solve_dual(
    kernel: FloatArray,
    dual: FloatArray,
    residuals: FloatArray,
    lower_bounds: FloatArray,
    upper_bounds: FloatArray,
) -> float:
    """Optimize `dual` and `residuals` in place, and return the intercept.

    Each round copies the active set: the scans that could improve the solution. Where the classes
    overlap, this set is small.
    """
    scan_count = len(dual)
    active_indices = np.empty(scan_count, np.int64)
    for round_index in range(_MAX_SMO_ROUND_COUNT):
        tolerance = _STRICT_TOLERANCE if round_index < _STRICT_ROUND_COUNT else _RELAXED_TOLERANCE
        max_residual, min_residual = -np.inf, np.inf
        for index in range(scan_count):
            # A coefficient within rounding error of its bound must not set the intercept.
            bound_tolerance = 1e-10 * (upper_bounds[index] - lower_bounds[index])
            if dual[index] < upper_bounds[index] - bound_tolerance:
                max_residual = max(max_residual, residuals[index])
            if dual[index] > lower_bounds[index] + bound_tolerance:
                min_residual = min(min_residual, residuals[index])
        if max_residual - min_residual < tolerance:
            return (max_residual + min_residual) / 2
        active_count = 0
        for index in range(scan_count):
            active_indices[active_count] = index
            active_count += (
                dual[index] < upper_bounds[index] and residuals[index] >= min_residual
            ) or (dual[index] > lower_bounds[index] and residuals[index] <= max_residual)
        active_kernel, state = np.empty((active_count, active_count)), np.empty((5, active_count))
        for row in range(active_count):
            index = active_indices[row]
            state[0, row], state[1, row], state[2, row] = (
                dual[index],
                residuals[index],
                kernel[index, index],
            )
            state[3, row], state[4, row] = lower_bounds[index], upper_bounds[index]
            for column in range(active_count):
                active_kernel[row, column] = kernel[index, active_indices[column]]
        _optimize_active_set(active_kernel, state[0], state[1], state[2], state[3], state[4])
        for row in range(active_count):
            updated_index = active_indices[row]
            change = state[0, row] - dual[updated_index]
            if change:
                dual[updated_index] = state[0, row]
                for index in range(scan_count):
                    residuals[index] -= change * kernel[updated_index, index]
    return (max_residual + min_residual) / 2


@_compile_solver
def _optimize_active_set(
    kernel: FloatArray,
    dual: FloatArray,
    residuals: FloatArray,
    diagonal: FloatArray,
    lower_bounds: FloatArray,
    upper_bounds: FloatArray,
) -> None:
    """Update pairs of coefficients in place, selecting each pair by its second-order gain."""
    scan_count = len(dual)
    for _ in range(max(_SMO_STEPS_PER_ROUND, scan_count)):
        up_index, max_residual = 0, -np.inf
        for index in range(scan_count):
            if residuals[index] > max_residual and dual[index] < upper_bounds[index]:
                up_index, max_residual = index, residuals[index]
        down_index, max_violation, best_gain, step = 0, 0.0, 0.0, 0.0
        for index in range(scan_count):
            slope = max_residual - residuals[index] if dual[index] > lower_bounds[index] else 0.0
            max_violation = max(max_violation, slope)
            curvature = max(
                diagonal[up_index] + diagonal[index] - 2 * kernel[up_index, index], 1e-12
            )
            if slope * abs(slope) > best_gain * curvature:
                step = slope / curvature
                down_index, best_gain = index, slope * step
        if max_violation < _STRICT_TOLERANCE / 2:
            return
        max_increase, max_decrease = (
            upper_bounds[up_index] - dual[up_index],
            dual[down_index] - lower_bounds[down_index],
        )
        step = min(step, max_increase, max_decrease)
        # Assign the bound itself; rounding error would make the coefficient count as free.
        dual[up_index] = upper_bounds[up_index] if step == max_increase else dual[up_index] + step
        dual[down_index] = (
            lower_bounds[down_index] if step == max_decrease else dual[down_index] - step
        )
        for index in range(scan_count):
            residuals[index] -= step * (kernel[up_index, index] - kernel[down_index, index])
