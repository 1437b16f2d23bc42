"""Texture features of a volume, from the co-occurrence matrices of its masked axial slices.

There are 288 features of grey-level co-occurrence matrices (GLCMs) and 15 of the grey-gradient
co-occurrence matrix (GGCM). In the formulas, levels start at 1.
"""

from itertools import permutations, product

import numpy as np

from brainvote.features import cooccurrence
from brainvote.features.texture_names import (
    GGCM_FEATURE_NAMES,
    GLCM_ANGLES,
    GLCM_DISTANCES,
    GLCM_FEATURE_NAMES,
)
from brainvote.imaging.core.volume import VoxelGrid
from brainvote.utils.errors import InputError
from brainvote.utils.jit import njit
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

_MAX_GLCM_DISTANCE = max(GLCM_DISTANCES)
_PIXEL_ASPECT_TOLERANCE = 0.01
_INVALID_MAP_HINT = "Repair the map, or list the scan under `exclude`."


def compute_texture_features(
    volume: FloatArray, grid: VoxelGrid, mask: BoolArray, origin: str, levels: int = 32
) -> FloatArray:
    """Compute the texture features of one volume.

    Parameters
    ----------
    volume, mask : shape `grid.shape`
        The map and the voxels to use.
    grid
        May have any axis order.
    origin
        Names the scan in errors.
    levels
        Number of grey and gradient levels, from 2 to `cooccurrence.MAX_LEVEL_COUNT`.

    Returns
    -------
    FloatArray of shape (303,)
        In the order of `TEXTURE_FEATURE_NAMES`.

    Raises
    ------
    InputError
        If the masked values are constant or not finite, or the mask is too small.
    """
    glcms, ggcm = compute_cooccurrence_matrices(volume, grid, mask, origin, levels)
    pair_counts = glcms.sum(axis=(1, 2)).tolist()
    offsets = product(GLCM_DISTANCES, GLCM_ANGLES)
    for (distance, angle), pair_count in zip(offsets, pair_counts, strict=True):
        if not pair_count:
            raise InputError(
                f"The mask of {origin} has no two voxels {distance} apart at {angle}° in an axial "
                "slice, so its texture is undefined. Give a mask of the whole brain."
            )
    return np.append(compute_glcm_features(glcms), compute_ggcm_features(ggcm))


def compute_cooccurrence_matrices(
    volume: FloatArray, grid: VoxelGrid, mask: BoolArray, origin: str, levels: int = 32
) -> tuple[IntArray, IntArray]:
    """Count co-occurrences over all axial slices. See `compute_texture_features` for parameters.

    Returns
    -------
    glcms : shape (24, levels, levels)
        Symmetric counts, ordered by distance and then by angle.
    ggcm : shape (levels, levels)
        Counts by grey level and gradient level.
    """
    if not 2 <= levels <= cooccurrence.MAX_LEVEL_COUNT:
        raise InputError(
            f"`levels` is {levels}, but must be from 2 to {cooccurrence.MAX_LEVEL_COUNT}."
        )
    if not volume.shape == mask.shape == grid.shape:
        raise ValueError(
            f"{origin}: volume.shape={volume.shape} and mask.shape={mask.shape} must equal "
            f"grid.shape={grid.shape}."
        )
    slices, slice_mask, is_mirrored = _extract_axial_slices(volume, grid, mask, origin)
    runs = cooccurrence.find_mask_runs(slice_mask.ravel().view(np.uint8))
    if not len(runs):
        raise InputError(f"The mask covers no voxel of {origin}. Give one in its space.")

    values, gradients = _extract_values_and_gradients(slices, slice_mask, runs, origin)
    low, high = _compute_tail_percentile(values, 1), _compute_tail_percentile(values, 99)
    gradient_high = _compute_tail_percentile(gradients, 99)
    if high == low or gradient_high == 0:
        raise InputError(
            f"{origin} is constant almost everywhere inside the mask, so it has no texture. "
            f"{_INVALID_MAP_HINT}"
        )
    if not np.isfinite(gradient_high):
        raise InputError(f"{origin} holds values too large for a brain map. {_INVALID_MAP_HINT}")
    grey_levels = cooccurrence.quantize_values(values, low, high, levels)
    gradient_levels = cooccurrence.quantize_values(gradients, 0.0, gradient_high, levels)
    glcms = _count_level_pairs(grey_levels, runs, slices.shape, levels)
    if is_mirrored:
        glcms = glcms[:, [0, 3, 2, 1]]
    ggcm = cooccurrence.count_joint_levels(grey_levels, gradient_levels, levels).astype(np.int64)
    return (glcms + glcms.mT).reshape(-1, levels, levels), ggcm


