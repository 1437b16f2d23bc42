"""Brain masking and tensor fitting of raw diffusion scans, with DIPY."""

from itertools import compress
from pathlib import Path

import numpy as np
from dipy.core.gradients import gradient_table
from dipy.reconst.dti import TensorModel
from dipy.segment.mask import median_otsu
from scipy.ndimage import binary_fill_holes, binary_opening, distance_transform_edt, median_filter

from brainvote.imaging.core.volume import (
    Volume,
    get_las_grid,
    open_image,
    read_mask,
    reorient_to_las,
)
from brainvote.imaging.tbss.diffusion import B0_THRESHOLD, ScanFiles, read_gradients
from brainvote.utils.typing import BoolArray, FloatArray

_CLOSING_DIAMETER_MM = 80
_MIN_SIGNAL_FRACTION = 0.2


def estimate_brain_mask(
    mean_b0: FloatArray, mean_dwi: FloatArray, spacing: FloatArray
) -> BoolArray:
    """Estimate the brain mask of a raw diffusion scan.

    Thresholding `mean_dwi` excludes the eyes and most of the scalp, but also the brainstem and the
    thalami, because the signal is low far from the coils. The mask is therefore extended by
    morphological closing, except where `mean_b0` is as dark as air or bone.

    Parameters
    ----------
    mean_b0, mean_dwi : shape (x_size, y_size, z_size)
        The means of the volumes without and with diffusion weighting.
    spacing : shape (3,)
        Voxel size in mm.

    Returns
    -------
    BoolArray of shape (x_size, y_size, z_size)
    """
    otsu_mask = binary_fill_holes(median_otsu(mean_dwi, median_radius=2, numpass=2)[1])
    radius = _CLOSING_DIAMETER_MM / 2
    margin = int(radius / spacing.min()) + 2
    exterior = distance_transform_edt(~np.pad(otsu_mask, margin), spacing) > radius
    closed = (distance_transform_edt(~exterior, spacing) > radius)[(slice(margin, -margin),) * 3]
    tissue = median_filter(mean_b0, 3) > _MIN_SIGNAL_FRACTION * np.median(mean_b0[otsu_mask])
    return binary_fill_holes(otsu_mask | binary_opening(closed & tissue))


def fit_eigenvalues(files: ScanFiles) -> list[Volume]:
    """Fit a diffusion tensor to each brain voxel by weighted least squares.

    The gradient directions need no reorientation, because eigenvalues do not depend on the axes.

    Parameters
    ----------
    files
        The paths of "image", "bval", "bvec" and optionally "mask", which is otherwise estimated.

    Returns
    -------
    list of Volume
        L1, L2 and L3 in mm²/s and in LAS order, with 0 outside the mask.
    """
    image = open_image(Path(files["image"]))
    b_values, directions, fit_mask = read_gradients(
        Path(files["bval"]), Path(files["bvec"]), image.volume_count
    )
    volumes = [
        volume.replace_nonfinite().values
        for volume, is_selected in zip(Volume.iter_from_image(image), fit_mask, strict=True)
        if is_selected
    ]
    if "mask" in files:
        mask_image = open_image(Path(files["mask"]))
        brain_mask = reorient_to_las(read_mask(mask_image), mask_image.grid)
    else:
        is_weighted = b_values[fit_mask] > B0_THRESHOLD
        mean_b0 = np.mean(list(compress(volumes, ~is_weighted)), axis=0)
        mean_dwi = np.mean(list(compress(volumes, is_weighted)), axis=0)
        brain_mask = estimate_brain_mask(mean_b0, mean_dwi, get_las_grid(image.grid).spacing)
    gradients = gradient_table(
        b_values[fit_mask], bvecs=directions[fit_mask], b0_threshold=B0_THRESHOLD
    )
    signal = np.column_stack([volume[brain_mask] for volume in volumes])
    eigenvalues = np.zeros((3, *brain_mask.shape), np.float32)
    eigenvalues[:, brain_mask] = TensorModel(gradients).fit(signal).evals.T
    return [Volume(values, get_las_grid(image.grid).affine) for values in eigenvalues]
