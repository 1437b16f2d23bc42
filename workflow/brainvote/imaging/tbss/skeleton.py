"""The skeleton images of a cohort, and the mask of the tubular tracts."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
from nibabel import affines

from brainvote.imaging.core import mni
from brainvote.imaging.core.volume import Volume, VoxelGrid, save_volume
from brainvote.utils.typing import BoolArray, IntArray

# File stems in field order, FSL's where FSL has one. Both results/ and model files use them.
SKELETON_IMAGE_NAMES = (
    "mean_FA",
    "mean_FA_mask",
    "mean_FA_skeleton",
    "mean_FA_skeleton_mask",
    "mean_FA_skeleton_mask_dst",
    "tube_mask",
)

# The right hippocampal cingulum, anterior to posterior, in MNI mm. The left is its mirror image.
_CINGULUM_CENTERLINE_MM = np.array([(25, -18, -27), (23, -28, -17), (20, -37, -7), (17, -41, -2)])
_CINGULUM_RADIUS_MM = 5.5


@dataclass(frozen=True)
class Skeleton:
    """The cohort-level images that projection requires, all on one grid.

    Attributes
    ----------
    mean_FA, mean_FA_mask
        The mean FA map, and the mask of the voxels that every scan covers.
    mean_FA_skeleton, mean_FA_skeleton_mask
        Mean FA on the skeleton, and its thresholded mask.
    mean_FA_skeleton_mask_dst
        The distance map from `TbssEngine.compute_distance_map`.
    tube_mask
        Tubular tracts, where projection searches in all directions of the axial slice.
    """

    mean_FA: Volume
    mean_FA_mask: Volume
    mean_FA_skeleton: Volume
    mean_FA_skeleton_mask: Volume
    mean_FA_skeleton_mask_dst: Volume
    tube_mask: Volume

    def save(self, directory: Path) -> None:
        """Write the images to `directory` under `SKELETON_IMAGE_NAMES`."""
        for name, volume in zip(SKELETON_IMAGE_NAMES, vars(self).values(), strict=True):
            save_volume(get_skeleton_image_path(directory, name), volume)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the images that `save` wrote to `directory`."""
        paths = (get_skeleton_image_path(directory, name) for name in SKELETON_IMAGE_NAMES)
        return cls(*map(Volume.read, paths))


def get_skeleton_image_path(directory: Path, name: str) -> Path:
    """Return the path in `directory` of the image `name`, one of `SKELETON_IMAGE_NAMES`."""
    return directory / f"{name}.nii.gz"


def find_skeleton_voxels(skeleton: Volume, threshold: float) -> IntArray:
    """Find the voxels that receive a projected value.

    Parameters
    ----------
    skeleton
        Mean FA on the skeleton.
    threshold
        As in FSL, a voxel must be strictly above this, and not on a face of the image.

    Returns
    -------
    IntArray of shape (voxel_count, 3)
    """
    return np.argwhere(skeleton.values[1:-1, 1:-1, 1:-1] > np.float32(threshold)) + 1


def read_custom_skeleton(path: Path) -> Volume:
    """Read a user-supplied skeleton, either a mask or FA values, from `path`.

    FSL's and ENIGMA's skeletons store FA × 10,000, so values beyond the range of FA are divided
    by a power of ten.
    """
    skeleton = Volume.read(path).replace_nonfinite()
    max_value = float(skeleton.values.max())
    scale = 10 ** np.ceil(np.log10(max_value)) if max_value > 1.25 else 1
    return skeleton.with_values(skeleton.values / scale)


def build_lower_cingulum_mask(brain: Volume) -> Volume:
    """Build the default tube mask on the grid of `brain`; empty unless that is in MNI space."""
    mask = np.zeros(brain.values.shape, bool)
    if (brain.values > 0).any() and mni.is_in_mni_space(brain):
        for x_sign in (1, -1):
            for start, end in pairwise(_CINGULUM_CENTERLINE_MM * (x_sign, 1, 1)):
                _mark_capsule(mask, brain.grid, start, end)
    return brain.with_values(mask)


def _mark_capsule(mask: BoolArray, grid: VoxelGrid, start: IntArray, end: IntArray) -> None:
    """Set `mask` within `_CINGULUM_RADIUS_MM` of the segment from `start` to `end`, in mm."""
    endpoints = affines.apply_affine(np.linalg.inv(grid.affine), [start, end])
    margin = _CINGULUM_RADIUS_MM / grid.spacing.min() + 1
    lower = np.clip(endpoints.min(axis=0) - margin, 0, grid.shape).astype(int)
    upper = np.clip(endpoints.max(axis=0) + margin + 1, 0, grid.shape).astype(int)
    voxels = lower + np.argwhere(np.ones(upper - lower))
    offsets, segment = affines.apply_affine(grid.affine, voxels) - start, end - start
    fractions = np.clip(offsets @ segment / (segment @ segment), 0, 1)
    distances = np.linalg.norm(offsets - fractions[:, None] * segment, axis=1)
    mask[tuple(voxels[distances <= _CINGULUM_RADIUS_MM].T)] = True
