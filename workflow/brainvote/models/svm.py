"""The support vector machine, solved on a Gram matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from brainvote.models.registry import Hyperparameters, ParameterGrid
from brainvote.models.smo import solve_regularization_path
from brainvote.preprocessing.features import FittedSteps, GramProvider, PreprocessedFeatures
from brainvote.tasks.base import FitRequest
from brainvote.utils.typing import FloatArray


def apply_kernel(
    gram: FloatArray, row_norms: FloatArray, column_norms: FloatArray, parameters: Hyperparameters
) -> FloatArray:
    """Convert inner products to polynomial or RBF kernel values.

    Parameters
    ----------
    gram : shape (row_count, column_count)
    row_norms, column_norms : shape (row_count,) and (column_count,)
        Squared norms, on the scale of `gram`.
    parameters
        `kernel`, and `degree` or `gamma`.
    """
    if parameters["kernel"] == "poly":
        return (1 + gram) ** parameters["degree"]
    return np.exp(-parameters["gamma"] * (row_norms[:, None] + column_norms - 2 * gram))


def solve_svm(
    kernel: FloatArray, request: FitRequest, costs: Sequence[float]
) -> tuple[FloatArray, FloatArray]:
    """Solve the dual problem for each of `costs`, which must be in ascending order.

    Parameters
    ----------
    kernel : shape (scan_count, scan_count)

    Returns
    -------
    coefficients : shape (cost_count, training_count)
        Dual coefficients, signed by class.
    intercepts : shape (cost_count,)
    """
    return solve_regularization_path(
        kernel.take(request.training_indices, axis=0).take(request.training_indices, axis=1),
        2.0 * request.labels - 1,
        request.weights,
        np.array(costs, np.float64),
    )


def predict_svm_candidates(
    gram: FloatArray, candidates: Sequence[Hyperparameters], requests: Sequence[FitRequest]
) -> list[FloatArray]:
    """Return the decision values of each request, with shape (candidate_count, test_count)."""
    norms = gram.diagonal()
    decisions: list[list[FloatArray]] = [[] for _ in requests]
    for kernel_parameters, path in groupby(candidates, lambda candidate: {**candidate, "C": None}):
        kernel = apply_kernel(gram, norms, norms, kernel_parameters)
        costs = [candidate["C"] for candidate in path]
        for request, blocks in zip(requests, decisions, strict=True):
            coefficients, intercepts = solve_svm(kernel, request, costs)
            test_kernel = kernel.take(request.test_indices, 1).take(request.training_indices, 0)
            blocks.append(coefficients @ test_kernel + intercepts[:, None])
    return [np.concatenate(blocks) for blocks in decisions]


@dataclass(frozen=True)
class KernelSvmPredictor:
    """A fitted non-linear SVM. Its `support_vectors` are preprocessed training scans."""

    kernel_parameters: dict[str, Any]
    support_vectors: FloatArray
    squared_norms: FloatArray
    dual_coefficients: FloatArray
    intercept: float

    def apply(self, values: FloatArray) -> FloatArray:
        """Return the decision value of each row of shape (scan_count, feature_count)."""
        gram = (values @ self.support_vectors.T).astype(np.float64) / values.shape[1]
        norms = np.square(values).mean(axis=1, dtype=np.float64)
        kernel = apply_kernel(gram, norms, self.squared_norms, self.kernel_parameters)
        return kernel @ self.dual_coefficients + self.intercept


class SvmFamily:
    """The `ModelFamily` of SVMs. One Gram matrix serves every kernel, cost and inner fold."""

    def __init__(self, features: GramProvider) -> None:
        self._features = features

    @staticmethod
    def list_candidates(grid: ParameterGrid) -> list[Hyperparameters]:
        kernels = [{"kernel": "poly", "degree": degree} for degree in sorted(grid["degree"])]
        kernels += [{"kernel": "rbf", "gamma": gamma} for gamma in sorted(grid["gamma"])]
        return [{**kernel, "C": cost} for kernel in kernels for cost in sorted(grid["C"])]

    def predict_candidates(
        self,
        split_index: int,
        candidates: Sequence[Hyperparameters],
        requests: Sequence[FitRequest],
    ) -> list[FloatArray]:
        features, decisions = self._features, []
        for batch in (
            [[request] for request in requests] if features.is_fit_dependent else [requests]
        ):
            gram = features.get_gram_matrix(split_index, batch[0].training_indices)
            decisions += predict_svm_candidates(gram, candidates, batch)
        return decisions

    def fit_final(
        self, features: PreprocessedFeatures, parameters: Hyperparameters, request: FitRequest
    ) -> FittedSteps:
        split_index, indices = features.outer_splits.full_data_split_index, request.training_indices
        gram = features.get_gram_matrix(split_index, indices)
        norms = gram.diagonal()
        kernel = apply_kernel(gram, norms, norms, parameters)
        (coefficients,), (intercept,) = solve_svm(kernel, request, [parameters["C"]])
        if parameters.get("degree") == 1:
            offset = np.array(intercept + coefficients.sum())
            return features.export_linear_steps(indices, coefficients, offset)
        is_support = coefficients != 0
        predictor = KernelSvmPredictor(
            dict(parameters),
            features.transform(split_index, indices)[indices[is_support]],
            norms[indices[is_support]],
            coefficients[is_support],
            float(intercept),
        )
        return [*features.export_steps(indices), predictor]
