"""The concatenated features of several groups, and the subsets of them that each fit may use."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from brainvote.features.group import FeatureGroup
from brainvote.preprocessing.features import PreprocessedFeatures
from brainvote.selection.registry import SELECTORS, SelectionResult
from brainvote.splits import InnerSplits, OuterSplits
from brainvote.tasks.base import FitRequest
from brainvote.utils.io import ArrayRecord
from brainvote.utils.typing import BoolArray, FloatArray, IntArray, StrArray


@dataclass(frozen=True)
class FeatureMask(ArrayRecord):
    """The features of one group that pass a univariate screen, such as the region t-test.

    Attributes
    ----------
    group_name : shape ()
    feature_names : shape (feature_count,)
        All features of the group, in any order.
    masks : shape (split_count + 2, inner_fold_count + 1, feature_count)
        Axis 0 has the rows of `OuterSplits.training_masks`, then one for the `paper` protocol.
        Axis 1 has the training set without each inner fold, then all of it; with a length of 1,
        the inner folds share that mask. A mask may depend only on the scans of its set.
    """

    group_name: StrArray
    feature_names: StrArray
    masks: BoolArray


@dataclass(frozen=True)
class TuningColumns:
    """The column indices that one tuning set uses.

    Attributes
    ----------
    whole
        Selected on the whole tuning set, for the refit.
    by_fold
        Selected without each inner fold, so that its held-out predictions are not optimistic.
        Empty if the inner folds use `whole`.
    """

    whole: IntArray
    by_fold: Sequence[IntArray]


@dataclass(frozen=True)
class FeaturePool:
    """The features of a contrast's scans in one or more groups, side by side.

    Attributes
    ----------
    group_names, feature_names : shape (feature_count,)
    values : shape (scan_count, feature_count)
    masks : shape (split_count + 2, inner_fold_count + 1, feature_count)
        As in `FeatureMask`.
    """

    group_names: StrArray
    feature_names: StrArray
    values: FloatArray
    masks: BoolArray

    @classmethod
    def load(cls, paths: Sequence[Path], mask_paths: Sequence[Path], splits: OuterSplits) -> Self:
        """Load stored groups, each named by the stem of its path, and their masks."""
        pool = cls._concatenate(((path.stem, FeatureGroup.load(path)) for path in paths), splits)
        return pool.apply_masks([FeatureMask.load(path) for path in mask_paths])

    @classmethod
    def from_groups(
        cls, groups: Mapping[str, FeatureGroup], masks: Sequence[FeatureMask], splits: OuterSplits
    ) -> Self:
        """Concatenate the rows of `groups` for the scans of `splits`, and apply `masks`."""
        return cls._concatenate(groups.items(), splits).apply_masks(masks)

    def apply_masks(self, feature_masks: Sequence[FeatureMask]) -> Self:
        """Return a pool in which a feature must also pass every mask of its group."""
        if not feature_masks:
            return self
        set_count = max(self.masks.shape[1], *(mask.masks.shape[1] for mask in feature_masks))
        masks = np.broadcast_to(
            self.masks, (len(self.masks), set_count, len(self.group_names))
        ).copy()
        for mask in feature_masks:
            columns = np.flatnonzero(self.group_names == mask.group_name)
            names = self.feature_names[columns]
            if sorted(mask.feature_names) != sorted(names):
                raise ValueError(
                    f"The mask's names are not the features of a group named {mask.group_name}."
                )
            if mask.masks.shape[::2] != (len(masks), len(columns)):
                raise ValueError(
                    f"The mask of {mask.group_name} has shape {mask.masks.shape}; it needs a row "
                    "for each split, one for the full-data split and one for `paper`."
                )
            masks[..., columns[names.argsort()]] &= mask.masks[..., mask.feature_names.argsort()]
        if not masks.any(axis=2).all():
            raise ValueError("The masks leave a split with no feature.")
        return replace(self, masks=masks)

    def select_groups(self, group_names: Sequence[str]) -> Self:
        """Return the pool of the named groups, in that order."""
        columns = np.concatenate([np.flatnonzero(self.group_names == name) for name in group_names])
        if np.array_equal(columns, np.arange(len(self.group_names))):
            return self
        return type(self)(
            self.group_names[columns],
            self.feature_names[columns],
            self.values.take(columns, axis=1),
            self.masks.take(columns, axis=2),
        )

    def get_columns(self, inner_splits: InnerSplits, tuning_index: int) -> TuningColumns:
        """Return the features that pass the masks of a tuning set and of its inner folds."""
        if not inner_splits.is_nested:
            return TuningColumns(np.flatnonzero(self.masks[-1, -1]), [])
        *by_fold, whole = map(
            np.flatnonzero, self.masks[inner_splits.split_index_by_tuning[tuning_index]]
        )
        return TuningColumns(whole, by_fold)

    def preprocess_columns(self, columns: IntArray, splits: OuterSplits) -> PreprocessedFeatures:
        """Return the preprocessing of the features at the indices `columns`."""
        return PreprocessedFeatures(self.values.take(columns, axis=1), splits)

    @classmethod
    def _concatenate(cls, groups: Iterable[tuple[str, FeatureGroup]], splits: OuterSplits) -> Self:
        """Consume `groups` one at a time, so that only their selected rows stay in memory."""
        names, blocks = {}, []
        for name, group in groups:
            names[name] = group.names[group.get_column_order()]
            blocks.append(group.select_rows(splits.subject_ids, splits.visits))
            del group
        values = blocks[0] if len(blocks) == 1 else np.hstack(blocks)
        return cls(
            np.repeat(list(names), [block.shape[1] for block in blocks]),
            np.concatenate(list(names.values())),
            values,
            np.broadcast_to(True, (len(splits.training_masks) + 1, 1, values.shape[1])),
        )


@dataclass(frozen=True)
class FeatureSubsets(ArrayRecord):
    """The `SelectionResult` of every tuning set, in the column indices of a pool.

    Where a mask excludes features, rows are padded with −1 or NaN.

    Attributes
    ----------
    group_names, feature_names : shape (feature_count,)
    feature_scores : shape (tuning_count, feature_count)
    feature_orders, prefix_scores : shape (tuning_count, candidate_count, feature_count)
    subset_sizes : shape (tuning_count, candidate_count)
    best_candidate_indices : shape (tuning_count,)
    inner_subsets : shape (tuning_count, candidate_count, inner_fold_count, max_subset_size)
        The subset selected without each inner fold. Under `paper`, axis 2 is empty.
    cpu_seconds : shape (1 + candidate_count,)
        Summed over the tuning sets.
    """

    group_names: StrArray
    feature_names: StrArray
    feature_scores: FloatArray
    feature_orders: IntArray
    prefix_scores: FloatArray
    subset_sizes: IntArray
    best_candidate_indices: IntArray
    inner_subsets: IntArray
    cpu_seconds: FloatArray

    @classmethod
    def from_pool(
        cls,
        pool: FeaturePool,
        selector_name: str,
        candidates: Sequence[int],
        splits: OuterSplits,
        inner_splits: InnerSplits,
    ) -> Self:
        """Run a selector of `SELECTORS` on each tuning set; `candidates` must be ascending."""
        selector = SELECTORS[selector_name].load_class()()

        def select_features(
            tuning_index: int, request: FitRequest, columns: IntArray, sizes: IntArray | None = None
        ) -> SelectionResult:
            return selector.select_features(
                pool.preprocess_columns(columns, splits),
                inner_splits.split_index_by_tuning[tuning_index],
                request,
                splits.labels[request.test_indices],
                inner_splits.matching_weights[tuning_index],
                candidates,
                sizes,
            )

        # A warm-up call keeps the loading of compiled code out of the reported time.
        warm_up_columns = pool.get_columns(inner_splits, 0).whole[:2]
        select_features(0, inner_splits.make_selection_request(splits, 0), warm_up_columns)
        shape = inner_splits.tuning_count, max(len(candidates), 1), len(pool.feature_names)
        feature_scores, prefix_scores = np.full(shape[::2], np.nan), np.full(shape, np.nan)
        orders, results = np.full(shape, -1, np.int32), []
        inner_results = {}
        for tuning_index in range(inner_splits.tuning_count):
            screened = pool.get_columns(inner_splits, tuning_index)
            columns, request = (
                screened.whole,
                inner_splits.make_selection_request(splits, tuning_index),
            )
            result = select_features(tuning_index, request, columns)
            feature_scores[tuning_index, columns] = result.feature_scores
            orders[tuning_index, :, : len(columns)] = columns[result.feature_orders]
            prefix_scores[tuning_index, :, : len(columns)] = result.prefix_scores
            results.append(result)
            if not inner_splits.is_nested:
                continue
            requests = inner_splits.make_inner_selection_requests(splits, tuning_index)
            for fold, request in enumerate(requests):
                columns = screened.by_fold[fold] if screened.by_fold else screened.whole
                inner_result = select_features(tuning_index, request, columns, result.subset_sizes)
                orders_by_fold = columns[inner_result.feature_orders]
                inner_results[tuning_index, fold] = replace(
                    inner_result, feature_orders=orders_by_fold
                )
        return cls(
            pool.group_names,
            pool.feature_names,
            feature_scores,
            orders,
            prefix_scores,
            subset_sizes=np.array([result.subset_sizes for result in results]),
            best_candidate_indices=np.array([result.best_candidate_index for result in results]),
            inner_subsets=_pad_inner_subsets(inner_results, *shape[:2]),
            cpu_seconds=np.sum(
                [result.cpu_seconds for result in [*results, *inner_results.values()]], axis=0
            ),
        )

    def get_subset(self, tuning_index: int, candidate_index: int) -> IntArray:
        """Return the column indices that a candidate selects, in the selector's order."""
        size = self.subset_sizes[tuning_index, candidate_index]
        return self.feature_orders[tuning_index, candidate_index, :size]

    def get_columns(self, tuning_index: int, candidate_index: int) -> TuningColumns:
        """Return a candidate's subsets of a tuning set and of its inner folds."""
        by_fold = [row[row >= 0] for row in self.inner_subsets[tuning_index, candidate_index]]
        return TuningColumns(self.get_subset(tuning_index, candidate_index), by_fold)


def _pad_inner_subsets(
    results: Mapping[tuple[int, int], SelectionResult], tuning_count: int, candidate_count: int
) -> IntArray:
    """Return `FeatureSubsets.inner_subsets`, given the results by tuning set and inner fold."""
    max_size = max((result.subset_sizes.max() for result in results.values()), default=0)
    subsets = np.full(
        (tuning_count, candidate_count, len(results) // tuning_count, max_size), -1, np.int32
    )
    for (tuning_index, fold), result in results.items():
        for index, size in enumerate(result.subset_sizes):
            subsets[tuning_index, index, fold, :size] = result.feature_orders[index, :size]
    return subsets
