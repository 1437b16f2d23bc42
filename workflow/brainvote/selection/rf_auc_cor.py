"""RF-AUC-Cor: rank features by AUC, interleave uncorrelated ones, and keep the best prefix."""

from collections.abc import Sequence
from time import process_time

import numpy as np

from brainvote.models import trees
from brainvote.models.forest import draw_bootstrap_samples
from brainvote.preprocessing.features import PreprocessedFeatures
from brainvote.selection.registry import SelectionResult
from brainvote.tasks.base import FitRequest, find_first_minimum
from brainvote.tasks.classification import binarize_pair_labels, list_class_pairs
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

SELECTOR_TREE_COUNT = 100
# The ranking is repeated for every inner fold, where a smaller forest keeps it affordable.
_INNER_FOLD_TREE_COUNT = 25
_AUC_BLOCK_ROW_COUNT = 64
# Mathematically equal scores can differ in their last bits, which would break ties.
_TIE_DECIMALS = 10


class BinaryOutOfBagScorer:
    """Computes the out-of-bag AUC of forests on feature subsets, all from the same bootstraps.

    Every scan is scored by the trees that did not draw its subject. A score depends on the
    features of a subset and not on their order.

    Parameters
    ----------
    values : shape (scan_count, feature_count)
    labels, subject_indices : shape (scan_count,)
    fit_mask : shape (scan_count,)
        The scans that a bootstrap may draw.
    weights : shape (scan_count,)
        The weight of each scan in the AUC. The bootstraps ignore it.
    """

    def __init__(
        self,
        values: FloatArray,
        labels: IntArray,
        subject_indices: IntArray,
        fit_mask: BoolArray,
        tree_count: int,
        seed: int,
        weights: FloatArray,
    ) -> None:
        indices = np.flatnonzero(fit_mask)
        request = FitRequest(indices, labels[indices], np.ones(len(indices)), indices[:0], seed)
        counts, self._random_key = draw_bootstrap_samples(subject_indices, request, tree_count)
        subjects = np.unique(subject_indices, return_inverse=True)[1]
        is_drawn = np.zeros((tree_count, subjects.max() + 1), bool)
        is_drawn[:, subjects[indices]] = counts > 0
        is_out_of_bag = ~is_drawn.take(subjects, axis=1)
        self._bootstrap_arrays = indices, request.labels, counts, is_out_of_bag
        self._out_of_bag_counts = is_out_of_bag.sum(axis=0)
        self._weights = weights
        self.values, self._ranks, self._labels = values, trees.compute_feature_ranks(values), labels

    def score_single_features(self) -> FloatArray:
        """Return the AUC of a forest on each feature by itself."""
        return self._compute_aucs(
            trees.sum_single_feature_votes(self.values, *self._bootstrap_arrays)
        )

    def score_prefixes(self, order: IntArray) -> FloatArray:
        """Return the AUC of a forest on each prefix of the feature indices in `order`."""
        positions = np.full(self.values.shape[1], len(order))
        positions[order] = np.arange(len(order))
        candidate_counts = np.sqrt(np.arange(1, len(order) + 1)).astype(np.int32)
        vote_sums = trees.sum_nested_subset_votes(
            self.values,
            self._ranks,
            *self._bootstrap_arrays,
            positions,
            candidate_counts,
            self._random_key,
        )
        return self._compute_aucs(vote_sums)

    def _compute_aucs(self, vote_sums: FloatArray) -> FloatArray:
        """Return the weighted AUC of each row, without the scans that every tree drew."""
        has_votes = self._out_of_bag_counts > 0
        is_positive, is_negative = (has_votes & (self._labels == label) for label in (1, 0))
        if not (is_positive.any() and is_negative.any()):
            return np.full(len(vote_sums), 0.5)
        votes = vote_sums / np.maximum(self._out_of_bag_counts, 1)
        weights = self._weights * is_positive, self._weights * is_negative
        blocks = np.split(votes, range(_AUC_BLOCK_ROW_COUNT, len(votes), _AUC_BLOCK_ROW_COUNT))
        return np.concatenate([_compute_row_aucs(block, *weights) for block in blocks])


class OutOfBagScorer:
    """Averages the AUCs of a `BinaryOutOfBagScorer` over all pairs of classes."""

    def __init__(
        self,
        values: FloatArray,
        labels: IntArray,
        subject_indices: IntArray,
        fit_mask: BoolArray,
        tree_count: int,
        seed: int,
        weights: FloatArray | None = None,
    ) -> None:
        self.values, self.labels = values, labels
        weights = np.ones(len(labels)) if weights is None else weights
        pairs = list_class_pairs(int(labels.max()) + 1)
        self._pair_scorers = [
            BinaryOutOfBagScorer(
                values[mask],
                pair_labels,
                subject_indices[mask],
                fit_mask[mask],
                tree_count,
                seed,
                weights[mask],
            )
            for mask, pair_labels in (binarize_pair_labels(labels, pair) for pair in pairs)
        ]

    def score_single_features(self) -> FloatArray:
        """Return the mean AUC of a forest on each feature by itself."""
        return np.mean([scorer.score_single_features() for scorer in self._pair_scorers], axis=0)

    def score_prefixes(self, order: IntArray) -> FloatArray:
        """Return the mean AUC of a forest on each prefix of `order`."""
        return np.mean([scorer.score_prefixes(order) for scorer in self._pair_scorers], axis=0)


