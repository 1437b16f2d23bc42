"""The importance tables and maps of one group: their rows, their locations and their paths."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine

from brainvote.evaluation.importance import (
    FirmImportance,
    compute_fold_agreement,
    compute_top_frequencies,
    count_top_features,
)
from brainvote.features.atlas import Atlas, build_cube_atlas, load_atlas
from brainvote.features.group import FeatureGroup
from brainvote.imaging.core.volume import Volume, VoxelGrid
from brainvote.utils.errors import InputError
from brainvote.utils.io import encode_file_name
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

IMPORTANCE_KEY_COLUMNS = ["study", "contrast", "protocol", "balancing"]
_IMPORTANCE_VALUE_COLUMNS = [
    "importance",
    "stability",
    "curved",
    "high_suggests",
    "extreme_suggests",
]
IMPORTANCE_TABLE_COLUMNS = {
    "groups": ["group", "features", "top", "agreement", "models", "atlas"],
    "features": ["group", "rank", "feature", *_IMPORTANCE_VALUE_COLUMNS],
    "regions": [
        "group",
        "rank",
        "region",
        "voxels",
        *_IMPORTANCE_VALUE_COLUMNS,
        "peak",
        "x",
        "y",
        "z",
    ],
}
# The maps hold the values of all voxels.
_MAX_LISTED_VOXEL_COUNT = 100


def format_voxel_coordinates(voxels: IntArray, affine: FloatArray) -> list[str]:
    """Format voxel indices of shape (voxel_count, 3) as world coordinates in mm."""
    coordinates = apply_affine(affine, voxels).round(1) + 0
    return [f"({x:g}, {y:g}, {z:g}) mm" for x, y, z in coordinates]


@dataclass(frozen=True)
class FeatureLocations:
    """The locations of a group's features in the brain.

    Attributes
    ----------
    voxels : shape (voxel_count, 3)
    feature_indices : shape (voxel_count,)
        The feature that each voxel belongs to.
    atlas
        Aggregates the features of a voxelwise group into regions.
    """

    voxels: IntArray
    feature_indices: IntArray
    grid: VoxelGrid
    atlas: Atlas | None = None

    @classmethod
    def from_regions(cls, group: FeatureGroup, atlas: Atlas) -> Self:
        """Locate a group whose features are the regions of `atlas`."""
        voxels, positions = np.argwhere(atlas.regions), np.argsort(group.get_column_order())
        return cls(voxels, positions[atlas.regions[tuple(voxels.T)] - 1], atlas.grid)

    @classmethod
    def from_voxels(cls, group: FeatureGroup, source: dict[str, Any]) -> Self:
        """Locate a voxelwise group.

        `source` names a resampled atlas (`placed`), a user's `atlas`, or neither, for cubes.
        """
        grid, atlas = VoxelGrid(tuple(group.shape.tolist()), group.affine), None
        mask = np.zeros(grid.shape, bool)
        mask[tuple(group.voxels.T)] = True
        # A small mask may lie outside every region; its map is still written.
        with suppress(InputError):
            atlas = _resolve_importance_atlas(source, grid, mask)
        return cls(group.voxels, np.arange(len(group.voxels)), grid, atlas)

    def to_volume(self, values: FloatArray) -> Volume:
        """Return the image of `values`, which has shape (feature_count,)."""
        volume = np.zeros(self.grid.shape, np.float32, order="F")
        volume[tuple(self.voxels.T)] = values[self.feature_indices]
        return Volume(volume, self.grid.affine)

    @cached_property
    def feature_indices_by_region(self) -> dict[str, IntArray]:
        """The feature indices of each non-empty region."""
        if not self.atlas:
            return {}
        region_labels = self.atlas.regions[tuple(self.voxels.T)]
        ends = np.bincount(region_labels, minlength=len(self.atlas.names) + 1).cumsum()
        index_groups = np.split(np.argsort(region_labels, kind="stable"), ends[:-1])[1:]
        regions = zip(self.atlas.names.tolist(), index_groups, strict=True)
        return {name: indices for name, indices in regions if len(indices)}


def _resolve_importance_atlas(source: dict[str, Any], grid: VoxelGrid, mask: BoolArray) -> Atlas:
    if "placed" in source:
        return Atlas.load(Path(source["placed"]))
    if "atlas" not in source:
        return build_cube_atlas(grid, mask)
    if source["guide"]:
        from brainvote.imaging.vbm.normalization import align_grid_to_mni152  # Loads ITK.

        grid = align_grid_to_mni152(Volume.read(Path(*source["guide"])))
    labels = Path(source["labels"]).expanduser() if "labels" in source else None
    return load_atlas(source["atlas"], grid, mask, labels).atlas


def build_group_importance_table(
    firm: FirmImportance, fold_counts_by_model: Mapping[str, int], atlas_name: str
) -> pd.DataFrame:
    """Return the group's row of `groups.tsv`."""
    feature_count = firm.magnitudes.shape[1]
    row = (
        feature_count,
        count_top_features(feature_count),
        compute_fold_agreement(firm.magnitudes),
        json.dumps(fold_counts_by_model),
        atlas_name,
    )
    return pd.DataFrame([row], columns=IMPORTANCE_TABLE_COLUMNS["groups"][1:])