def _extract_axial_slices(
    volume: FloatArray, grid: VoxelGrid, mask: BoolArray, origin: str
) -> tuple[FloatArray, BoolArray, bool]:
    """Return axial slices with square pixels, their mask, and whether they are mirrored.

    The arrays have the shape (slice_count, row_count, column_count), and no masked pixel is on a
    slice's border. Mirroring only swaps the two diagonal angles, so reporting it avoids a copy.
    """
    spacing = grid.spacing
    cosines = (grid.affine[2::-1, :3] / spacing).tolist()
    axes = max(
        permutations(range(3)),
        key=lambda order: sum(abs(row[axis]) for row, axis in zip(cosines, order, strict=True)),
    )
    is_reversed = [row[axis] < 0 for row, axis in zip(cosines, axes, strict=True)]
    slices, slice_mask = volume.transpose(axes), np.asarray(mask, bool).transpose(axes)
    pixel_size = spacing[list(axes[1:])]
    if pixel_size.max() > pixel_size.min() * (1 + _PIXEL_ASPECT_TOLERANCE):
        axis = 1 + int(pixel_size.argmax())
        # Rounding depends on the direction of interpolation, so that is fixed in world space.
        flip_axes = (axis,) if is_reversed[axis] else ()
        slices, slice_mask = _resample_axis(
            np.flip(_replace_nonfinite_background(slices, slice_mask, origin), flip_axes),
            np.flip(slice_mask, flip_axes),
            axis,
            pixel_size.max() / pixel_size.min(),
        )
        slices, slice_mask = np.flip(slices, flip_axes), np.flip(slice_mask, flip_axes)
    projection = np.asarray(slice_mask.any(axis=0))
    if np.count_nonzero(projection) > np.count_nonzero(projection[1:-1, 1:-1]):
        padding = ((0, 0), (1, 1), (1, 1))
        slices, slice_mask = np.pad(slices, padding, "edge"), np.pad(slice_mask, padding)
    return np.ascontiguousarray(slices, np.float32), slice_mask, is_reversed[1] != is_reversed[2]


def _resample_axis(
    image: FloatArray, mask: BoolArray, axis: int, factor: float
) -> tuple[FloatArray, BoolArray]:
    """Upsample `axis` by `factor`: `image` linearly, and `mask` by nearest neighbour."""
    last_index = image.shape[axis] - 1
    positions = np.minimum(np.arange(int(last_index * factor + 1e-3) + 1) / factor, last_index)
    lower_indices = positions.astype(np.int64)
    weights = (positions - lower_indices).reshape(-1, *[1] * (2 - axis))
    lower = image.take(lower_indices, axis)
    upper = image.take(np.minimum(lower_indices + 1, last_index), axis)
    nearest_indices = (positions + 0.5001).astype(np.int64)
    return lower + (upper - lower) * weights, mask.take(nearest_indices, axis)


def _replace_nonfinite_background(image: FloatArray, mask: BoolArray, origin: str) -> FloatArray:
    """Replace SPM's NaN outside `mask` by 0, since the gradient filter reads those voxels."""
    is_finite = np.isfinite(image)
    if invalid_count := np.count_nonzero(mask & ~is_finite):
        raise InputError(
            f"{origin} has {invalid_count:,} NaN or infinite voxel{'s' * int(invalid_count > 1)} "
            f"inside the mask. {_INVALID_MAP_HINT}"
        )
    return np.where(is_finite, image, np.float32(0))


