"""`FeatureGroup`, the boundary between the sources and the models, and its stored layout."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from brainvote.utils.io import ArrayRecord
from brainvote.utils.typing import BoolArray, FloatArray, IntArray, StrArray

if TYPE_CHECKING:  # Model-fitting jobs start faster without nibabel.
    from brainvote.imaging.core.volume import VoxelGrid


@dataclass(frozen=True)
class FeatureGroup(ArrayRecord):
    """A feature matrix with the names of its scans and features.

    Attributes
    ----------
    ids, visits : shape (scan_count,)
        Subject id and visit of each row.
    names : shape (feature_count,)
    values : float32 of shape (scan_count, feature_count)
        NaN marks a missing value.
    voxels : shape (feature_count, 3)
        Voxel index of each feature; empty unless the features are voxels.
    shape, affine : shapes (3,) and (4, 4)
        The grid of `voxels`; empty unless the features are voxels.
    """

    ids: StrArray
    visits: StrArray
    names: StrArray
    values: FloatArray
    voxels: IntArray
    shape: IntArray
    affine: FloatArray

    @classmethod
    def from_rows(
        cls, scans: Sequence[Mapping[str, Any]], names: StrArray, rows: Iterable[FloatArray]
    ) -> Self:
        """Build a group whose features are not voxels.

        Parameters
        ----------
        scans
            The `id` and `visit` of each scan.
        names : shape (feature_count,)
        rows
            One array of shape (feature_count,) for each scan, consumed one at a time.
        """
        values: Any = np.fromiter(rows, np.dtype((np.float32, (len(names),))), len(scans))
        ids, visits = (np.array([scan[key] for scan in scans]) for key in ("id", "visit"))
        empty_geometry = np.empty((0, 3), np.int64), np.empty(0, np.int64), np.empty((0, 4))
        return cls(ids, visits, names, values, *empty_geometry)

    @classmethod
    def from_voxel_rows(
        cls,
        scans: Sequence[Mapping[str, Any]],
        voxels: IntArray,
        grid: "VoxelGrid",
        rows: Iterable[FloatArray],
    ) -> Self:
        """Build a group as `from_rows` does, for `voxels` of shape (feature_count, 3) on `grid`."""
        group = cls.from_rows(scans, format_voxel_names(voxels), rows)
        return replace(group, voxels=voxels, shape=np.array(grid.shape), affine=grid.affine)

    def select_rows(self, ids: StrArray, visits: StrArray) -> FloatArray:
        """Return the values of the scans with these `ids` and `visits`, in that order.

        Returns
        -------
        FloatArray of shape (len(ids), feature_count)
            Columns are ordered by `get_column_order`.
        """
        keys = zip(self.ids, self.visits, strict=True)
        row_indices = {key: index for index, key in enumerate(keys)}
        values = self.values[[row_indices[key] for key in zip(ids, visits, strict=True)]]
        return values if len(self.voxels) else values.take(self.get_column_order(), axis=1)

    def get_column_order(self) -> IntArray:
        """Return the column indices sorted by name; voxels keep their stored order.

        Sorting makes the random forest independent of the column order of a table.
        """
        if len(self.voxels):
            return np.arange(len(self.voxels))
        return np.argsort(np.strings.lower(self.names))


@dataclass(frozen=True)
class FeatureLayout:
    """The features of a group in training, in the column order that the models receive.

    Attributes
    ----------
    feature_names : shape (feature_count,)
    has_negative_values : shape (feature_count,)
        Whether any training scan has a negative value.
    voxels, shape, affine
        As in `FeatureGroup`.
    """

    feature_names: StrArray
    has_negative_values: BoolArray
    voxels: IntArray
    shape: IntArray
    affine: FloatArray

    @classmethod
    def from_group(cls, group: FeatureGroup) -> Self:
        """Return the layout of `group`."""
        order = group.get_column_order()
        is_signed = np.asarray((group.values < 0).any(axis=0))
        return cls(group.names[order], is_signed[order], group.voxels, group.shape, group.affine)


def format_voxel_names(voxels: IntArray) -> StrArray:
    """Return the name voxel_i_j_k for each row of `voxels`, of shape (voxel_count, 3)."""
    return np.array(list(map("voxel_{}_{}_{}".format, *voxels.T.tolist())))


def load_feature_matrix(paths: Sequence[Path], ids: StrArray, visits: StrArray) -> FloatArray:
    """Load stored groups and concatenate their columns.

    Parameters
    ----------
    paths
        Files written by `FeatureGroup.save`.
    ids, visits : shape (scan_count,)
        The scans to select, in row order.

    Returns
    -------
    FloatArray of shape (scan_count, total_feature_count)
    """
    matrices = [FeatureGroup.load(path).select_rows(ids, visits) for path in paths]
    return matrices[0] if len(matrices) == 1 else np.hstack(matrices)