def build_feature_importance_table(
    firm: FirmImportance, stability: FloatArray, group: FeatureGroup, class_names: Sequence[str]
) -> pd.DataFrame:
    """Return the group's rows of `features.tsv`, most important first.

    `stability`, of shape (feature_count,), is from `compute_top_frequencies`.
    """
    order = _rank_by_importance(firm)
    if len(group.voxels):
        order = order[:_MAX_LISTED_VOXEL_COUNT]
        names = format_voxel_coordinates(group.voxels[order], group.affine)
    else:
        names = group.names[group.get_column_order()][order].tolist()
    return _build_ranked_table(firm, stability, order, class_names).assign(feature=names)


def build_region_importance_table(
    firm: FirmImportance, locations: FeatureLocations, class_names: Sequence[str]
) -> pd.DataFrame:
    """Return the group's rows of `regions.tsv`, most important first.

    A region's importance is the mean over its voxels, so that it does not grow with its size.
    """
    names = np.array(list(locations.feature_indices_by_region))
    index_groups = list(locations.feature_indices_by_region.values())
    means = FirmImportance(
        *(
            np.column_stack([array[:, indices].mean(axis=1) for indices in index_groups])
            for array in (firm.magnitudes, firm.linear_coefficients, firm.quadratic_coefficients)
        )
    )
    order, importance = _rank_by_importance(means), firm.signed_importance
    peaks = np.array([indices[np.abs(importance[indices]).argmax()] for indices in index_groups])[
        order
    ]
    x, y, z = apply_affine(locations.grid.affine, locations.voxels[peaks]).round(1).T + 0
    voxel_counts = [len(index_groups[index]) for index in order]
    table = _build_ranked_table(
        means, compute_top_frequencies(means.magnitudes), order, class_names
    )
    return table.assign(
        region=names[order], voxels=voxel_counts, peak=importance[peaks], x=x, y=y, z=z
    )


def _rank_by_importance(firm: FirmImportance) -> IntArray:
    return np.argsort(-np.abs(firm.signed_importance), kind="stable")


def _build_ranked_table(
    firm: FirmImportance, stability: FloatArray, order: IntArray, class_names: Sequence[str]
) -> pd.DataFrame:
    """Return the columns that features and regions share, for the indices in `order`."""
    high_classes, extreme_classes = (
        np.where(array.any(axis=0), np.take(class_names, array.argmax(axis=0)), "")
        for array in (firm.linear_coefficients[:, order], firm.quadratic_coefficients[:, order])
    )
    columns = (
        firm.signed_importance[order],
        stability[order],
        firm.quadratic_fraction[order],
        high_classes,
        extreme_classes,
    )
    table = pd.DataFrame(dict(zip(_IMPORTANCE_VALUE_COLUMNS, columns, strict=True)))
    return table.assign(rank=np.arange(len(order)) + 1)


def get_importance_table_path(directory: Path, name: str) -> Path:
    """Return the path of the table `name`, a key of `IMPORTANCE_TABLE_COLUMNS`."""
    return directory / f"{name}.tsv"


def get_importance_map_path(
    directory: Path, study: str, contrast: str, group: str, kind: str
) -> Path:
    """Return the path of a group's map; `kind` is `importance` or `stability`."""
    return directory / study / encode_file_name(contrast) / f"{group}_{kind}.nii.gz"


def get_importance_background_path(directory: Path, group: str) -> Path:
    """Return the path of the image on which a group's maps are drawn."""
    return directory / "backgrounds" / f"{group}.nii.gz"
