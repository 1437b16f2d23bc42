"""Construction of a study-specific FA template in MNI space."""

from collections.abc import Sequence

import numpy as np

from brainvote.imaging.core import mni
from brainvote.imaging.core.pose import Pose
from brainvote.imaging.core.registration import MIN_WARP_SPACING_MM, register_to_template
from brainvote.imaging.core.resampling import resample_volume
from brainvote.imaging.core.volume import Volume
from brainvote.imaging.tbss.diffusion import threshold_background

# The first iteration is coarse, because its target of tissue maps only approximates FA.
_ITERATION_SPACINGS_MM = (2 * MIN_WARP_SPACING_MM, 1.5 * MIN_WARP_SPACING_MM, MIN_WARP_SPACING_MM)


def build_fa_template(scans: Sequence[Volume]) -> Volume:
    """Register FA maps to the ICBM152 tissue maps, and then iteratively to their own mean.

    Parameters
    ----------
    scans
        Eroded FA maps of a few of the cohort's scans, in native space.

    Returns
    -------
    Volume
        The mean aligned FA on `MNI_GRID`; 0 unless more than half of the scans cover the voxel.
    """
    white_matter, grey_matter = mni.load_tissue_map("wm"), mni.load_tissue_map("gm")
    template = resample_volume(
        white_matter.with_values(0.5 * white_matter.values + 0.15 * grey_matter.values),
        mni.MNI_GRID,
    )
    for spacing in _ITERATION_SPACINGS_MM:
        fa_sums, coverage_counts = np.zeros((2, *mni.MNI_GRID.shape), np.float32, order="F")
        target = threshold_background(template)
        for scan in scans:
            warp = register_to_template(scan, target, Pose.estimate(scan, target), spacing)
            aligned_fa = warp.resample(scan, mni.MNI_GRID).values
            fa_sums += aligned_fa
            coverage_counts += aligned_fa > 0
        template = template.with_values(
            np.where(2 * coverage_counts > len(scans), fa_sums / len(scans), 0)
        )
    return template
