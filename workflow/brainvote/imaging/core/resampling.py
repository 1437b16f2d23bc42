"""Trilinear resampling through an affine or a warp. Values outside an image are 0."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from nibabel import affines

from brainvote.imaging.core.volume import Volume, VoxelGrid
from brainvote.utils.io import ArrayRecord
from brainvote.utils.jit import njit
from brainvote.utils.typing import FloatArray, IntArray

_EMPTY_DISPLACEMENT_FIELD = np.zeros((0, 0, 0, 3), np.float32)
_MAX_INVERSION_ITERATIONS = 100
_INVERSION_TOLERANCE_VOXELS = 0.02  # In voxels of the displacement field.


@dataclass(frozen=True)
class Warp(ArrayRecord):
    """A mapping from template space to a scan: a displacement field followed by an affine.

    Attributes
    ----------
    affine : shape (4, 4)
        Affine from voxels of `field` to template coordinates in mm.
    field : shape (x_size, y_size, z_size, 3)
        Displacements in voxels of the field; empty if the warp is affine.
    field_to_scan : shape (4, 4)
        Affine from displaced voxels of `field` to scan voxels, in LAS order.
    min_jacobian : shape ()
        Minimum Jacobian determinant of the displacements; 0 or less indicates a fold.
    """

    affine: FloatArray
    field: FloatArray
    field_to_scan: FloatArray
    min_jacobian: FloatArray

    @classmethod
    def from_grids(cls, target: VoxelGrid, scan: VoxelGrid) -> Self:
        """Create the warp from `target` to `scan` that their affines define."""
        return cls(
            target.affine,
            _EMPTY_DISPLACEMENT_FIELD,
            np.linalg.inv(scan.affine) @ target.affine,
            np.array(1.0),
        )

    def resample(self, scan: Volume, target: VoxelGrid) -> Volume:
        """Resample `scan` onto the grid `target`, which is in template space."""
        values = self.sample(scan, target, np.arange(np.prod(target.shape), dtype=np.int32))
        return Volume(values.reshape(target.shape, order="F"), target.affine)

    def sample(self, scan: Volume, target: VoxelGrid, flat_indices: IntArray) -> FloatArray:
        """Interpolate a scan at selected voxels of a grid.

        Parameters
        ----------
        scan
            The image to interpolate.
        target
            A grid in template space.
        flat_indices : shape (voxel_count,)
            Fortran-order indices into `target`.

        Returns
        -------
        FloatArray of shape (voxel_count,)
        """
        target_to_field = np.linalg.inv(self.affine) @ target.affine
        field = np.ascontiguousarray(self.field)
        return _sample_voxels(
            scan.values, self.field_to_scan, field, target_to_field, target.shape, flat_indices
        )

    def invert(self, scan: VoxelGrid, template: VoxelGrid) -> "Warp":
        """Return the warp that resamples images on the grid `template` into the space of `scan`."""
        field = _invert_field(np.ascontiguousarray(self.field))
        field_to_template = np.linalg.inv(template.affine) @ self.affine
        return Warp(scan.affine @ self.field_to_scan, field, field_to_template, np.array(np.nan))

    def compute_jacobian_determinant(self, scan: VoxelGrid) -> Volume:
        """Compute the local ratio of scan volume to template volume, including the affine part.

        Parameters
        ----------
        scan
            The grid of the scan.

        Returns
        -------
        Volume
            The ratio, on the grid of the displacement field.
        """
        (a, b, c), (d, e, f), (g, h, i) = (
            [gradient + (row == column) for column, gradient in enumerate(np.gradient(component))]
            for row, component in enumerate(np.moveaxis(self.field, -1, 0))
        )
        field_determinant = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
        affine_determinant = np.linalg.det(scan.affine @ self.field_to_scan) / np.linalg.det(
            self.affine
        )
        return Volume(field_determinant * abs(float(affine_determinant)), self.affine)


def resample_volume(
    volume: Volume, target: VoxelGrid, target_to_volume: FloatArray | None = None
) -> Volume:
    """Resample a volume through an affine.

    Parameters
    ----------
    volume
        The image to resample.
    target
        The output grid.
    target_to_volume : shape (4, 4)
        Affine from voxels of `target` to voxels of `volume`; by default derived from their affines.
    """
    if target_to_volume is None:
        target_to_volume = np.linalg.inv(volume.affine) @ target.affine
    warp = Warp(target.affine, _EMPTY_DISPLACEMENT_FIELD, target_to_volume, np.array(1.0))
    return warp.resample(volume, target)


def resample_antialiased(
    volume: Volume, target: VoxelGrid, target_to_volume: FloatArray | None = None
) -> Volume:
    """Resample a volume, averaging eight samples per output voxel so that noise does not alias.

    The parameters are those of `resample_volume`.
    """
    fine_to_target = affines.from_matvec(np.eye(3) / 2, [-0.25] * 3)
    fine_grid = VoxelGrid(tuple(2 * size for size in target.shape), target.affine @ fine_to_target)
    values = resample_volume(
        volume, fine_grid, None if target_to_volume is None else target_to_volume @ fine_to_target
    ).values
    blocks = values.reshape([length for size in target.shape for length in (2, size)], order="F")
    return Volume(blocks.mean(axis=(0, 2, 4)), target.affine)


def compute_bounding_grid(volume: Volume, spacing: float, margin: float) -> VoxelGrid:
    """Compute an axis-aligned LAS grid that contains the positive voxels of a volume.

    Parameters
    ----------
    volume
        An image with at least one positive voxel.
    spacing
        Isotropic voxel size of the grid, in mm.
    margin
        Padding on each side, in mm.
    """
    foreground = volume.values > 0
    bounds = [
        np.flatnonzero(foreground.any(axis=axes))[[0, -1]] for axes in ((1, 2), (0, 2), (0, 1))
    ]
    corners = affines.apply_affine(volume.affine, list(product(*bounds)))
    lower, upper = corners.min(axis=0) - margin, corners.max(axis=0) + margin
    shape = tuple(int(size) for size in np.ceil((upper - lower) / spacing) + 1)
    linear = np.diag([-spacing, spacing, spacing])
    return VoxelGrid(shape, affines.from_matvec(linear, [upper[0], lower[1], lower[2]]))


@njit(cache=True, nogil=True, fastmath=True)
def _sample_voxels(
    values: FloatArray,
    field_to_scan: FloatArray,
    field: FloatArray,
    target_to_field: FloatArray,
    target_shape: tuple[int, int, int],
    flat_indices: IntArray,
) -> FloatArray:
    """Map each target voxel through the warp, and interpolate `values` there."""
    samples = np.empty(len(flat_indices), np.float32)
    y_stride, z_stride = np.uint32(target_shape[0]), np.uint32(target_shape[0] * target_shape[1])
    for index, flat_index in enumerate(flat_indices):
        offset = np.uint32(flat_index) % z_stride
        x, y, z = _apply_affine(
            target_to_field,
            offset % y_stride,
            offset // y_stride,
            np.uint32(flat_index) // z_stride,
        )
        if len(field):
            x, y, z = _apply_displacement(field, x, y, z)
        x, y, z = _apply_affine(field_to_scan, x, y, z)
        samples[index] = _interpolate_trilinear(values, x, y, z)
    return samples


@njit(cache=True, nogil=True, fastmath=True)
def _invert_field(field: FloatArray) -> FloatArray:
    """Invert a displacement field by damped fixed-point iteration."""
    inverse = np.empty_like(field)
    for i, j, k in np.ndindex(field.shape[:3]):
        # Warm start from the solution of the previous voxel.
        initial = inverse[i, j, k - 1] if k else field[i, j, k] * np.float32(-1)
        x, y, z = i + initial[0], j + initial[1], k + initial[2]
        step, previous_error = 1.0, np.inf
        for _ in range(_MAX_INVERSION_ITERATIONS):
            u, v, w = _apply_displacement(field, x, y, z)
            squared_error = (u - i) ** 2 + (v - j) ** 2 + (w - k) ** 2
            if squared_error < _INVERSION_TOLERANCE_VOXELS**2:
                break
            # A step of 1 overshoots where the warp more than doubles a length.
            if squared_error > 0.9 * previous_error:
                step = max(step / 2, 0.125)
            x, y, z = x - step * (u - i), y - step * (v - j), z - step * (w - k)
            previous_error = squared_error
        inverse[i, j, k, 0], inverse[i, j, k, 1], inverse[i, j, k, 2] = x - i, y - j, z - k
    return inverse


@njit(inline="always")
def _apply_affine(matrix: FloatArray, x: float, y: float, z: float) -> tuple[float, float, float]:
    """Transform the point (x, y, z) by the 4×4 `matrix`."""
    return (
        matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3],
        matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3],
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3],
    )


@njit(inline="always")
def _locate_cell(coordinate: float, size: int) -> tuple[int, float]:
    """Return the lower index and the fractional offset of `coordinate`, clamped to the axis."""
    clamped = min(max(coordinate, 0.0), size - 1.0)
    lower = min(int(clamped), size - 2)
    return lower, clamped - lower


@njit(inline="always")
def _apply_displacement(
    field: FloatArray, x: float, y: float, z: float
) -> tuple[float, float, float]:
    """Add the interpolated displacement to the point (x, y, z)."""
    (i, u), (j, v), (k, w) = (
        _locate_cell(x, len(field)),
        _locate_cell(y, field.shape[1]),
        _locate_cell(z, field.shape[2]),
    )
    for a in range(2):
        for b in range(2):
            for c in range(2):
                weight = (u if a else 1 - u) * (v if b else 1 - v) * (w if c else 1 - w)
                corner = np.uint32(i + a), np.uint32(j + b), np.uint32(k + c)
                x += weight * field[corner[0], corner[1], corner[2], 0]
                y += weight * field[corner[0], corner[1], corner[2], 1]
                z += weight * field[corner[0], corner[1], corner[2], 2]
    return x, y, z


@njit(inline="always")
def _interpolate_trilinear(values: FloatArray, x: float, y: float, z: float) -> float:
    """Interpolate `values` at the voxel coordinates (x, y, z), with zero padding."""
    x_size, y_size, z_size = values.shape
    if not (-1 < x < x_size and -1 < y < y_size and -1 < z < z_size):
        return 0.0
    i, j, k = int(x + 1) - 1, int(y + 1) - 1, int(z + 1) - 1
    u, v, w = x - i, y - j, z - k
    total = 0.0
    for c in range(2):
        for b in range(2):
            for a in range(2):
                if 0 <= i + a < x_size and 0 <= j + b < y_size and 0 <= k + c < z_size:
                    weight = (u if a else 1 - u) * (v if b else 1 - v) * (w if c else 1 - w)
                    total += weight * values[np.uint32(i + a), np.uint32(j + b), np.uint32(k + c)]
    return total
