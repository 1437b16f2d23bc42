"""Voxelwise t-tests that select regions or voxels, for all training sets at once.

Each is the test of the class difference in a general linear model (GLM). Without covariates, that
is the two-sample t-test with pooled variance.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import stdtrit

from brainvote.utils.io import ArrayRecord
from brainvote.utils.jit import njit
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

# Training sets whose sums exceed this size are deferred to a further pass over the scans.
_MAX_ACCUMULATOR_BYTES = 1_500_000_000
_MAP_BATCH_SIZE = 32
_VOXEL_BLOCK_SIZE = 256
# A residual sum of squares below this fraction of the raw one is rounding error.
_ZERO_VARIANCE_TOLERANCE = 1e-12
# A smaller eigenvalue of the normalized design's cross-product marks collinear columns.
_RANK_TOLERANCE = 1e-10


@dataclass(frozen=True)
class RegionSelection(ArrayRecord):
    """The regions that the t-test selects in each training set.

    Attributes
    ----------
    chosen : shape (set_count, region_count)
        Whether the region is selected.
    fractions : shape (set_count, region_count)
        Fraction of the region's voxels that are significant.
    t : shape (voxel_count,)
        t-statistics of the last set; positive where the last class exceeds the first.
    critical : shape ()
        Critical value of |t| in that test.
    """

    chosen: BoolArray
    fractions: FloatArray
    t: FloatArray
    critical: FloatArray


def select_regions_by_ttest(
    read_scan: Callable[[int], FloatArray],
    subject_indices: IntArray,
    labels: IntArray,
    training_masks: BoolArray,
    regions: IntArray,
    region_count: int,
    p: float = 0.001,
    min_fraction: float = 0.05,
    covariates: FloatArray | None = None,
) -> RegionSelection:
    """Select the regions in which at least `min_fraction` of the voxels differ between classes.

    With more than two classes, a region's fraction is its maximum over all pairs of classes. If no
    region qualifies, the one with the largest fraction is selected, with ties broken by mean |t|.

    Parameters
    ----------
    read_scan
        Returns the smoothed, masked values of the scan at an index, of shape (voxel_count,).
    subject_indices, labels : shape (scan_count,)
        Subject and class index of each scan.
    training_masks : shape (set_count, scan_count)
        The scans of each training set.
    regions : shape (voxel_count,)
        Each voxel's region, from 1 to `region_count`, or 0 for none.
    region_count
        Number of regions.
    p
        Two-sided significance level of a voxel.
    min_fraction
        Minimum fraction of significant voxels in a selected region.
    covariates : shape (scan_count, term_count)
        The other columns of the GLM. They may be collinear.
    """
    region_sizes = np.bincount(regions, minlength=region_count + 1)[1:]
    if not region_sizes.any():
        raise ValueError("regions is 0 for every voxel: no voxel under the mask is in a region.")
    divisors = np.maximum(region_sizes, 1)
    fractions, mean_abs_t = np.zeros((2, len(training_masks), region_count))
    tests = _iter_pairwise_t_maps(
        read_scan, subject_indices, labels, training_masks, len(regions), covariates
    )
    for set_index, t, degrees_of_freedom in tests:
        critical, abs_t = -stdtrit(degrees_of_freedom, p / 2), np.abs(t)
        significant_counts = np.bincount(regions[abs_t > critical], minlength=region_count + 1)[1:]
        abs_t_sums = np.bincount(regions, abs_t, region_count + 1)[1:]
        fractions[set_index] = np.maximum(fractions[set_index], significant_counts / divisors)
        mean_abs_t[set_index] = np.maximum(mean_abs_t[set_index], abs_t_sums / divisors)
    is_nonempty = np.broadcast_to(region_sizes > 0, fractions.shape)
    selected = (fractions >= min_fraction) & is_nonempty
    # This has an effect only if no region qualifies, since otherwise the best one does.
    best_regions = np.lexsort((mean_abs_t, fractions, is_nonempty))[:, -1]
    selected[np.arange(len(selected)), best_regions] = True
    return RegionSelection(selected, fractions, t.astype(np.float32), np.array(critical))


def select_voxels_by_ttest(
    values: FloatArray,
    subject_indices: IntArray,
    labels: IntArray,
    training_masks: BoolArray,
    selected_count: int,
    covariates: FloatArray | None = None,
    weights: FloatArray | None = None,
) -> BoolArray:
    """Select the voxels with the largest |t| between any two classes, in each training set.

    Parameters
    ----------
    values : shape (scan_count, voxel_count)
    subject_indices, labels, training_masks
        As in `select_regions_by_ttest`.
    selected_count
        Number of voxels to select.
    covariates, weights
        As in `iter_t_maps`.

    Returns
    -------
    BoolArray of shape (set_count, voxel_count)
    """
    voxel_count = values.shape[1]
    max_abs_t = np.zeros((len(training_masks), voxel_count))
    for set_index, t, _ in _iter_pairwise_t_maps(
        values.__getitem__,
        subject_indices,
        labels,
        training_masks,
        voxel_count,
        covariates,
        weights,
    ):
        np.maximum(max_abs_t[set_index], np.abs(t), out=max_abs_t[set_index])
    selected = np.zeros(max_abs_t.shape, bool)
    for row, abs_t in zip(selected, max_abs_t, strict=True):
        cutoff_index = max(voxel_count - selected_count, 0)
        top = np.flatnonzero(abs_t >= np.partition(abs_t, cutoff_index)[cutoff_index])
        row[top[np.argsort(-abs_t[top], kind="stable")[:selected_count]]] = True
    return selected


def _iter_pairwise_t_maps(
    read_scan: Callable[[int], FloatArray],
    subject_indices: IntArray,
    labels: IntArray,
    training_masks: BoolArray,
    voxel_count: int,
    covariates: FloatArray | None,
    weights: FloatArray | None = None,
) -> Iterator[tuple[int, FloatArray, int]]:
    """Yield the set index, t-map and degrees of freedom for each pair of classes and each set.

    The pair of the first and the last class is yielded last.
    """
    class_pairs = combinations(range(labels.max() + 1), 2)
    for first, second in sorted(class_pairs, key=lambda pair: pair[1] - pair[0]):
        pair_masks = training_masks & np.isin(labels, (first, second))
        pair_labels = (labels == second).astype(np.int64)
        tests = iter_t_maps(
            read_scan, subject_indices, pair_labels, pair_masks, voxel_count, covariates, weights
        )
        for set_index, (t, degrees_of_freedom) in enumerate(tests):
            yield set_index, t, degrees_of_freedom


def iter_t_maps(
    read_scan: Callable[[int], FloatArray],
    subject_indices: IntArray,
    labels: IntArray,
    training_masks: BoolArray,
    voxel_count: int,
    covariates: FloatArray | None = None,
    weights: FloatArray | None = None,
) -> Iterator[tuple[FloatArray, int]]:
    """Test the class difference in each training set, on one mean per subject and class.

    Each set sums its own scans, in subject order. Subtracting the held-out scans from the totals
    would be faster, but would leak them into the result through rounding.

    Parameters
    ----------
    read_scan, subject_indices, training_masks, covariates
        As in `select_regions_by_ttest`.
    labels : shape (scan_count,)
        0 or 1.
    voxel_count
        Number of values that `read_scan` returns.
    weights : shape (scan_count,)
        Positive weights of the least-squares fit. With them, t serves only to rank the voxels.

    Yields
    ------
    t : shape (voxel_count,)
        Positive where class 1 has the larger adjusted mean. It is 0 for a voxel without residual
        variance, and everywhere if the covariates determine the class.
    degrees_of_freedom
    """
    design = np.eye(2)[labels] if covariates is None else np.hstack([np.eye(2)[labels], covariates])
    weights = np.ones(len(labels)) if weights is None else weights
    # A set needs a float64 sum for each column of the design, and a sum of squares.
    sets_per_pass = max(1, _MAX_ACCUMULATOR_BYTES // (8 * (design.shape[1] + 1) * voxel_count))
    for start in range(0, len(training_masks), sets_per_pass):
        masks = training_masks[start : start + sets_per_pass]
        observations = list(_iter_observations(subject_indices, labels, masks))
        yield from _iter_single_pass_t_maps(read_scan, observations, design, weights, voxel_count)


def _iter_single_pass_t_maps(
    read_scan: Callable[[int], FloatArray],
    observations: list[tuple[IntArray, BoolArray]],
    scan_design: FloatArray,
    scan_weights: FloatArray,
    voxel_count: int,
) -> Iterator[tuple[FloatArray, int]]:
    """Yield the results of `iter_t_maps` from a single pass over the scans."""
    membership = np.array([set_mask for _, set_mask in observations])
    design = np.array([scan_design[indices].mean(axis=0) for indices, _ in observations])
    weights = np.array([scan_weights[indices].mean() for indices, _ in observations])
    class_sizes = (membership.T @ design[:, :2]).astype(np.int64)
    if class_sizes.min() < 1:
        raise ValueError(
            "The t-test requires both classes in every training set; the class sizes are "
            f"{class_sizes.tolist()}."
        )
    sums = np.zeros((membership.shape[1], design.shape[1], voxel_count))
    square_sums = np.zeros((membership.shape[1], voxel_count))
    maps = np.empty((_MAP_BATCH_SIZE, voxel_count), np.float32)
    for start in range(0, len(observations), _MAP_BATCH_SIZE):
        batch = slice(start, start + _MAP_BATCH_SIZE)
        for map_index, (scan_indices, _) in enumerate(observations[batch]):
            rows = [read_scan(scan_index) for scan_index in scan_indices.tolist()]
            maps[map_index] = rows[0] if len(rows) == 1 else np.mean(rows, axis=0, dtype=np.float64)
        _accumulate_sums(maps, membership[batch], design[batch], weights[batch], sums, square_sums)
    for set_index, mask in enumerate(membership.T):
        yield _compute_t_statistics(
            design[mask], weights[mask], sums[set_index], square_sums[set_index]
        )


def _iter_observations(
    subject_indices: IntArray, labels: IntArray, training_masks: BoolArray
) -> Iterator[tuple[IntArray, BoolArray]]:
    """Yield the scans of one subject and class that are averaged, and the sets that use them."""
    keys = 2 * subject_indices + labels
    for key in np.unique(keys):
        scan_indices = np.flatnonzero(keys == key)
        masks = training_masks[:, scan_indices]
        # A set may contain only some of a subject's scans.
        for subset in map(np.array, sorted(set(map(tuple, masks.tolist())))):
            if subset.any():
                yield scan_indices[subset], (masks == subset).all(axis=1)


@njit(cache=True, nogil=True)
def _accumulate_sums(
    maps: FloatArray,
    membership: BoolArray,
    design: FloatArray,
    weights: FloatArray,
    sums: FloatArray,
    square_sums: FloatArray,
) -> None:
    """Add `maps` to each set's XᵀWy in `sums` and yᵀWy in `square_sums`, in cache-sized blocks."""
    voxel_count = maps.shape[1]
    for start in range(0, voxel_count, _VOXEL_BLOCK_SIZE):
        block_size = min(_VOXEL_BLOCK_SIZE, voxel_count - start)
        for set_index in range(len(sums)):
            for map_index in range(len(membership)):
                if not membership[map_index, set_index]:
                    continue
                weight = weights[map_index]
                for offset in range(block_size):
                    # Unsigned, since the check for a negative index prevents vectorization.
                    voxel = np.uint64(start + offset)
                    value = np.float64(maps[map_index, voxel])
                    square_sums[set_index, voxel] += weight * value * value
                for term in range(design.shape[1]):
                    # Most indicators of class and site are 0.
                    factor = weight * design[map_index, term]
                    if factor != 0:
                        for offset in range(block_size):
                            voxel = np.uint64(start + offset)
                            sums[set_index, term, voxel] += factor * maps[map_index, voxel]


