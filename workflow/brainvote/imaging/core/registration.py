"""Affine and deformable registration of masked brains with greedy, and removal of warp folds.

Both images are passed to greedy cropped to the brain and on a common grid of unit voxels. That
accounts for most of the speed, and ITK never receives an oblique or sheared affine.
"""

from typing import Any

import numpy as np
import SimpleITK
from picsl_greedy import Greedy3D
from scipy.ndimage import distance_transform_edt, gaussian_filter

from brainvote.imaging.core.pose import Pose
from brainvote.imaging.core.resampling import (
    Warp,
    compute_bounding_grid,
    resample_antialiased,
    resample_volume,
)
from brainvote.imaging.core.volume import Volume, VoxelGrid
from brainvote.utils.jit import njit
from brainvote.utils.typing import BoolArray, FloatArray

MIN_WARP_SPACING_MM = 2.0
_AFFINE_SPACING_MM = 4.0
_GREEDY_COMMON_OPTIONS = "-i fixed moving -o result -m NCC 2x2x2 -float -threads 1 -seed 1 -V 0"
_GREEDY_AFFINE_OPTIONS = "-a -dof 12 -n 40x15 -ia-identity"
_GREEDY_DEFAULT_SCHEDULE = "-n 20x18x9 -s 1.5vox 0.4vox"
# greedy's matrices use RAS coordinates, whereas ITK's images use LPS.
_RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])

# FSL's fnirt has the same lower bound.
_MIN_JACOBIAN = 0.01
_MAX_RELAXATION_ITERATIONS = 200
_UNFOLDING_SIGMAS = (1, 1, 2, 2, 4, 8)


def register_to_template(
    scan: Volume, template: Volume, pose: Pose, spacing: float = MIN_WARP_SPACING_MM
) -> Warp:
    """Register a scan to a template with an affine and then a deformable transform.

    Parameters
    ----------
    scan, template
        The moving and the fixed image, both 0 outside the brain.
    pose
        The initial alignment.
    spacing
        Voxel size of the displacement field in mm; raised to the template's if that is coarser.
    """
    field_grid = compute_bounding_grid(
        template, max(spacing, template.grid.spacing.min()), margin=6
    )
    return register_deformable(
        scan, template, register_affine(scan, template, pose.template_to_scan), field_grid
    )


def register_affine(
    scan: Volume, template: Volume, template_to_scan: FloatArray, mask: Volume | None = None
) -> FloatArray:
    """Refine an affine transform with 12 degrees of freedom.

    Parameters
    ----------
    scan, template
        The moving and the fixed image.
    template_to_scan : shape (4, 4)
        Initial affine from template coordinates in mm to scan voxels.
    mask
        Restricts the metric to a region of template space, so that the scalp is not matched to
        the edge of the brain.

    Returns
    -------
    FloatArray of shape (4, 4)
        The refined `template_to_scan`.
    """
    grid = compute_bounding_grid(
        template, max(_AFFINE_SPACING_MM, template.grid.spacing.min()), margin=16
    )
    grid_to_scan = template_to_scan @ grid.affine
    resampled_mask = None if mask is None else resample_volume(mask, grid)
    correction = _run_greedy(
        _GREEDY_AFFINE_OPTIONS,
        resample_antialiased(template, grid),
        resample_antialiased(scan, grid, grid_to_scan),
        resampled_mask,
    )
    return grid_to_scan @ _RAS_TO_LPS @ correction @ _RAS_TO_LPS @ np.linalg.inv(grid.affine)


def register_deformable(
    scan: Volume,
    template: Volume,
    template_to_scan: FloatArray,
    field_grid: VoxelGrid,
    schedule: str = _GREEDY_DEFAULT_SCHEDULE,
) -> Warp:
    """Estimate a displacement field after affine registration, and remove its folds.

    Parameters
    ----------
    scan, template
        The moving and the fixed image, both 0 outside the brain.
    template_to_scan : shape (4, 4)
        Affine from template coordinates in mm to scan voxels, as from `register_affine`.
    field_grid
        The grid of the displacement field, in template space.
    schedule
        greedy's options for the iterations at each resolution (`-n`) and the smoothing (`-s`).
    """
    field_to_scan = template_to_scan @ field_grid.affine
    fixed = resample_volume(template, field_grid)
    field = _run_greedy(
        f"{schedule} -wp 0",
        fixed,
        _fill_missing_tissue(resample_volume(scan, field_grid, field_to_scan), fixed),
    )
    unfolded, min_jacobian = remove_folds(SimpleITK.GetArrayFromImage(field).transpose(2, 1, 0, 3))
    return Warp(field_grid.affine, unfolded, field_to_scan, np.array(min_jacobian))


