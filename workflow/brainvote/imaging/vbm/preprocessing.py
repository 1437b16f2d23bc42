"""Background estimation, intensity rescaling and cropping of T1 scans."""

from collections.abc import Sequence

import numpy as np
from nibabel import affines

from brainvote.imaging.core.volume import Volume
from brainvote.utils.typing import FloatArray

_SAMPLE_VOXEL_COUNT = 200_000
_MIN_MASKED_FRACTION = 0.05


def sample_rows(volume: Volume) -> FloatArray:
    """Sample complete rows along the first axis, at regular intervals across the volume.

    Parameters
    ----------
    volume
        Image of shape (x_size, y_size, z_size).

    Returns
    -------
    FloatArray of shape (x_size, row_count)
        One sampled row in each column.
    """
    rows = volume.values.reshape(len(volume.values), -1, order="F")
    # An odd step avoids aliasing with most grid sizes, which are even.
    return rows[:, :: rows.size // _SAMPLE_VOXEL_COUNT | 1]


def estimate_background_intensity(sample: FloatArray) -> float:
    """Estimate the background intensity of a scan.

    For a masked scan this is the fill value, even if interpolation ringing produced lower values.
    Otherwise it is the first percentile.

    Parameters
    ----------
    sample
        Voxel intensities, of any shape.
    """
    levels, counts = np.unique(sample[sample <= np.median(sample)], return_counts=True)
    if counts.max() > _MIN_MASKED_FRACTION * sample.size:
        return float(levels[counts.argmax()])
    return float(np.quantile(sample, 0.01))


def rescale_intensities(t1: Volume) -> Volume:
    """Rescale a scan so that its background is 0 and bright tissue is close to 1.

    Parameters
    ----------
    t1
        Scan in any intensity units. Non-finite values are treated as 0.
    """
    t1 = t1.replace_nonfinite()
    sample = sample_rows(t1)
    background = estimate_background_intensity(sample)
    foreground = sample[sample > background]
    intensity_range = np.quantile(foreground, 0.9) - background if foreground.size else 1
    return t1.with_values(np.clip((t1.values - background) / intensity_range, 0, 10))


def find_bounding_box(volume: Volume, margin: int) -> list[slice]:
    """Find the bounding box of the positive voxels, or of the whole volume if there are none.

    Parameters
    ----------
    volume
        Image to bound.
    margin
        Number of voxels added on each side.

    Returns
    -------
    list of slice
        One slice for each axis; its stop may exceed the axis length.
    """
    positive_mask = volume.values > 0
    projections = (
        np.ravel(positive_mask.any(axis=other_axes)) for other_axes in ((1, 2), (0, 2), (0, 1))
    )
    return [
        slice(
            max(projection.argmax() - margin, 0),
            len(projection) - projection[::-1].argmax() + margin,
        )
        for projection in projections
    ]


def crop_volume(volume: Volume, box: Sequence[slice]) -> Volume:
    """Crop or subsample a volume, preserving the world coordinates of its voxels.

    Parameters
    ----------
    volume
        Image to crop.
    box
        One slice for each axis, with an explicit start and an optional step.
    """
    steps, corner = (
        [axis_slice.step or 1 for axis_slice in box],
        [axis_slice.start for axis_slice in box],
    )
    cropped_to_original = affines.from_matvec(np.diag(steps), corner)
    return Volume(volume.values[tuple(box)], volume.affine @ cropped_to_original)
