"""The built-in TBSS engine: registration, skeletonisation and projection without FSL.

The skeleton consists of the ridges of mean FA. Projection assigns each skeleton voxel the highest
nearby FA of a scan, which is the centre of the tract in that scan.

Arithmetic is in float32 and in a fixed order, because ties determine which voxels are selected.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Self

import numpy as np
from scipy.ndimage import distance_transform_edt, find_objects

from brainvote.imaging.core.pose import Pose
from brainvote.imaging.core.resampling import Warp
from brainvote.imaging.core.volume import Volume
from brainvote.imaging.tbss.diffusion import erode_fa, threshold_background
from brainvote.imaging.tbss.skeleton import Skeleton, find_skeleton_voxels
from brainvote.utils.jit import njit
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

# The 27 offsets of a 3×3×3 neighbourhood in Fortran order. A direction is a row index.
_NEIGHBOR_OFFSETS = np.array([offset[::-1] for offset in product((-1, 0, 1), repeat=3)])
_ZERO_OFFSET_INDEX = 13
_OFFSET_LENGTH_WEIGHTS = (np.maximum((_NEIGHBOR_OFFSETS**2).sum(axis=1), 1) ** -0.7).astype(
    np.float32
)
_SEARCH_RADIUS_VOXELS = 30


def register_fa(fa: Volume, template: Volume, pose: Pose, warp_path: Path) -> tuple[Volume, float]:
    """Implement `TbssEngine.register_fa` with greedy."""
    # Imported here because it loads ITK, which the cohort-level jobs do not need.
    from brainvote.imaging.core import registration

    eroded_fa = fa.with_values(erode_fa(fa.values))
    warp = registration.register_to_template(eroded_fa, threshold_background(template), pose)
    warp.save(warp_path)
    return warp.resample(eroded_fa, template.grid), float(warp.min_jacobian)


def compute_skeleton(mean_fa: Volume) -> Volume:
    """Implement `TbssEngine.compute_skeleton`."""
    return mean_fa.with_values(find_ridges(mean_fa.values)[0])


def compute_distance_map(
    skeleton: Volume, brain_mask: Volume, threshold: float
) -> tuple[Volume, Volume]:
    """Implement `TbssEngine.compute_distance_map`."""
    skeleton_mask = skeleton.values >= np.float32(threshold)
    off_skeleton = (brain_mask.values > 0) & ~skeleton_mask
    distances = np.zeros_like(brain_mask.values)
    for bounding_box in find_objects(off_skeleton.view(np.uint8)):
        padded_box = tuple(slice(max(span.start - 1, 0), span.stop + 1) for span in bounding_box)
        distances[padded_box] = distance_transform_edt(
            off_skeleton[padded_box], brain_mask.grid.spacing
        )
    return brain_mask.with_values(skeleton_mask), brain_mask.with_values(distances)


def project_fa(
    skeleton: Skeleton, threshold: float, scans: Iterable[Volume]
) -> Iterator[tuple[FloatArray, IntArray]]:
    """Project FA maps onto the skeleton, one scan at a time.

    Parameters
    ----------
    skeleton
        The skeleton images of the cohort.
    threshold
        Only skeleton voxels with a mean FA above this receive a value.
    scans
        Aligned FA maps on the grid of the skeleton.

    Yields
    ------
    values : shape (voxel_count,)
        The projected FA, in the order of `find_skeleton_voxels`.
    source_indices : shape (voxel_count,)
        Fortran-order index of the voxel that each value was taken from.
    """
    candidates = ProjectionCandidates.from_skeleton(
        find_skeleton_voxels(skeleton.mean_FA_skeleton, threshold),
        find_ridges(skeleton.mean_FA.values)[1],
        skeleton.mean_FA_skeleton_mask_dst.values,
        skeleton.tube_mask.values != 0,
    )
    for scan in scans:
        masked_fa = scan.flat_values * skeleton.mean_FA_mask.flat_values
        source_indices = candidates.select_maxima(masked_fa)
        yield masked_fa[source_indices], source_indices


def project_measure(
    scan: Volume, warp: Warp | None, brain_mask: Volume, source_indices: IntArray
) -> FloatArray:
    """Project a non-FA measure from the voxels that FA was taken from.

    Parameters
    ----------
    scan
        The map of the measure.
    warp
        The warp of the scan, evaluated only at `source_indices`; `None` if the map is aligned.
    brain_mask
        The common mask of the cohort. Values outside it are 0.
    source_indices : shape (voxel_count,)
        As yielded by `project_fa` for the same scan.

    Returns
    -------
    FloatArray of shape (voxel_count,)
    """
    values = (
        warp.sample(scan, brain_mask.grid, source_indices)
        if warp
        else scan.flat_values[source_indices]
    )
    return np.where(brain_mask.flat_values[source_indices] > 0, values, 0)


def find_ridges(mean_fa: FloatArray) -> tuple[FloatArray, IntArray]:
    """Find the local maxima of mean FA in the direction perpendicular to each tract.

    Parameters
    ----------
    mean_fa : shape (x_size, y_size, z_size)

    Returns
    -------
    ridges : shape (x_size, y_size, z_size)
        Mean FA on the ridges, and 0 elsewhere.
    directions : shape (x_size, y_size, z_size)
        The perpendicular direction at each voxel, as an index into `_NEIGHBOR_OFFSETS`.
    """
    directions = _apply_mode_filter(_estimate_directions(mean_fa))
    return _apply_non_maximum_suppression(mean_fa, directions), directions


@njit(inline="always")
def _get_voxel_or_zero(image: FloatArray, x: int, y: int, z: int) -> float:
    """Return `image[x, y, z]`, or 0 if the index is out of bounds."""
    x_size, y_size, z_size = image.shape
    in_bounds = 0 <= x < x_size and 0 <= y < y_size and 0 <= z < z_size
    return image[x, y, z] if in_bounds else np.float32(0)  # type: ignore[return-value]


@njit(inline="always")
def _round_half_away_from_zero(value: float) -> int:
    """Round as C does; Python's `round` rounds ties to even."""
    return int(value + 0.5) if value > 0 else int(value - 0.5)


