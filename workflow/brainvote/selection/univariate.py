"""Univariate screens: the t-tests that select voxels or regions on each training set."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from brainvote.features.atlas import Atlas
from brainvote.features.group import FeatureGroup
from brainvote.features.ttest import (
    RegionSelection,
    select_regions_by_ttest,
    select_voxels_by_ttest,
)
from brainvote.imaging.core.smoothing import smooth_gaussian
from brainvote.imaging.core.volume import Volume
from brainvote.preprocessing.features import PreprocessedFeatures
from brainvote.selection.pool import FeatureMask
from brainvote.splits import NO_INNER_FOLD, InnerSplits, OuterSplits
from brainvote.utils.typing import BoolArray, FloatArray


def select_voxels_per_split(
    group_name: str,
    group: FeatureGroup,
    splits: OuterSplits,
    voxel_count: int,
    inner_fold_count: int,
    seed: int,
) -> FeatureMask:
    """Select the `voxel_count` voxels of `group` that differ most between the classes.

    The GLM has the confounds and sites, whose voxels would otherwise fill the selection, and the
    matching weights, which also cancel a nonlinear effect of a confound. Under `paper`, a
    two-sample test sees the adjusted values.
    """
    values = group.select_rows(splits.subject_ids, splits.visits)
    features, terms = PreprocessedFeatures(values, splits), splits.build_adjustment_terms()
    training_masks, weights = list_screen_training_sets(splits, inner_fold_count, seed)
    masks = np.empty((len(weights) + 1, inner_fold_count + 1, values.shape[1]), bool)
    for split_index, set_masks in enumerate(training_masks):
        masks[split_index] = select_voxels_by_ttest(
            features.standardize(split_index).values if splits.has_adjustment else values,
            splits.subject_indices,
            splits.labels,
            set_masks,
            voxel_count,
            terms,
            weights[split_index],
        )
    masks[-1] = masks[-2, -1]
    if splits.has_adjustment:
        adjusted = features.transform(splits.full_data_split_index, np.arange(len(values)))
        masks[-1] = select_voxels_by_ttest(
            adjusted, splits.subject_indices, splits.labels, splits.training_masks[-1:], voxel_count
        )
    return FeatureMask(np.array(group_name), group.names, masks)


def list_screen_training_sets(
    splits: OuterSplits, inner_fold_count: int, seed: int
) -> tuple[BoolArray, FloatArray]:
    """Return the scans on which a screen runs, and their matching weights.

    Returns
    -------
    training_masks : shape (split_count + 1, inner_fold_count + 1, scan_count)
        For each row of `splits.training_masks`: that set without each inner fold, then all of it.
    weights : shape (split_count + 1, scan_count)
    """
    nested, final = (
        InnerSplits.from_outer_splits(
            splits, "nested", "none", inner_fold_count, seed, is_final=is_final
        )
        for is_final in (False, True)
    )
    folds = np.vstack([nested.inner_fold_indices, final.inner_fold_indices])[:, None]
    masks = (folds != NO_INNER_FOLD) & (folds != np.arange(inner_fold_count + 1)[:, None])
    return masks, np.vstack([nested.matching_weights, final.matching_weights])


class RegionTTest:
    """Selects the regions of an atlas by voxelwise t-tests on smoothed maps.

    Parameters
    ----------
    map_paths
        The map of each of the contrast's scans.
    settings
        The test's `smoothing`, `p` and `fraction`.

    Attributes
    ----------
    voxel_indices
        The tested voxels, as flat indices in Fortran order.
    map_sum
        The sum of the unsmoothed maps that have been read.
    """

    def __init__(
        self,
        map_paths: Sequence[Path],
        brain_mask: Volume,
        atlas: Atlas,
        settings: Mapping[str, float],
    ) -> None:
        self._map_paths, self._atlas, self._settings = map_paths, atlas, settings
        regions = atlas.regions.ravel(order="F")
        self.voxel_indices = np.flatnonzero((brain_mask.flat_values > 0) | (regions > 0))
        self._region_labels = regions[self.voxel_indices]
        self.map_sum = np.zeros_like(brain_mask.values)
        self._read_map: Callable[[int], FloatArray] = self._read_smoothed_map

    def cache_smoothed_maps(self, file: IO[bytes]) -> None:
        """Smooth each map once and store it in the temporary `file`, for repeated tests."""
        cache = np.memmap(
            file, np.float32, "w+", shape=(len(self._map_paths), len(self.voxel_indices))
        )
        for scan_index, row in enumerate(cache):
            row[:] = self._read_smoothed_map(scan_index)
        self._read_map = cache.__getitem__

    def select_regions(
        self, group_name: str, splits: OuterSplits, inner_fold_count: int, seed: int
    ) -> tuple[FeatureMask, RegionSelection]:
        """Select regions by a GLM with the confounds and sites; under `paper`, without them.

        Returns
        -------
        FeatureMask
        RegionSelection
            The GLM's results for the rows of `splits.training_masks`.
        """
        training_masks, _ = list_screen_training_sets(splits, inner_fold_count, seed)
        result = self._run_tests(
            splits, np.concatenate(training_masks), splits.build_adjustment_terms()
        )
        paper_result = (
            self._run_tests(splits, splits.training_masks[-1:], None)
            if splits.has_adjustment
            else result
        )
        masks = np.vstack([result.chosen, paper_result.chosen[[-1] * (inner_fold_count + 1)]])
        masks = masks.reshape(-1, inner_fold_count + 1, len(self._atlas.names))
        fractions = result.fractions[inner_fold_count :: inner_fold_count + 1]
        return (
            FeatureMask(np.array(group_name), self._atlas.names, masks),
            RegionSelection(masks[:-1, -1], fractions, result.t, result.critical),
        )

    def _run_tests(
        self, splits: OuterSplits, training_masks: BoolArray, covariates: FloatArray | None
    ) -> RegionSelection:
        return select_regions_by_ttest(
            self._read_map,
            splits.subject_indices,
            splits.labels,
            training_masks,
            self._region_labels,
            len(self._atlas.names),
            self._settings["p"],
            self._settings["fraction"],
            covariates,
        )

    def _read_smoothed_map(self, scan_index: int) -> FloatArray:
        volume = Volume.read(self._map_paths[scan_index]).replace_nonfinite()
        self.map_sum += volume.values
        smoothed = smooth_gaussian(volume.values, volume.grid, self._settings["smoothing"])
        return smoothed.ravel(order="F")[self.voxel_indices]
