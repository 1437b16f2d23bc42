"""Recursive feature elimination by a linear SVM (Guyon, Weston, Barnhill and Vapnik 2002)."""

from collections.abc import Sequence
from dataclasses import replace
from time import process_time

import numpy as np

from brainvote.models.svm import solve_svm
from brainvote.preprocessing.features import PreprocessedFeatures
from brainvote.preprocessing.gram import choose_gram_dtype
from brainvote.selection.registry import SelectionResult
from brainvote.tasks.base import FitRequest
from brainvote.tasks.classification import Classification
from brainvote.utils.typing import FloatArray, IntArray


def eliminate_features(values: FloatArray, request: FitRequest) -> IntArray:
    """Drop the tenth of the features with the smallest weights, and refit, until half remain.

    Parameters
    ----------
    values : shape (scan_count, feature_count)
        Standardized features.

    Returns
    -------
    IntArray
        The indices of the remaining features, in ascending order.
    """
    feature_count = values.shape[1]
    columns, target_count = np.arange(feature_count), max(1, feature_count // 2)
    pair_requests = Classification(request.labels).decompose(request)
    while len(columns) > target_count:
        subset = values.take(columns, axis=1)
        subset = subset.astype(choose_gram_dtype(subset), copy=False)
        gram = (subset @ subset.T).astype(np.float64) / feature_count
        squared_weights = np.zeros(len(columns))
        for pair_request in pair_requests:
            (coefficients,), _ = solve_svm(gram, pair_request, [1.0])
            training_values = subset[pair_request.training_indices]
            squared_weights += np.square(coefficients.astype(subset.dtype) @ training_values)
        next_count = max(target_count, len(columns) - max(1, feature_count // 10))
        columns = np.sort(columns[np.argsort(-squared_weights, kind="stable")[:next_count]])
    return columns


class RfeSelector:
    """The `Selector` that keeps the features which `eliminate_features` leaves."""

    def select_features(
        self,
        features: PreprocessedFeatures,
        split_index: int,
        request: FitRequest,
        tuning_labels: IntArray,
        matching_weights: FloatArray,
        candidates: Sequence[int],
        subset_sizes: IntArray | None,
    ) -> SelectionResult:
        start = process_time()
        values = features.transform(split_index, request.training_indices)
        weights = request.weights * matching_weights[request.training_indices]
        selected = eliminate_features(values, replace(request, weights=weights))
        order = np.append(selected, np.delete(np.arange(values.shape[1]), selected))
        no_scores = np.full(len(order), np.nan)
        return SelectionResult(
            feature_scores=no_scores,
            feature_orders=order[None],
            prefix_scores=no_scores[None],
            subset_sizes=np.array([len(selected)]),
            best_candidate_index=0,
            cpu_seconds=np.array([0, process_time() - start]),
        )