def _extract_values_and_gradients(
    slices: FloatArray, mask: BoolArray, runs: IntArray, origin: str
) -> tuple[FloatArray, FloatArray]:
    """Return the value and the Sobel magnitude of each voxel in `runs`."""
    voxel_count, width = (runs[:, 1] - runs[:, 0]).sum(), slices.shape[2]
    values, gradients = np.empty((2, voxel_count + cooccurrence.VECTOR_PADDING), np.float32)
    if not cooccurrence.gather_values_and_gradients(slices.ravel(), width, runs, values, gradients):
        slices = _replace_nonfinite_background(slices, mask, origin)
        cooccurrence.gather_values_and_gradients(slices.ravel(), width, runs, values, gradients)
    return values[:voxel_count], gradients[:voxel_count]


def _compute_tail_percentile(values: FloatArray, percent: int) -> float:
    """Compute `np.percentile`, sorting only the tail beyond a threshold estimated from a sample."""
    sign = 1.0 if percent > 50 else -1.0
    # Rank 0 is the most extreme value of the tail.
    rank, remainder = divmod((len(values) - 1) * min(percent, 100 - percent), 100)
    sample = np.sort(sign * values[::211])
    threshold = float(sample[-1 - len(sample) // 50])
    tail = cooccurrence.extract_tail_values(values, threshold, sign, 32)
    # A short tail suffices if the threshold itself is a frequent value, as 0 is in a tissue map.
    shortfall = rank + 2 - len(tail)
    if shortfall > 0 and np.count_nonzero(values == sign * threshold) < shortfall:
        return float(np.percentile(values.astype(np.float64), percent))
    neighbours = np.append(np.sort(tail)[::-1][rank : rank + 2], [threshold, threshold])
    outer, inner = neighbours[:2].tolist()
    return sign * (outer + (inner - outer) * remainder / 100)


def _count_level_pairs(
    grey_levels: IntArray, runs: IntArray, shape: tuple[int, ...], level_count: int
) -> IntArray:
    """Count level pairs, with the shape (distance_count, angle_count, level_count, level_count).

    The angles assume that columns run to the subject's right, and rows to the front.
    """
    image, runs, width = cooccurrence.pack_slices(
        grey_levels, runs, shape[1], shape[2], _MAX_GLCM_DISTANCE
    )
    counts = np.empty((len(GLCM_DISTANCES), len(GLCM_ANGLES), level_count, level_count), np.int64)
    diagonal_offset = width + 1
    for distance in GLCM_DISTANCES[::2]:
        near, far = distance * diagonal_offset, (distance + 1) * diagonal_offset
        pair_counts = cooccurrence.count_level_triples(image, runs, near, far, level_count)
        counts[distance - 1 : distance + 1, 1] = pair_counts[:2]
    # A voxel's right and anterior neighbours form a pair at 135°. That voxel may be outside the
    # mask, so the runs are extended to the left.
    runs[:, 0] = np.maximum(runs[:, 0] - _MAX_GLCM_DISTANCE, np.append(0, runs[:-1, 1]))
    for distance in GLCM_DISTANCES:
        counts[distance - 1, [0, 2, 3]] = cooccurrence.count_level_triples(
            image, runs, distance, distance * width, level_count
        )
    return counts


def compute_glcm_features(counts: IntArray) -> FloatArray:
    """Compute the features of grey-level co-occurrence matrices.

    Parameters
    ----------
    counts : shape (matrix_count, level_count, level_count)
        Symmetric co-occurrence counts.

    Returns
    -------
    FloatArray of shape (matrix_count, 12)
        Columns are in the order of `GLCM_FEATURE_NAMES`.
    """
    level = np.arange(1, counts.shape[1] + 1)
    p = counts / counts.sum(axis=(1, 2), keepdims=True)
    _, variance = _compute_moments(p.sum(axis=2), level)
    sums, differences = _sum_diagonals(p)
    sum_average, sum_variance = _compute_moments(sums, np.arange(sums.shape[1]))
    difference_average, difference_variance = _compute_moments(differences, level - 1)
    contrast = differences @ (level - 1) ** 2
    flat_p = p.reshape(len(p), -1)
    features = {
        "angular_second_moment": np.vecdot(flat_p, flat_p),
        "variance": variance,
        "inverse_difference_moment": differences @ (1 / (1 + (level - 1) ** 2)),
        "sum_average": sum_average,
        "sum_variance": sum_variance,
        "contrast": contrast,
        "entropy": _compute_entropy(flat_p),
        # contrast = 2 * (variance - covariance). A single level has the correlation 1.
        "correlation": 1 - contrast / np.where(variance > 0, 2 * variance, 1),
        "difference_average": difference_average,
        "sum_entropy": _compute_entropy(sums),
        "difference_entropy": _compute_entropy(differences),
        "difference_variance": difference_variance,
    }
    return np.column_stack([features[name] for name in GLCM_FEATURE_NAMES])


def compute_ggcm_features(counts: IntArray) -> FloatArray:
    """Compute the features of a grey-gradient co-occurrence matrix.

    Parameters
    ----------
    counts : shape (level_count, level_count)
        Counts by grey level and gradient level.

    Returns
    -------
    FloatArray of shape (15,)
        In the order of `GGCM_FEATURE_NAMES`.
    """
    level = np.arange(1, len(counts) + 1)
    total = counts.sum()
    # The marginals are summed as integers, so that a single level has a variance of exactly 0.
    p, grey, gradient = counts / total, counts.sum(axis=1) / total, counts.sum(axis=0) / total
    grey_average, grey_variance = _compute_moments(grey, level)
    gradient_average, gradient_variance = _compute_moments(gradient, level)
    covariance = (level - grey_average) @ p @ (level - gradient_average)
    sd_product = np.sqrt(grey_variance * gradient_variance)
    squared_differences = (level[:, None] - level) ** 2
    features = {
        "small_gradient_advantage": gradient @ (1 / level**2),
        "large_gradient_advantage": gradient @ level**2,
        "grey_inhomogeneity": grey @ grey,
        "gradient_inhomogeneity": gradient @ gradient,
        "energy": np.sum(p**2),
        "grey_average": grey_average,
        "gradient_average": gradient_average,
        "grey_sd": np.sqrt(grey_variance),
        "gradient_sd": np.sqrt(gradient_variance),
        "correlation": covariance / sd_product if sd_product else 0.0,
        "grey_entropy": _compute_entropy(grey),
        "gradient_entropy": _compute_entropy(gradient),
        "mixed_entropy": _compute_entropy(p.ravel()),
        "inertia": np.sum(p * squared_differences),
        "inverse_difference_moment": np.sum(p / (1 + squared_differences)),
    }
    return np.array([features[name] for name in GGCM_FEATURE_NAMES])


@njit(cache=True, nogil=True)
def _sum_diagonals(p: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each matrix's distributions of the sum and the absolute difference of levels."""
    matrix_count, level_count, _ = p.shape
    sums, differences = (
        np.zeros((matrix_count, 2 * level_count + 1)),
        np.zeros((matrix_count, level_count)),
    )
    for index, i, j in np.ndindex(p.shape):
        sums[index, i + j + 2] += p[index, i, j]
        differences[index, abs(i - j)] += p[index, i, j]
    return sums, differences


def _compute_moments(p: FloatArray, values: IntArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean and variance of `values` under the distributions in the last axis of `p`."""
    mean = p @ values
    return mean, np.vecdot(p, (values - mean[..., None]) ** 2)


def _compute_entropy(p: FloatArray) -> FloatArray:
    """Return the entropy in bits of the distributions in the last axis of `p`."""
    return 0 - np.vecdot(p, np.log2(np.where(p > 0, p, 1)))
