"""Extraction of in-mask voxel values, cached so that the input check and the job share one read."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from brainvote.imaging.core.volume import ImageFile, VoxelGrid
from brainvote.utils.disk_cache import load_or_compute
from brainvote.utils.hashing import compute_code_hash
from brainvote.utils.io import ArrayRecord
from brainvote.utils.typing import FloatArray, IntArray


@dataclass(frozen=True)
class _MaskedValues(ArrayRecord):
    values: FloatArray


@dataclass(frozen=True)
class VoxelMask:
    """A binary mask, stored as a list of voxels.

    Attributes
    ----------
    path
        The mask file. A change to it invalidates the cached values.
    grid
        The voxel grid of the mask.
    voxels : shape (voxel_count, 3)
        Coordinates on `grid` of the voxels inside the mask.
    """

    path: Path
    grid: VoxelGrid
    voxels: IntArray
    _index_cache: dict[object, IntArray] = field(default_factory=dict, init=False, repr=False)

    def apply(self, image: ImageFile) -> FloatArray:
        """Extract the values inside the mask, from the disk cache if possible.

        Parameters
        ----------
        image
            An image on the mask's grid, in any axis order.

        Returns
        -------
        FloatArray of shape (volume_count, voxel_count)
        """

        def read_values() -> _MaskedValues:
            return _MaskedValues(image.read_voxels(self._get_flat_indices(image.grid)))

        return load_or_compute(
            _MaskedValues, [*image.files, self.path], self._cache_key, read_values
        ).values

    @cached_property
    def _cache_key(self) -> str:
        digest = hashlib.sha256(self.voxels.tobytes() + self.grid.affine.tobytes()).hexdigest()
        return digest + compute_code_hash(__name__)

    def _get_flat_indices(self, grid: VoxelGrid) -> IntArray:
        """Return the Fortran-order indices of the mask's voxels in an image on `grid`."""
        # Most maps share a grid, and computing the indices is a third of the time to read one.
        key = (grid.shape, grid.affine.tobytes())
        if key not in self._index_cache:
            self._index_cache.clear()
            voxels = grid.find_nearest_voxels(self.voxels, self.grid)
            self._index_cache[key] = np.ravel_multi_index(tuple(voxels.T), grid.shape, order="F")
        return self._index_cache[key]