def _fill_missing_tissue(scan: Volume, template: Volume) -> Volume:
    """Impute missing tissue from the template, so that adjacent tissue is not warped into it."""
    tissue = template.values > template.values.max() / 4
    missing = tissue & (scan.values == 0)
    overlap = tissue & ~missing
    gain = scan.values[overlap].sum() / max(template.values[overlap].sum(), 1e-30)
    return scan.with_values(np.where(missing, gain * template.values, scan.values))


def _run_greedy(options: str, fixed: Volume, moving: Volume, mask: Volume | None = None) -> Any:
    """Run greedy in memory, and return its affine matrix or displacement image."""
    images = {"fixed": fixed.values, "moving": moving.values}
    if mask is not None:
        images["mask"] = (mask.values > 0.5).astype(np.float32)
        options += " -gm mask -m WNCC 2x2x2"
    greedy = Greedy3D()
    greedy.execute(
        f"{_GREEDY_COMMON_OPTIONS} {options}",
        **{name: SimpleITK.GetImageFromArray(values.T) for name, values in images.items()},
        result=None,
    )
    return greedy["result"]


def remove_folds(field: FloatArray) -> tuple[FloatArray, float]:
    """Keep a warp one-to-one by smoothing it where its Jacobian determinant is near or below 0.

    Parameters
    ----------
    field : shape (x_size, y_size, z_size, 3)
        Displacements in voxels.

    Returns
    -------
    field : shape (x_size, y_size, z_size, 3)
        A smoothed copy.
    min_jacobian
        Its minimum Jacobian determinant over all corners of all cells.
    """
    field = np.array(field, np.float32, order="C")
    jacobians = _smooth_folded_cells(field)
    # Adjacent cells can undo each other's correction. Increasing `sigma` breaks such cycles.
    for sigma in _UNFOLDING_SIGMAS:
        if jacobians.min() < _MIN_JACOBIAN:
            _smooth_folded_region(field, np.pad(jacobians < _MIN_JACOBIAN, (0, 1)), sigma)
            jacobians = _smooth_folded_cells(field)
    return field, float(jacobians.min())


def _smooth_folded_region(field: FloatArray, folded: BoolArray, sigma: float) -> None:
    """Blend `field` in place with a smoothed copy, weighted by proximity to `folded`."""
    weights = np.exp(-((distance_transform_edt(~folded) / (2 * sigma)) ** 2))[..., None]
    field += weights * (gaussian_filter(field, sigma, mode="nearest", axes=(0, 1, 2)) - field)


@njit(cache=True, nogil=True)
def _smooth_folded_cells(field: FloatArray) -> FloatArray:
    """Relax folded cells towards their mean in place; return each cell's minimum Jacobian."""
    x_size, y_size, z_size, _ = field.shape
    # NaN marks a cell whose Jacobian must be recomputed.
    jacobians = np.full((x_size - 1, y_size - 1, z_size - 1), np.nan, np.float32)
    for remaining_iterations in range(_MAX_RELAXATION_ITERATIONS, -1, -1):
        for x, y, z in np.ndindex(jacobians.shape):
            if np.isnan(jacobians[x, y, z]):
                jacobians[x, y, z] = _compute_min_jacobian(field, x, y, z)
        folded_cells = np.argwhere(jacobians < _MIN_JACOBIAN)
        if not (len(folded_cells) and remaining_iterations):
            break
        for x, y, z in folded_cells:
            for axis in range(3):
                cell = field[x : x + 2, y : y + 2, z : z + 2, axis]
                cell += np.float32(0.2) * (cell.mean() - cell)
            jacobians[max(x - 1, 0) : x + 2, max(y - 1, 0) : y + 2, max(z - 1, 0) : z + 2] = np.nan
    return jacobians


@njit(inline="always")
def _compute_min_jacobian(field: FloatArray, x: int, y: int, z: int) -> float:
    """Return the minimum Jacobian determinant over the eight corners of a cell."""
    # Central differences would miss a fold that is one cell wide.
    minimum = np.inf
    for corner in range(8):
        i, j, k = x + corner % 2, y + corner // 2 % 2, z + corner // 4
        a, b, c = _compute_edge_vector(field, x, j, k, 1, 0, 0)
        d, e, f = _compute_edge_vector(field, i, y, k, 0, 1, 0)
        g, h, m = _compute_edge_vector(field, i, j, z, 0, 0, 1)
        minimum = min(minimum, a * (e * m - f * h) - b * (d * m - f * g) + c * (d * h - e * g))
    return minimum


@njit(inline="always")
def _compute_edge_vector(
    field: FloatArray, x: int, y: int, z: int, i: int, j: int, k: int
) -> tuple[float, float, float]:
    """Return the warped vector from voxel (x, y, z) to its neighbour at offset (i, j, k)."""
    return (
        i + field[x + i, y + j, z + k, 0] - field[x, y, z, 0],
        j + field[x + i, y + j, z + k, 1] - field[x, y, z, 1],
        k + field[x + i, y + j, z + k, 2] - field[x, y, z, 2],
    )
