"""Cohort masks derived from the mean grey matter (GM) map, without reading any label."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.ndimage import binary_fill_holes, generate_binary_structure

from brainvote.imaging.core.volume import Volume, open_image, read_mask, resample_mask
from brainvote.utils.errors import InputError

_GM_MASK_THRESHOLD = 0.1


def average_maps(paths: Sequence[Path]) -> Volume:
    """Compute the voxelwise mean of maps, treating non-finite values as 0.

    Parameters
    ----------
    paths
        Images on a common grid; at least one.
    """
    first_map = Volume.read(paths[0]).replace_nonfinite()
    total = first_map.values.astype(np.float64)
    for path in paths[1:]:
        total += Volume.read(path).replace_nonfinite().values
    return first_map.with_values(total / len(paths))


def compute_cohort_masks(mean_gm: Volume, mask_path: Path | None = None) -> tuple[Volume, Volume]:
    """Compute the GM mask and the whole-brain mask of a cohort.

    Parameters
    ----------
    mean_gm
        Mean GM map of the cohort.
    mask_path
        User-supplied mask. If set, it is resampled and returned as both masks.

    Returns
    -------
    gm_mask, brain_mask
        Binary volumes on the grid of `mean_gm`.
    """
    if mask_path:
        image = open_image(mask_path)
        gm_mask = brain_mask = resample_mask(read_mask(image), image.grid, mean_gm.grid)
    else:
        gm_mask = mean_gm.values > _GM_MASK_THRESHOLD
        # White matter is open at the brainstem, so holes are filled slice by slice.
        axial_structure = generate_binary_structure(3, 1) & [False, True, False]
        brain_mask = binary_fill_holes(gm_mask, axial_structure)
    if not gm_mask.any():
        cause = (
            f"The mask {mask_path} covers no voxel of the maps"
            if mask_path
            else f"No voxel of the mean GM map exceeds {_GM_MASK_THRESHOLD}"
        )
        raise InputError(f"{cause}. Set `vbm.mask` to a mask in the space of the maps.")
    return mean_gm.with_values(gm_mask), mean_gm.with_values(brain_mask)