@njit(cache=True, nogil=True)
def _estimate_directions(fa: FloatArray) -> IntArray:
    """Estimate the direction perpendicular to the tract at each non-zero interior voxel."""
    directions = np.full_like(fa, _ZERO_OFFSET_INDEX, np.uint8)
    for z in range(1, fa.shape[2] - 1):
        for y in range(1, fa.shape[1] - 1):
            for x in range(1, fa.shape[0] - 1):
                if fa[x, y, z] != 0:
                    directions[x, y, z] = _estimate_voxel_direction(fa, x, y, z)
    return directions


@njit(inline="always")
def _estimate_voxel_direction(fa: FloatArray, x: int, y: int, z: int) -> int:
    """Return the direction to the local centre of gravity or, on a ridge, of greatest curvature."""
    total = center_x = center_y = center_z = np.float32(0)
    for index in range(27):
        i, j, k = (
            _NEIGHBOR_OFFSETS[index, 0],
            _NEIGHBOR_OFFSETS[index, 1],
            _NEIGHBOR_OFFSETS[index, 2],
        )
        value = fa[x + i, y + j, z + k]
        total += value
        center_x += np.float32(i) * value
        center_y += np.float32(j) * value
        center_z += np.float32(k) * value
    if total != 0:
        center_x, center_y, center_z = center_x / total, center_y / total, center_z / total
        norm = np.sqrt(center_x * center_x + center_y * center_y + center_z * center_z)
        if norm > 0.1:
            i, j = (
                _round_half_away_from_zero(center_x / norm),
                _round_half_away_from_zero(center_y / norm),
            )
            return _ZERO_OFFSET_INDEX + i + 3 * j + 9 * _round_half_away_from_zero(center_z / norm)
    best_index, max_curvature = _ZERO_OFFSET_INDEX, np.float32(0)
    for index in range(_ZERO_OFFSET_INDEX + 1, 27):
        i, j, k = (
            _NEIGHBOR_OFFSETS[index, 0],
            _NEIGHBOR_OFFSETS[index, 1],
            _NEIGHBOR_OFFSETS[index, 2],
        )
        curvature = np.float32(2) * fa[x, y, z] - fa[x + i, y + j, z + k] - fa[x - i, y - j, z - k]
        if _OFFSET_LENGTH_WEIGHTS[index] * curvature > max_curvature:
            best_index, max_curvature = index, _OFFSET_LENGTH_WEIGHTS[index] * curvature
    return best_index


