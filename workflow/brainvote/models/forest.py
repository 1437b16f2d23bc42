"""The random forest: bootstraps of whole subjects, and √p candidate features at each node."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isqrt

import numpy as np

from brainvote.models import trees
from brainvote.models.registry import Hyperparameters, ParameterGrid
from brainvote.preprocessing.features import FittedSteps, PreprocessedFeatures
from brainvote.tasks.base import FitRequest
from brainvote.utils.typing import FloatArray, IntArray


@dataclass(frozen=True)
class RandomForest:
    """Grown trees. `bootstrap_counts` has shape (tree_count, training_count)."""

    nodes: FloatArray
    bootstrap_counts: IntArray

    def predict_tree_votes(self, values: FloatArray, scan_indices: IntArray) -> FloatArray:
        """Return shape (tree_count, len(scan_indices)); the first k rows are a k-tree forest."""
        return trees.compute_tree_votes(
            self.nodes, len(self.bootstrap_counts), values, scan_indices
        )

    def predict_out_of_bag(self, values: FloatArray, training_indices: IntArray) -> FloatArray:
        """Return each training scan's mean vote over the trees that did not draw its subject."""
        is_out_of_bag = self.bootstrap_counts == 0
        votes = self.predict_tree_votes(values, training_indices)
        with np.errstate(invalid="ignore"):
            return (votes * is_out_of_bag).sum(axis=0) / is_out_of_bag.sum(axis=0)


def draw_bootstrap_samples(
    subject_indices: IntArray, request: FitRequest, tree_count: int
) -> tuple[IntArray, np.uint64]:
    """Draw a bootstrap of subjects for each tree.

    As in scikit-learn, sample weights act through the bootstrap: a subject is drawn in proportion
    to the mean weight of their scans.

    Parameters
    ----------
    subject_indices : shape (scan_count,)

    Returns
    -------
    counts : shape (tree_count, training_count)
        How often each tree draws each training scan.
    feature_key
        The random key of the trees' feature sampling.
    """
    bootstrap_key, feature_key = np.random.SeedSequence(request.seed).generate_state(2, np.uint64)
    subjects = np.unique(subject_indices[request.training_indices], return_inverse=True)[1]
    mean_weights = np.bincount(subjects, request.weights) / np.bincount(subjects)
    counts = trees.draw_bootstrap_counts(mean_weights, tree_count, bootstrap_key).take(subjects, 1)
    if max(len(subject_indices), counts.sum(axis=1).max()) > trees.MAX_BOOTSTRAP_SIZE:
        raise ValueError(
            f"The forest takes at most {trees.MAX_BOOTSTRAP_SIZE:,} scans in a bootstrap."
        )
    return counts, feature_key


def grow_forest(
    values: FloatArray,
    ranks: IntArray,
    subject_indices: IntArray,
    request: FitRequest,
    tree_count: int,
) -> RandomForest:
    """Grow the branches that `request.test_indices` reach, or whole trees if it is empty.

    Parameters
    ----------
    values : shape (scan_count, feature_count)
    ranks : shape (feature_count, scan_count)
        From `compute_feature_ranks`.
    subject_indices : shape (scan_count,)
    """
    counts, key = draw_bootstrap_samples(subject_indices, request, tree_count)
    nodes = trees.grow_trees(
        values,
        ranks,
        request.training_indices,
        request.labels,
        counts,
        request.test_indices,
        isqrt(values.shape[1]),
        key,
    )
    return RandomForest(nodes, counts)


@dataclass(frozen=True)
class ForestPredictor:
    """A fitted forest."""

    nodes: FloatArray
    tree_count: int

    def apply(self, values: FloatArray) -> FloatArray:
        """Return the mean vote in [−1, 1] for each row of shape (scan_count, feature_count)."""
        rows = np.ascontiguousarray(values, np.float32)
        votes = trees.compute_tree_votes(self.nodes, self.tree_count, rows, np.arange(len(rows)))
        return 2 * votes.mean(axis=0) - 1


class ForestFamily:
    """The `ModelFamily` of random forests. Smaller forests are prefixes of the largest."""

    def __init__(self, features: PreprocessedFeatures) -> None:
        self._features = features
        self._cached_split_index = -1

    @staticmethod
    def list_candidates(grid: ParameterGrid) -> list[Hyperparameters]:
        return [{"trees": tree_count} for tree_count in sorted(grid["trees"])]

    def predict_candidates(
        self,
        split_index: int,
        candidates: Sequence[Hyperparameters],
        requests: Sequence[FitRequest],
    ) -> list[FloatArray]:
        subject_indices, outputs = self._features.outer_splits.subject_indices, []
        tree_counts = np.array([candidate["trees"] for candidate in candidates])
        for request in requests:
            values, ranks = self._get_ranked_features(split_index, request)
            forest = grow_forest(values, ranks, subject_indices, request, tree_counts.max())
            sums = forest.predict_tree_votes(values, request.test_indices).cumsum(axis=0)
            outputs.append(2 * sums[tree_counts - 1] / tree_counts[:, None] - 1)
        return outputs

    def fit_final(
        self, features: PreprocessedFeatures, parameters: Hyperparameters, request: FitRequest
    ) -> FittedSteps:
        splits, tree_count = features.outer_splits, parameters["trees"]
        values = features.prepare_tree_input(splits.full_data_split_index, request.training_indices)
        ranks = trees.compute_feature_ranks(values)
        forest = grow_forest(values, ranks, splits.subject_indices, request, tree_count)
        steps = features.export_tree_steps(request.training_indices)
        return [*steps, ForestPredictor(forest.nodes, tree_count)]

    def _get_ranked_features(
        self, split_index: int, request: FitRequest
    ) -> tuple[FloatArray, IntArray]:
        """Return values and ranks; only the columns that changed are ranked again."""
        features, has_missing = self._features, self._features.has_missing
        if features.is_fit_dependent or self._cached_split_index < 0:
            self._values = features.prepare_tree_input(split_index, request.training_indices)
            self._ranks = trees.compute_feature_ranks(self._values)
        elif split_index != self._cached_split_index and has_missing.any():
            self._values[:, has_missing] = imputed = features.impute(split_index, has_missing)
            self._ranks[has_missing] = trees.compute_feature_ranks(imputed)
        self._cached_split_index = split_index
        return self._values, self._ranks
