"""L2-regularized logistic regression, solved on a Gram matrix.

The Gram matrix is divided by the feature count p, so a cost `C` equals scikit-learn's `C / p`.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.lapack import dpstrf

from brainvote.models.registry import Hyperparameters, ParameterGrid
from brainvote.preprocessing.features import FittedSteps, GramProvider, PreprocessedFeatures
from brainvote.tasks.base import FitRequest
from brainvote.tasks.logistic import fit_logistic_regression
from brainvote.utils.typing import FloatArray

# Smaller pivots, relative to the largest, are rounding error of a float32 Gram matrix.
_RANK_TOLERANCE = 1e-6


def solve_ridge(
    gram: FloatArray, request: FitRequest, costs: Sequence[float]
) -> tuple[FloatArray, FloatArray]:
    """Fit one model for each of `costs`, on a pivoted Cholesky factor of the training block.

    Parameters
    ----------
    gram : shape (scan_count, scan_count)

    Returns
    -------
    dual_coefficients : shape (cost_count, training_count)
    intercepts : shape (cost_count,)
    """
    block = gram[np.ix_(request.training_indices, request.training_indices)]
    factor, pivots, rank, _ = dpstrf(block, _RANK_TOLERANCE * block.diagonal().max(), lower=True)
    factor, order = np.tril(factor[:, :rank]), pivots - 1
    # Scaling the design by √C lets all costs share one penalty, and so one batch.
    scales = np.sqrt(costs)[:, None]
    design = np.pad(scales[..., None] * factor, [(0, 0), (0, 0), (0, 1)], constant_values=1)
    coefficients = fit_logistic_regression(
        design, request.labels[order], request.weights[order], np.append(np.ones(rank), 0)
    )
    dual_coefficients = np.zeros((len(costs), len(block)))
    primal = (scales * coefficients[:, :rank]).T
    dual_coefficients[:, order[:rank]] = solve_triangular(factor[:rank].T, primal).T
    return dual_coefficients, coefficients[:, rank]


class RidgeFamily:
    """The `ModelFamily` of L2-regularized logistic regressions."""

    def __init__(self, features: GramProvider) -> None:
        self._features = features

    @staticmethod
    def list_candidates(grid: ParameterGrid) -> list[Hyperparameters]:
        return [{"C": cost} for cost in sorted(grid["C"])]

    def predict_candidates(
        self,
        split_index: int,
        candidates: Sequence[Hyperparameters],
        requests: Sequence[FitRequest],
    ) -> list[FloatArray]:
        costs, outputs = [candidate["C"] for candidate in candidates], []
        for request in requests:
            gram = self._features.get_gram_matrix(split_index, request.training_indices)
            coefficients, intercepts = solve_ridge(gram, request, costs)
            test_block = gram[np.ix_(request.training_indices, request.test_indices)]
            outputs.append(coefficients @ test_block + intercepts[:, None])
        return outputs

    def fit_final(
        self, features: PreprocessedFeatures, parameters: Hyperparameters, request: FitRequest
    ) -> FittedSteps:
        indices = request.training_indices
        gram = features.get_gram_matrix(features.outer_splits.full_data_split_index, indices)
        (coefficients,), (intercept,) = solve_ridge(gram, request, [parameters["C"]])
        return features.export_linear_steps(indices, coefficients, np.array(intercept))