def _compute_t_statistics(
    design: FloatArray, weights: FloatArray, sums: FloatArray, square_sums: FloatArray
) -> tuple[FloatArray, int]:
    """Return the t-map of the first two columns' difference, and its degrees of freedom."""
    is_used = design.any(axis=0)
    weighted = design[:, is_used] * np.sqrt(weights)[:, None]
    norms = np.linalg.norm(weighted, axis=0)
    eigenvalues, vectors = np.linalg.eigh(weighted.T @ weighted / np.outer(norms, norms))
    is_nonzero = eigenvalues > _RANK_TOLERANCE
    contrast = np.append([-1, 1], np.zeros(len(norms) - 2)) / norms
    is_estimable = np.square(contrast @ vectors[:, ~is_nonzero]).sum() < _RANK_TOLERANCE * (
        contrast @ contrast
    )
    degrees_of_freedom, t = len(design) - int(is_nonzero.sum()), np.zeros(len(square_sums))
    if degrees_of_freedom < 1 or not is_estimable:
        return t, max(degrees_of_freedom, 1)
    whitening = vectors[:, is_nonzero] / np.sqrt(eigenvalues[is_nonzero])
    direction = contrast @ whitening
    direction *= np.sqrt(degrees_of_freedom / (direction @ direction))
    with np.errstate(invalid="ignore"):
        projections = (whitening.T / norms) @ (sums if is_used.all() else sums[is_used])
        residual_squares = square_sums - np.einsum("ij,ij->j", projections, projections)
        has_variance = residual_squares > _ZERO_VARIANCE_TOLERANCE * square_sums
        np.divide(direction @ projections, np.sqrt(residual_squares), out=t, where=has_variance)
    return t, degrees_of_freedom
