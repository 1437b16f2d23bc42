"""The k-nearest-neighbors classifier."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from brainvote.models.registry import Hyperparameters, ParameterGrid
from brainvote.preprocessing.features import FittedSteps, PreprocessedFeatures
from brainvote.tasks.base import FitRequest
from brainvote.utils.typing import FloatArray, IntArray

# More neighbors give a smoother model, which wins a tie.
NEIGHBOR_COUNTS = (15, 9, 5, 3)


def compute_neighbor_votes(
    points: FloatArray, request: FitRequest, neighbor_counts: Sequence[int]
) -> FloatArray:
    """Compute the weighted vote of each test scan's nearest training scans.

    Parameters
    ----------
    points : shape (scan_count, feature_count)

    Returns
    -------
    FloatArray of shape (len(neighbor_counts), test_count)
        Votes in [−1, 1].
    """
    training = points[request.training_indices].astype(np.float64)
    # A test scan's own norm adds the same amount to all of its distances.
    distances = np.square(training).sum(axis=1) - 2 * points[request.test_indices] @ training.T
    order = np.argsort(distances, axis=1, kind="stable")
    last_indices = np.minimum(neighbor_counts, len(training)) - 1
    votes = (request.weights * (2 * request.labels - 1))[order].cumsum(axis=1)
    return (votes / request.weights[order].cumsum(axis=1))[:, last_indices].T


@dataclass(frozen=True)
class KnnPredictor:
    """A fitted classifier: the preprocessed training scans with their labels and weights."""

    training_components: FloatArray
    labels: IntArray
    weights: FloatArray
    neighbor_count: int

    def apply(self, values: FloatArray) -> FloatArray:
        """Return the vote for each row of shape (scan_count, feature_count)."""
        points = np.vstack([self.training_components, values.astype(np.float32)])
        training_indices, test_indices = np.split(np.arange(len(points)), [len(self.labels)])
        request = FitRequest(training_indices, self.labels, self.weights, test_indices, seed=0)
        return compute_neighbor_votes(points, request, [self.neighbor_count])[0]


class KnnFamily:
    """The `ModelFamily` of k-nearest neighbors, with the fixed grid `NEIGHBOR_COUNTS`."""

    def __init__(self, features: PreprocessedFeatures) -> None:
        self._features = features

    @staticmethod
    def list_candidates(grid: ParameterGrid) -> list[Hyperparameters]:
        return [{"neighbours": count} for count in NEIGHBOR_COUNTS]

    def predict_candidates(
        self,
        split_index: int,
        candidates: Sequence[Hyperparameters],
        requests: Sequence[FitRequest],
    ) -> list[FloatArray]:
        counts = [candidate["neighbours"] for candidate in candidates]
        return [
            compute_neighbor_votes(
                self._features.transform(split_index, request.training_indices), request, counts
            )
            for request in requests
        ]

    def fit_final(
        self, features: PreprocessedFeatures, parameters: Hyperparameters, request: FitRequest
    ) -> FittedSteps:
        indices = request.training_indices
        points = features.transform(features.outer_splits.full_data_split_index, indices)[indices]
        predictor = KnnPredictor(points, request.labels, request.weights, parameters["neighbours"])
        return [*features.export_steps(indices), predictor]
