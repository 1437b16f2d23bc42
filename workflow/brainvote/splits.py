"""Outer and inner cross-validation splits that keep each cluster's scans together.

A *cluster* is a subject, together with their relatives and their rescans under other ids.

`InnerSplits` decides which scans each tuning step may use. The `paper` protocol differs from
`nested` there and nowhere else.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Self
from zlib import crc32

import numpy as np

from brainvote.dataset.stratification import (
    NO_SITE,
    compute_cluster_strata,
)
from brainvote.tasks.base import FitRequest, Task
from brainvote.tasks.propensity import compute_effective_sizes, compute_overlap_weights
from brainvote.tasks.registry import CLASSIFICATION, TASKS
from brainvote.utils.io import ArrayRecord
from brainvote.utils.typing import BoolArray, FloatArray, IntArray, StrArray

NO_INNER_FOLD = -1
# Overlap weights that leave a class fewer effective subjects are too concentrated to tune on.
_MIN_EFFECTIVE_CLASS_SIZE = 5


class RandomStream(IntEnum):
    """The independent random streams that derive from one seed."""

    OUTER_FOLDS = 0
    INNER_FOLDS = 1
    HARDNESS = 2
    INNER_FITS = 3
    REFITS = 4
    SELECTION_FITS = 5
    PERMUTATIONS = 6


def assign_folds(
    subject_indices: IntArray, strata: IntArray, fold_count: int, rng: np.random.Generator
) -> IntArray:
    """Assign scans to stratified folds, grouped by subject.

    Parameters
    ----------
    subject_indices : shape (scan_count,)
        Scans with equal values are assigned to the same fold.
    strata : shape (scan_count,)
        Stratum of each scan; constant within a subject.
    fold_count
        Number of folds.
    rng
        Shuffles the subjects within each stratum.

    Returns
    -------
    IntArray of shape (scan_count,)
        Fold index of each scan, in [0, `fold_count`).
    """
    _, first_scans, inverse = np.unique(subject_indices, return_index=True, return_inverse=True)
    order = np.lexsort((rng.permutation(len(first_scans)), strata[first_scans]))
    return (np.argsort(order) % fold_count)[inverse]


@dataclass(frozen=True)
class OuterSplits(ArrayRecord):
    """The scans of a contrast, and the fold that tests each scan in each repeat.

    Splits are indexed repeat by repeat. The last index, `full_data_split_index`, trains on all
    scans and tests none.

    Attributes
    ----------
    subject_ids, visits, labels : shape (scan_count,)
    subject_indices : shape (scan_count,)
        The index of each scan's cluster, which may hold several subjects and several labels.
    confounds : shape (scan_count, term_count)
    site_indices : shape (scan_count,)
        The site whose mean is removed, or `NO_SITE`.
    test_fold_indices : shape (repeat_count, scan_count)
    task_name : shape ()
        A key of `TASKS`.
    """

    subject_ids: StrArray
    visits: StrArray
    subject_indices: IntArray
    labels: IntArray
    confounds: FloatArray
    site_indices: IntArray
    test_fold_indices: IntArray
    task_name: StrArray = field(default_factory=lambda: np.array(CLASSIFICATION))

    @classmethod
    def from_scans(
        cls,
        subject_ids: StrArray,
        visits: StrArray,
        labels: IntArray,
        cluster_ids: StrArray | IntArray | None = None,
    ) -> Self:
        """Describe scans that have no folds, confounds or sites yet.

        Scans with equal `cluster_ids` form a cluster; by default, each subject is one.
        """
        scan_count = len(subject_ids)
        clusters = subject_ids if cluster_ids is None else cluster_ids
        return cls(
            subject_ids,
            visits,
            subject_indices=np.unique(clusters, return_inverse=True)[1],
            labels=labels,
            confounds=np.empty((scan_count, 0)),
            site_indices=np.full(scan_count, NO_SITE),
            test_fold_indices=np.empty((0, scan_count), np.int64),
        )

    def draw_folds(self, fold_count: int, repeat_count: int, seed: int) -> Self:
        """Return a copy with newly drawn stratified folds."""
        rngs = (
            np.random.default_rng([seed, RandomStream.OUTER_FOLDS, repeat])
            for repeat in range(repeat_count)
        )
        folds = [
            assign_folds(self.subject_indices, self.fold_strata, fold_count, rng) for rng in rngs
        ]
        return replace(self, test_fold_indices=np.array(folds))

    def select_scans(self, mask: BoolArray) -> Self:
        """Return the scans in `mask`, without folds."""
        return replace(
            self.from_scans(
                self.subject_ids[mask],
                self.visits[mask],
                self.labels[mask],
                self.subject_indices[mask],
            ),
            confounds=self.confounds[mask],
            site_indices=self.site_indices[mask],
            task_name=self.task_name,
        )

    def select_paths(self, paths: Sequence[Path], scans: Sequence[Mapping[str, str]]) -> list[Path]:
        """Given a path for each of the cohort's `scans`, return those of the contrast's scans."""
        by_key = {
            (scan["id"], scan["visit"]): path for scan, path in zip(scans, paths, strict=True)
        }
        keys = zip(self.subject_ids.tolist(), self.visits.tolist(), strict=True)
        return [by_key[key] for key in keys]

    def get_stream_key(self, stream: RandomStream, split_index: int) -> list[int]:
        """Derive a seed from the training subjects, so that equal sets give equal models."""
        training_ids = self.subject_ids[self.training_masks[split_index]].tolist()
        return [stream, crc32("\0".join(training_ids).encode())]

    @cached_property
    def task(self) -> Task:
        return TASKS[str(self.task_name)].load_class()(self.labels)

    @cached_property
    def strata(self) -> IntArray:
        """The stratum of each scan."""
        return self.task.get_strata(self.subject_indices, self.labels)

    @cached_property
    def subject_strata(self) -> IntArray:
        """The stratum of each scan's subject, without the other subjects of its cluster."""
        subjects = np.unique(self.subject_ids, return_inverse=True)[1]
        return self.task.get_strata(subjects, self.labels)

    @cached_property
    def fold_strata(self) -> IntArray:
        """The stratum by which each scan's cluster is assigned to folds."""
        return compute_cluster_strata(self.subject_indices, self.subject_strata)

    @cached_property
    def class_count(self) -> int:
        return int(self.labels.max()) + 1

    @cached_property
    def has_sites(self) -> bool:
        return bool((self.site_indices != NO_SITE).any())

    @property
    def has_adjustment(self) -> bool:
        """Whether confounds or sites are removed from the features."""
        return self.has_sites or bool(self.confounds.shape[1])

    def build_adjustment_terms(self, mask: BoolArray | slice = slice(None)) -> FloatArray:
        """Return the confounds of the scans in `mask`, and an indicator for each of their sites."""
        sites = self.site_indices[mask]
        return np.hstack(
            [self.confounds[mask], sites[:, None] == np.unique(sites[sites != NO_SITE])]
        )

    @property
    def fold_count(self) -> int:
        return int(self.test_fold_indices.max()) + 1

    @property
    def repeat_count(self) -> int:
        return len(self.test_fold_indices)

    @cached_property
    def repeat_fold_pairs(self) -> list[tuple[int, int]]:
        """The repeat and fold index of each split that has test scans."""
        return list(product(range(self.repeat_count), range(self.fold_count)))

    @cached_property
    def test_masks(self) -> BoolArray:
        """Shape (split_count, scan_count)."""
        folds = self.test_fold_indices
        return np.array([folds[repeat] == fold for repeat, fold in self.repeat_fold_pairs])

    @cached_property
    def training_masks(self) -> BoolArray:
        """Shape (split_count + 1, scan_count); the last row is the full-data split."""
        return np.vstack([~self.test_masks, np.ones(len(self.subject_ids), bool)])

    @property
    def full_data_split_index(self) -> int:
        return len(self.repeat_fold_pairs)


