"""Detection of near-duplicate scans under different subject ids, such as rescans.

Two scans are near-duplicates if they are much closer to each other than to their other neighbours.
Among independent subjects whose features have the intrinsic dimension m, a neighbour lies within
the fraction t of a further neighbour's distance with probability t^m. So m is estimated from the
further neighbours (Levina and Bickel, 2004), and t is set to make a chance pair rare in the whole
cohort. With few or strongly correlated features, t is close to 0.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from brainvote.utils.typing import FloatArray, IntArray

# Below this, a class or a site is as small as a set of rescans.
MIN_SUBJECT_COUNT = 16
_MIN_FEATURE_COUNT = 10
_MAX_FEATURE_COUNT = 512
# Above this share of the first principal component, the features are one measure.
_MAX_LEADING_VARIANCE_SHARE = 0.8
_MAX_REFERENCE_RANK = 8
_SUBJECTS_PER_REFERENCE_RANK = 8
_FALSE_PAIR_PROBABILITY = 1e-3
_MAX_DISTANCE_RATIO = 0.6
_BLOCK_VALUE_COUNT = 2_000_000


def sample_feature_indices(feature_count: int) -> IntArray:
    """Return the evenly spaced indices of the features that scans are compared in."""
    count = min(feature_count, _MAX_FEATURE_COUNT)
    return np.arange(count) * feature_count // max(count, 1)


def find_near_duplicates(values: FloatArray, subject_ids: Sequence[str]) -> list[list[str]]:
    """Find the pairs of subjects that have near-duplicate scans. No label is used.

    Time is quadratic in the number of scans, and memory is linear.

    Parameters
    ----------
    values : shape (scan_count, feature_count)
        The features in `sample_feature_indices`, with NaN for a missing value.
    subject_ids : shape (scan_count,)

    Returns
    -------
    list of list of str
        The sorted pairs of subject ids.
    """
    ids, subject_indices = np.unique(subject_ids, return_inverse=True)
    if len(ids) < MIN_SUBJECT_COUNT:
        return []
    order = np.argsort(subject_indices, kind="stable")
    values, subject_indices = _select_informative_features(values[order]), subject_indices[order]
    if values.shape[1] < _MIN_FEATURE_COUNT:
        return []
    scores = _compute_normal_scores(values)
    variances, axes = np.linalg.eigh(scores.T @ scores)
    if variances[-1] > _MAX_LEADING_VARIANCE_SHARE * variances.sum():
        return []
    # Factors such as head size, age and site dominate distances and identify no subject, so each
    # principal component's variance is capped at the mean.
    mean_variance = variances.sum() / min(scores.shape)
    scores = scores @ (axes * np.sqrt(mean_variance / np.maximum(variances, mean_variance)))
    first_scans = np.unique(subject_indices, return_index=True)[1]
    rank = min(len(ids) // _SUBJECTS_PER_REFERENCE_RANK, _MAX_REFERENCE_RANK)
    neighbors, distances = _find_nearest_subjects(scores, subject_indices, first_scans, 2 * rank)

    log_ratios = np.diff(np.log(distances[:, rank - 1 :]), axis=1)
    inverse_dimension = max((log_ratios * np.arange(rank, 2 * rank)).mean(), 1 / values.shape[1])
    pair_probability = _FALSE_PAIR_PROBABILITY / (len(values) * (rank - 1))
    max_ratio = min(pair_probability**inverse_dimension, _MAX_DISTANCE_RATIO)

    # Both scans must be far from their other neighbours, or any outlier would join its nearest.
    references = distances[:, rank - 1]
    neighbor_references = np.minimum.reduceat(references, first_scans)[neighbors]
    is_close = distances < max_ratio * np.minimum(references[:, None], neighbor_references)
    candidates = np.column_stack([np.nonzero(is_close)[0], neighbors[is_close]])
    if not len(candidates):
        return []
    scans, subjects = _confirm_candidates(values, first_scans, candidates, neighbors[:, rank - 1]).T
    pairs = np.sort(np.column_stack([subject_indices[scans], subjects]), axis=1)
    return ids[np.unique(pairs, axis=0)].tolist()


def _confirm_candidates(
    values: FloatArray, first_scans: IntArray, candidates: IntArray, reference_subjects: IntArray
) -> IntArray:
    """Keep the rows (scan, subject) of `candidates` whose values agree, and not just their ranks.

    Ranks hide the differences between two outliers.
    """
    scaled = values / np.nanmedian(np.abs(values - np.nanmedian(values, axis=0)), axis=0)
    reference_differences = _compute_differences(scaled, scaled[first_scans[reference_subjects]])
    subject_values = np.split(scaled, first_scans[1:])
    differences = [
        _compute_differences(subject_values[subject], scaled[scan]).min()
        for scan, subject in candidates
    ]
    return candidates[differences < _MAX_DISTANCE_RATIO * np.median(reference_differences)]


def _compute_differences(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the median absolute difference of each row; a missing value differs infinitely."""
    return np.median(np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf), axis=1)


