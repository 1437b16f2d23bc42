"""Gaussian smoothing with SPM's kernel."""

import numpy as np
from scipy.ndimage import correlate1d
from scipy.special import ndtr

from brainvote.imaging.core.volume import VoxelGrid
from brainvote.utils.typing import FloatArray

_FWHM_PER_SIGMA = np.sqrt(8 * np.log(2))
_KERNEL_RADIUS_SIGMAS = 6


def smooth_gaussian(volume: FloatArray, grid: VoxelGrid, fwhm: float) -> FloatArray:
    """Smooth an image with reflecting boundaries, which conserve the total tissue volume.

    Parameters
    ----------
    volume : shape (x_size, y_size, z_size)
        Voxel values. Non-finite values are treated as 0.
    grid
        The grid of `volume`, which gives the voxel size.
    fwhm
        Full width at half maximum of the kernel, in mm; 0 disables smoothing.

    Returns
    -------
    FloatArray of shape (x_size, y_size, z_size)
    """
    if not fwhm >= 0:
        raise ValueError(f"fwhm={fwhm} is invalid. Give a kernel width of at least 0 mm.")
    values = np.where(np.isfinite(volume), volume, 0).astype(np.float32, order="F", copy=False)
    if fwhm == 0:
        return values
    # Multiplying by banded matrices is faster than SciPy's filters.
    x_matrix, y_matrix, z_matrix = map(
        _build_smoothing_matrix, values.shape, fwhm / grid.spacing / _FWHM_PER_SIGMA
    )
    slices = y_matrix @ (values.T @ x_matrix.T)
    return (z_matrix @ slices.reshape(len(z_matrix), -1)).reshape(slices.shape).T


def _build_smoothing_matrix(size: int, sigma: float) -> FloatArray:
    """Build the (size, size) matrix that smooths one axis by `sigma` voxels.

    As in SPM, the Gaussian acts on the linearly interpolated image. The kernel is therefore a
    Gaussian convolved with a triangle, which is the second difference of its double integral.
    """
    radius = round(_KERNEL_RADIUS_SIGMAS * sigma)
    z = np.arange(-radius - 1, radius + 2) / sigma
    kernel = np.diff(z * ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi), 2)
    return correlate1d(
        np.eye(size, dtype=np.float32), kernel / kernel.sum(), axis=0, mode="reflect"
    )