@njit(cache=True, nogil=True)
def _apply_mode_filter(directions: IntArray) -> IntArray:
    """Replace each direction by the mode of its neighbourhood.

    Opposite directions are counted together, under the lower of their two indices.
    """
    filtered = np.full_like(directions, _ZERO_OFFSET_INDEX)
    counts = np.empty(_ZERO_OFFSET_INDEX + 1, np.uint8)
    for z in range(1, directions.shape[2] - 1):
        for y in range(1, directions.shape[1] - 1):
            # Most rows of a 1 mm image contain only background.
            if (directions[:, y - 1 : y + 2, z - 1 : z + 2] == _ZERO_OFFSET_INDEX).all():
                continue
            for x in range(1, directions.shape[0] - 1):
                counts[:] = 0
                for index in range(27):
                    direction = directions[
                        x + _NEIGHBOR_OFFSETS[index, 0],
                        y + _NEIGHBOR_OFFSETS[index, 1],
                        z + _NEIGHBOR_OFFSETS[index, 2],
                    ]
                    counts[min(direction, 26 - direction)] += 1
                counts[_ZERO_OFFSET_INDEX] *= 2
                filtered[x, y, z] = counts.argmax()
    return filtered


@njit(cache=True, nogil=True)
def _apply_non_maximum_suppression(fa: FloatArray, directions: IntArray) -> FloatArray:
    """Keep the voxels that are maximal within two steps either way along their direction."""
    ridges = np.zeros_like(fa)
    for z in range(fa.shape[2]):
        for y in range(fa.shape[1]):
            for x in range(fa.shape[0]):
                direction, value = directions[x, y, z], fa[x, y, z]
                i, j, k = (
                    _NEIGHBOR_OFFSETS[direction, 0],
                    _NEIGHBOR_OFFSETS[direction, 1],
                    _NEIGHBOR_OFFSETS[direction, 2],
                )
                if (
                    direction != _ZERO_OFFSET_INDEX
                    and value >= fa[x + i, y + j, z + k]
                    and value > fa[x - i, y - j, z - k]
                    and value >= _get_voxel_or_zero(fa, x + 2 * i, y + 2 * j, z + 2 * k)
                    and value > _get_voxel_or_zero(fa, x - 2 * i, y - 2 * j, z - 2 * k)
                ):
                    ridges[x, y, z] = value
    return ridges


@dataclass(frozen=True)
class ProjectionCandidates:
    """The voxels from which each skeleton voxel may take its value, in compressed sparse row form.

    The candidates depend only on the cohort, so they are computed once for all scans.

    Attributes
    ----------
    start_indices : shape (voxel_count + 1,)
        Skeleton voxel `i` has the candidates `start_indices[i]` to `start_indices[i + 1] - 1`.
        The first of them is the voxel itself.
    flat_indices : shape (candidate_count,)
        Fortran-order index of each candidate in the image.
    weights : shape (candidate_count,)
        Gaussian weight of each candidate, by its distance from the skeleton voxel.
    """

    start_indices: IntArray
    flat_indices: IntArray
    weights: FloatArray

    @classmethod
    def from_skeleton(
        cls, voxels: IntArray, directions: IntArray, distances: FloatArray, tube_mask: BoolArray
    ) -> Self:
        """Search outwards from each skeleton voxel until the distance map decreases.

        Parameters
        ----------
        voxels : shape (voxel_count, 3)
            Coordinates of the skeleton voxels.
        directions : shape (x_size, y_size, z_size)
            From `find_ridges`. Sheet-like tracts are searched along this direction.
        distances : shape (x_size, y_size, z_size)
            From `compute_distance_map`.
        tube_mask : shape (x_size, y_size, z_size)
            Tubular tracts, which are searched in all directions of the axial slice.
        """
        index = tuple(voxels.T)
        normals = _NEIGHBOR_OFFSETS[directions[index]]
        return cls(*_list_candidates(voxels, normals, tube_mask[index], distances))

    def select_maxima(self, fa: FloatArray) -> IntArray:
        """Select the candidate with the highest weighted FA for each skeleton voxel.

        Parameters
        ----------
        fa : shape (x_size * y_size * z_size,)
            The masked FA map of a scan, in Fortran order.

        Returns
        -------
        IntArray of shape (voxel_count,)
            Indices into `fa`.
        """
        return _select_weighted_maxima(self.start_indices, self.flat_indices, self.weights, fa)