@dataclass(frozen=True)
class CovariateTerms(ArrayRecord):
    """The covariates that the evaluation adjusts for, in the row order of the full-cohort splits.

    Attributes
    ----------
    terms : shape (scan_count, term_count)
        A column for each number, with NaN where it is missing, and a 0/1 column for each level.
        A scan without a level is 0 in all columns of that covariate.
    names : shape (term_count,)
        The covariate of each term.
    is_baseline : shape (term_count,)
        Whether the term belongs to added value's baseline model.
    """

    terms: FloatArray
    names: StrArray
    is_baseline: BoolArray

    def select_scans(self, mask: BoolArray) -> Self:
        """Return the rows in `mask`, of shape (scan_count,)."""
        return replace(self, terms=self.terms[mask])


def compute_balanced_weights(labels: IntArray) -> FloatArray:
    """Return sample weights of mean 1 that give each class the same total."""
    counts = np.bincount(labels)
    return len(labels) / (len(counts) * counts[labels])


def compute_matching_weights(splits: OuterSplits, mask: BoolArray) -> FloatArray:
    """Weight the scans in `mask` so that their classes match in the confounds and sites.

    These are overlap weights, fitted on those scans only and scaled to a mean of 1 in each class.
    As the overlap vanishes they are mixed with unit weights, so they are always usable.

    Returns
    -------
    FloatArray of shape (scan_count,)
        0 outside `mask`. Inside it, 1 if `splits` has neither confounds nor sites.
    """
    weights = mask.astype(np.float64)
    if not splits.has_adjustment:
        return weights
    labels = splits.labels[mask]
    overlap_weights = compute_overlap_weights(splits.build_adjustment_terms(mask), labels)
    sizes = compute_effective_sizes(overlap_weights, labels, splits.subject_indices[mask])
    fraction = min(1, sizes.min() / _MIN_EFFECTIVE_CLASS_SIZE)
    class_means = np.bincount(labels, overlap_weights) / np.bincount(labels)
    weights[mask] = fraction * overlap_weights / class_means[labels] + (1 - fraction)
    return weights