def _select_informative_features(values: FloatArray) -> FloatArray:
    """Drop the features that are mostly missing or mostly one value, which would only add noise."""
    is_informative = np.zeros(values.shape[1], bool)
    for index, column in enumerate(values.T):
        counts = np.unique(column[~np.isnan(column)], return_counts=True)[1]
        known_count, mode_count = counts.sum(), counts.max(initial=0)
        is_informative[index] = 2 * known_count > len(column) and 2 * mode_count < known_count
    return values[:, is_informative]


def _compute_normal_scores(values: FloatArray) -> FloatArray:
    """Map each feature to normal quantiles, so that no scale or outlier dominates.

    Ties are broken and missing values are drawn at random, so that two scans are not close merely
    because they share a discrete value or a gap.
    """
    rng, scan_count = np.random.default_rng(0), len(values)
    probabilities = (np.arange(scan_count) + 0.5) / scan_count
    quantiles = np.array(list(map(NormalDist().inv_cdf, probabilities.tolist())), np.float32)
    columns = []
    for column in values.T:
        known = rng.permutation(np.flatnonzero(~np.isnan(column)))
        known = known[np.argsort(column[known], kind="stable")]
        scores = rng.permutation(quantiles)
        scores[known] = quantiles[np.arange(1, 2 * len(known), 2) * scan_count // (2 * len(known))]
        columns.append(scores)
    return np.array(columns).T


def _find_nearest_subjects(
    scores: FloatArray, subject_indices: IntArray, first_scans: IntArray, count: int
) -> tuple[IntArray, FloatArray]:
    """Return each scan's `count` nearest other subjects, and their distances, in ascending order.

    The scans must be sorted by subject. The distance is that between unit vectors, since the
    Euclidean distance would put all scans with little noise close together.
    """
    tiny = np.finfo(np.float32).eps
    unit_rows = scores / np.maximum(np.linalg.norm(scores, axis=1, keepdims=True), tiny)
    block_size = max(_BLOCK_VALUE_COUNT // len(scores), 1)
    neighbors, cosines = [], []
    for start in range(0, len(scores), block_size):
        block = unit_rows[start : start + block_size] @ unit_rows.T
        if len(first_scans) < len(scores):
            block = np.maximum.reduceat(block, first_scans, axis=1)
        block[np.arange(len(block)), subject_indices[start : start + block_size]] = -np.inf
        nearest = np.argpartition(block, -count, axis=1)[:, -count:]
        order = np.argsort(-np.take_along_axis(block, nearest, axis=1), axis=1)
        neighbors.append(np.take_along_axis(nearest, order, axis=1))
        cosines.append(np.take_along_axis(block, neighbors[-1], axis=1))
    return np.vstack(neighbors), np.sqrt(np.maximum(2 - 2 * np.vstack(cosines), tiny))