@njit(cache=True, nogil=True)
def _list_candidates(
    voxels: IntArray, normals: IntArray, in_tube: BoolArray, distances: FloatArray
) -> tuple[IntArray, IntArray, FloatArray]:
    """Compute the fields of `ProjectionCandidates`."""
    x_size, y_size, z_size = distances.shape
    start_indices = np.zeros(len(voxels) + 1, np.int64)
    # Slicing gives empty lists whose element type Numba can infer.
    flat_indices, weights = [np.int32(0)][:0], [np.float32(0)][:0]
    offsets = np.zeros(((2 * _SEARCH_RADIUS_VOXELS + 1) ** 2, 3), np.int64)
    for index in range(len(voxels)):
        x, y, z = voxels[index]
        if in_tube[index]:
            offset_count = _fill_tube_offsets(distances, x, y, z, offsets)
        else:
            offset_count = _fill_sheet_offsets(distances, x, y, z, normals[index], offsets)
        for i, j, k in offsets[:offset_count]:
            if 0 <= x + i < x_size and 0 <= y + j < y_size and 0 <= z + k < z_size:
                flat_indices.append(np.int32(x + i + x_size * (y + j + y_size * (z + k))))
                weights.append(np.float32(np.exp(-(i * i + j * j + k * k) / 200)))
        start_indices[index + 1] = len(flat_indices)
    return start_indices, np.array(flat_indices), np.array(weights)


@njit(cache=True, nogil=True)
def _fill_sheet_offsets(
    distances: FloatArray, x: int, y: int, z: int, normal: IntArray, offsets: IntArray
) -> int:
    """Write the offsets along ±`normal` after row 0, which stays 0; return the rows in use."""
    row_count = 1
    for sign in (1, -1):
        previous_distance = 0.0
        for step in range(sign, sign * _SEARCH_RADIUS_VOXELS, sign):
            i, j, k = step * normal[0], step * normal[1], step * normal[2]
            distance = _get_voxel_or_zero(distances, x + i, y + j, z + k)
            if distance < previous_distance:
                break
            previous_distance = distance
            offsets[row_count, 0], offsets[row_count, 1], offsets[row_count, 2] = i, j, k
            row_count += 1
    return row_count


@njit(cache=True, nogil=True)
def _fill_tube_offsets(distances: FloatArray, x: int, y: int, z: int, offsets: IntArray) -> int:
    """Write the offsets in the axial slice after row 0, which stays 0; return the rows in use."""
    row_count = 1
    for j in range(-_SEARCH_RADIUS_VOXELS, _SEARCH_RADIUS_VOXELS + 1):
        for i in range(-_SEARCH_RADIUS_VOXELS, _SEARCH_RADIUS_VOXELS + 1):
            if (i or j) and _is_distance_nondecreasing(distances, x, y, z, i, j):
                offsets[row_count, 0], offsets[row_count, 1], offsets[row_count, 2] = i, j, 0
                row_count += 1
    return row_count


@njit(inline="always")
def _is_distance_nondecreasing(
    distances: FloatArray, x: int, y: int, z: int, i: int, j: int
) -> bool:
    """Return whether `distances` never decreases along the ray to one step past offset (i, j)."""
    radius = np.sqrt(np.float32(i * i + j * j))
    previous_distance = 0.0
    for step in range(1, int(radius + 0.1) + 2):
        x_offset = _round_half_away_from_zero(np.float32(step * i) / radius)
        y_offset = _round_half_away_from_zero(np.float32(step * j) / radius)
        distance = _get_voxel_or_zero(distances, x + x_offset, y + y_offset, z)
        if distance < previous_distance:
            return False
        previous_distance = distance
    return True


@njit(cache=True, nogil=True)
def _select_weighted_maxima(
    start_indices: IntArray, flat_indices: IntArray, weights: FloatArray, fa: FloatArray
) -> IntArray:
    """Implement `ProjectionCandidates.select_maxima`; the first candidate wins a tie."""
    source_indices = np.empty(len(start_indices) - 1, np.int32)
    for voxel_index in range(len(source_indices)):
        best_index, max_weighted_fa = 0, np.float32(-np.inf)
        for index in range(start_indices[voxel_index], start_indices[voxel_index + 1]):
            weighted_fa = weights[index] * fa[flat_indices[index]]
            if weighted_fa > max_weighted_fa:
                best_index, max_weighted_fa = index, weighted_fa
        source_indices[voxel_index] = flat_indices[best_index]
    return source_indices