@dataclass(frozen=True)
class InnerSplits(ArrayRecord):
    """The *tuning sets* of one protocol and balancing, and their inner folds.

    Models are selected, tuned and calibrated on a tuning set. Under `nested`, each outer split
    has its own: its training scans. Under `paper`, all splits share one that holds every scan.

    Attributes
    ----------
    tuning_index_by_split : shape (split_count,)
    split_index_by_tuning : shape (tuning_count,)
        The split whose training scans form each tuning set.
    inner_fold_indices : shape (tuning_count, scan_count)
        The inner fold that holds the scan out, or `NO_INNER_FOLD` outside the tuning set. It
        does not depend on the balancing, so all balancings share the masks of the screens.
    fit_mask : shape (tuning_count, scan_count)
        The scans that models are fitted on: the tuning set, less those that undersampling removed.
    matching_weights : shape (tuning_count, scan_count)
        From `compute_matching_weights`, so that no score rewards a confound or site. Under
        `paper`, all are 1.
    is_nested : shape ()
        False under `paper`.
    has_fit_weights, has_score_weights : shape ()
        Whether classes are weighted equally in fitting, and in calibration and the tuning loss.
    seed : shape ()
    """

    tuning_index_by_split: IntArray
    split_index_by_tuning: IntArray
    inner_fold_indices: IntArray
    fit_mask: BoolArray
    matching_weights: FloatArray
    is_nested: BoolArray
    has_fit_weights: BoolArray
    has_score_weights: BoolArray
    seed: IntArray

    @classmethod
    def from_outer_splits(
        cls,
        splits: OuterSplits,
        protocol: str,
        balancing: str,
        inner_fold_count: int,
        seed: int,
        fit_mask: BoolArray | None = None,
        is_final: bool = False,
    ) -> Self:
        """Draw the inner folds of every tuning set.

        `fit_mask`, of shape (tuning_count, scan_count), marks the scans that undersampling kept.
        With `is_final`, the only tuning set is the full-data split, as final models need.
        """
        is_nested = protocol != "paper"
        if is_final or not is_nested:
            tuning_indices = np.zeros(splits.full_data_split_index, np.int64)
            split_indices = np.array([splits.full_data_split_index])
        else:
            tuning_indices = split_indices = np.arange(splits.full_data_split_index)
        tuning_masks = splits.training_masks[split_indices]
        fit_mask = tuning_masks if fit_mask is None else fit_mask
        fold_indices = np.full(tuning_masks.shape, NO_INNER_FOLD, np.int16)
        for index, split_index in enumerate(split_indices.tolist()):
            mask = tuning_masks[index]
            key = splits.get_stream_key(RandomStream.INNER_FOLDS, split_index)
            fold_indices[index, mask] = assign_folds(
                splits.subject_indices[mask],
                splits.fold_strata[mask],
                inner_fold_count,
                np.random.default_rng([seed, *key]),
            )
        matching_weights = [
            compute_matching_weights(splits, mask) if is_nested else np.ones(len(mask))
            for mask in tuning_masks
        ]
        return cls(
            tuning_indices,
            split_indices,
            fold_indices,
            fit_mask,
            np.array(matching_weights),
            is_nested=np.array(is_nested),
            has_fit_weights=np.array(balancing == "weights"),
            has_score_weights=np.array(balancing != "none"),
            seed=np.array(seed),
        )

    @property
    def tuning_count(self) -> int:
        return len(self.split_index_by_tuning)

    def get_tuning_mask(self, tuning_index: int) -> BoolArray:
        """Return the scans of a tuning set, as a mask of shape (scan_count,)."""
        return self.inner_fold_indices[tuning_index] != NO_INNER_FOLD

    def get_tuning_index(self, split_index: int) -> int:
        """Return a split's tuning set. The full-data split has one only under `paper`."""
        by_split = self.tuning_index_by_split
        return int(by_split[split_index]) if split_index < len(by_split) else 0

    def list_split_indices(self, tuning_index: int) -> list[int]:
        """Return the outer splits that use a tuning set."""
        return np.flatnonzero(self.tuning_index_by_split == tuning_index).tolist()

    def compute_score_weights(self, labels: IntArray, tuning_index: int) -> FloatArray:
        """Return the sample weights for calibration, the tuning loss and the combiners.

        `labels` and the result have shape (scan_count,). Outside the tuning set, the weight is 0.
        """
        mask, weights = (
            self.get_tuning_mask(tuning_index),
            self.matching_weights[tuning_index].copy(),
        )
        if self.has_score_weights:
            weights[mask] *= compute_balanced_weights(labels[mask])
        return weights

    def make_inner_requests(self, splits: OuterSplits, tuning_index: int) -> list[FitRequest]:
        """Return one request for each inner fold of a tuning set."""
        folds = self.inner_fold_indices[tuning_index]
        split_index = self.split_index_by_tuning[tuning_index]
        key = splits.get_stream_key(RandomStream.INNER_FITS, split_index)
        return [
            self._make_request(
                splits,
                self._get_inner_fit_mask(splits, tuning_index, fold),
                folds == fold,
                [*key, fold],
            )
            for fold in range(folds.max() + 1)
        ]

    def make_selection_request(self, splits: OuterSplits, tuning_index: int) -> FitRequest:
        """Return the request of a feature selector. Its test scans are the whole tuning set."""
        split_index = self.split_index_by_tuning[tuning_index]
        key = splits.get_stream_key(RandomStream.SELECTION_FITS, split_index)
        tuning_mask = self.get_tuning_mask(tuning_index)
        return self._make_request(splits, self.fit_mask[tuning_index], tuning_mask, key)

    def make_inner_selection_requests(
        self, splits: OuterSplits, tuning_index: int
    ) -> list[FitRequest]:
        """Return `make_selection_request` of the tuning set without each inner fold in turn."""
        tuning_indices = np.flatnonzero(self.get_tuning_mask(tuning_index))
        return [
            replace(request, test_indices=np.setdiff1d(tuning_indices, request.test_indices))
            for request in self.make_inner_requests(splits, tuning_index)
        ]

    def make_refit_request(self, splits: OuterSplits, split_index: int) -> FitRequest:
        """Return the request that trains on an outer split and predicts its test scans."""
        training_mask = splits.training_masks[split_index]
        fit_mask = training_mask & self.fit_mask[self.get_tuning_index(split_index)]
        key = splits.get_stream_key(RandomStream.REFITS, split_index)
        return self._make_request(splits, fit_mask, ~training_mask, key)

    def _get_inner_fit_mask(self, splits: OuterSplits, tuning_index: int, fold: int) -> BoolArray:
        """Return an inner fit's scans, with those removed if their class would be absent."""
        mask = self.get_tuning_mask(tuning_index) & (self.inner_fold_indices[tuning_index] != fold)
        fit_mask = mask & self.fit_mask[tuning_index]
        if np.array_equal(fit_mask, mask):
            return mask
        return fit_mask | (mask & ~np.isin(splits.labels, splits.labels[fit_mask]))

    def _make_request(
        self, splits: OuterSplits, fit_mask: BoolArray, test_mask: BoolArray, key: list[int]
    ) -> FitRequest:
        labels = splits.labels[fit_mask]
        weights = compute_balanced_weights(labels) if self.has_fit_weights else np.ones(len(labels))
        seed = int(np.random.SeedSequence([int(self.seed), *key]).generate_state(1)[0])
        return FitRequest(
            np.flatnonzero(fit_mask), labels, weights, np.flatnonzero(test_mask), seed
        )