class RfAucCorSelector:
    """The `Selector` of RF-AUC-Cor, whose candidates are the values of K."""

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
        indices = request.test_indices
        scorer = OutOfBagScorer(
            features.prepare_tree_input(split_index, indices)[indices],
            tuning_labels,
            features.outer_splits.subject_indices[indices],
            np.isin(indices, request.training_indices),
            SELECTOR_TREE_COUNT if subset_sizes is None else _INNER_FOLD_TREE_COUNT,
            request.seed,
            matching_weights[indices],
        )
        return run_rf_auc_cor(scorer, candidates, subset_sizes)


def run_rf_auc_cor(
    scorer: OutOfBagScorer, k_values: Sequence[int], subset_sizes: IntArray | None = None
) -> SelectionResult:
    """Order the scorer's features for each K, and score every prefix.

    On a tie, the shorter prefix and the earlier K are selected. Given `subset_sizes`, of shape
    (len(k_values),), no prefix is scored, which saves nearly all of the time.
    """
    timestamps = [process_time()]
    aucs = scorer.score_single_features()
    correlations = compute_absolute_correlations(scorer.values)
    # In a small cohort many features share the top AUC, and their names must not decide.
    ranking = np.lexsort(
        (-compute_eta_squared(scorer.values, scorer.labels), -aucs.round(_TIE_DECIMALS))
    )
    timestamps.append(process_time())
    orders = np.empty((len(k_values), len(ranking)), np.int64)
    prefix_aucs = np.full(orders.shape, np.nan)
    for index, k in enumerate(k_values):
        min_length = None if subset_sizes is None else subset_sizes[index]
        orders[index] = interleave_features(ranking, correlations, k, min_length)
        if subset_sizes is None:
            prefix_aucs[index] = scorer.score_prefixes(orders[index])
        timestamps.append(process_time())
    if subset_sizes is None:
        subset_sizes = find_first_minimum(-prefix_aucs.T) + 1
    return SelectionResult(
        feature_scores=aucs,
        feature_orders=orders,
        prefix_scores=prefix_aucs,
        subset_sizes=np.minimum(subset_sizes, len(ranking)),
        best_candidate_index=int(find_first_minimum(-prefix_aucs.max(axis=1))),
        cpu_seconds=np.diff(timestamps),
    )


def compute_absolute_correlations(values: FloatArray) -> FloatArray:
    """Return Pearson's |r| for every pair of columns; 1 for a constant, which adds nothing."""
    centered = _center_columns(values)
    norms = np.linalg.norm(centered, axis=0)
    centered /= np.where(norms > 0, norms, 1)
    correlations = centered.T @ centered
    correlations[norms == 0] = correlations[:, norms == 0] = 1
    return np.abs(correlations, out=correlations).round(_TIE_DECIMALS, out=correlations)


def compute_eta_squared(values: FloatArray, labels: IntArray) -> FloatArray:
    """Return η², the between-class fraction of each column's variance."""
    centered = _center_columns(values)
    classes = (centered[labels == label] for label in np.unique(labels))
    between = np.sum([len(rows) * rows.mean(axis=0) ** 2 for rows in classes], axis=0)
    total = (centered**2).sum(axis=0)
    return (between / np.where(total > 0, total, 1)).round(_TIE_DECIMALS)


def interleave_features(
    ranking: IntArray, correlations: FloatArray, k: int, min_length: int | None = None
) -> IntArray:
    """Take the best remaining feature, then the `k` least correlated with it, and repeat.

    Parameters
    ----------
    ranking : shape (feature_count,)
        Feature indices, best first.
    correlations : shape (feature_count, feature_count)
    min_length
        If given, the features past this many may follow in the order of `ranking`.
    """
    if not k:
        return ranking
    remaining = ranking
    order: list[int] = []
    while len(remaining) and len(order) < (min_length or len(ranking)):
        best, rest = remaining[0], remaining[1:]
        uncorrelated = np.argsort(correlations[best, rest], kind="stable")[:k]
        order += [best, *rest[uncorrelated]]
        remaining = np.delete(rest, uncorrelated)
    return np.concatenate([order, remaining])


def _compute_row_aucs(
    scores: FloatArray, positive_weights: FloatArray, negative_weights: FloatArray
) -> FloatArray:
    """Return each row's AUC, given weights that are 0 outside their class; a tie counts ½."""
    order = scores.argsort(axis=1)
    is_step = np.diff(np.take_along_axis(scores, order, axis=1)) != 0
    totals = negative_weights[order].cumsum(axis=1)
    # The negative weight below each run of tied scores, and up to its end.
    below, up_to = np.zeros_like(totals), totals.copy()
    below[:, 1:] = np.where(is_step, totals[:, :-1], 0)
    up_to[:, :-1][~is_step] = np.inf
    below = np.maximum.accumulate(below, axis=1)
    up_to = np.minimum.accumulate(up_to[:, ::-1], axis=1)[:, ::-1]
    doubled_u = np.einsum("ij,ij->i", below + up_to, positive_weights[order])
    return doubled_u / (2 * positive_weights.sum() * negative_weights.sum())


def _center_columns(values: FloatArray) -> FloatArray:
    """Subtract the column means, so that a constant column becomes exactly 0."""
    centered = values.astype(np.float64) - values[0]
    centered -= centered.mean(axis=0)
    return centered
