"""MNI space: the standard 1 mm grid, and the ICBM152 templates bundled with nilearn."""

import numpy as np
from nibabel import affines

from brainvote.imaging.core.volume import Volume, VoxelGrid

MNI_GRID = VoxelGrid((182, 218, 182), affines.from_matvec(np.diag([-1.0, 1, 1]), [90, -126, -72]))
_BRAIN_CENTROID_MM = (0, -21, 10)
_MAX_CENTROID_DISTANCE_MM = 12


def make_mni_grid(voxel_size: float) -> VoxelGrid:
    """Return a grid with the field of view of `MNI_GRID`.

    Parameters
    ----------
    voxel_size
        Isotropic voxel size in mm. At 2 mm the shape is 91×109×91, as in SPM and FSL.
    """
    shape = tuple(int((size - 1) / voxel_size) + 1 for size in MNI_GRID.shape)
    return VoxelGrid(shape, MNI_GRID.affine @ np.diag([voxel_size] * 3 + [1]))


def is_in_mni_space(brain: Volume) -> bool:
    """Return whether the centroid of the masked image `brain` is near that of the MNI brain."""
    return bool(
        np.linalg.norm(brain.compute_centroid() - _BRAIN_CENTROID_MM) < _MAX_CENTROID_DISTANCE_MM
    )


def load_tissue_map(tissue: str) -> Volume:
    """Load the 1 mm ICBM152 probability map of `tissue`, which is "gm" or "wm"."""
    return _load_nilearn_template(f"load_mni152_{tissue}_template")


def load_t1_template() -> Volume:
    """Load the skull-stripped ICBM152 T1 template, which shares the grid of the tissue maps."""
    return _load_nilearn_template("load_mni152_template")


def _load_nilearn_template(loader_name: str) -> Volume:
    """Load a template at 1 mm with the function `loader_name` of `nilearn.datasets`."""
    from nilearn import datasets  # The import takes seconds, and few jobs need it.

    image = getattr(datasets, loader_name)(resolution=1)
    return Volume(image.get_fdata(dtype=np.float32), image.affine)
