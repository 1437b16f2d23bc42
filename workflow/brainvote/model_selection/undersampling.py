"""Instance hardness threshold (IHT) undersampling (Smith, Martinez and Giraud-Carrier 2014)."""

from dataclasses import dataclass

import numpy as np

from brainvote.dataset.stratification import compute_majority_labels, compute_min_class_size
from brainvote.models.forest import ForestFamily
from brainvote.preprocessing.features import PreprocessedFeatures
from brainvote.splits import InnerSplits, OuterSplits, RandomStream, assign_folds
from brainvote.tasks.base import FitRequest
from brainvote.tasks.classification import list_class_pairs, make_pair_request
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

_HARDNESS_TREE_COUNT = 100


@dataclass(frozen=True)
class TuningSettings:
    """How tuning sets are balanced and split into inner folds."""

    balancing: str
    inner_fold_count: int
    seed: int

    def make_inner_splits(
        self, values: FloatArray, splits: OuterSplits, is_final: bool = False
    ) -> InnerSplits:
        """Balance the training scans of each split, and draw their inner folds.

        Parameters
        ----------
        values : shape (scan_count, feature_count)
            The features of all groups of the study, from which IHT estimates hardness.
        is_final
            Whether to tune on the full-data split, as final models do, or on every other split.
        """
        fit_mask = None
        if self.balancing == "iht":
            last_index = splits.full_data_split_index
            forest = ForestFamily(PreprocessedFeatures(values, splits))
            fit_mask = np.array(
                [
                    undersample_split(forest, splits, index, self.inner_fold_count, self.seed)
                    for index in ([last_index] if is_final else range(last_index))
                ]
            )
        return InnerSplits.from_outer_splits(
            splits, "nested", self.balancing, self.inner_fold_count, self.seed, fit_mask, is_final
        )


def undersample_split(
    forest: ForestFamily, splits: OuterSplits, split_index: int, inner_fold_count: int, seed: int
) -> BoolArray:
    """Remove the hardest training scans of a split's larger classes until all classes are equal.

    Returns
    -------
    BoolArray of shape (scan_count,)
        The training scans that remain.
    """
    fit_mask = splits.training_masks[split_index].copy()
    indices = np.flatnonzero(fit_mask)
    subjects, labels = splits.subject_indices[indices], splits.labels[indices]
    if not np.ptp(np.bincount(labels)):
        return fit_mask
    rng = np.random.default_rng([seed, *splits.get_stream_key(RandomStream.HARDNESS, split_index)])
    folds = assign_folds(subjects, compute_majority_labels(subjects, labels), inner_fold_count, rng)
    test_masks = [folds == fold for fold in range(inner_fold_count)]
    requests = [
        FitRequest(
            indices[~mask],
            labels[~mask],
            np.ones((~mask).sum()),
            indices[mask],
            int(rng.integers(2**32)),
        )
        for mask in test_masks
    ]
    margins = np.zeros(len(indices))
    for pair in list_class_pairs(splits.class_count):
        signs = (labels == pair[1]).astype(int) - (labels == pair[0])
        pair_requests = [make_pair_request(request, pair) for request in requests]
        outputs = forest.predict_candidates(
            split_index, [{"trees": _HARDNESS_TREE_COUNT}], pair_requests
        )
        for mask, (votes,) in zip(test_masks, outputs, strict=True):
            margins[mask] += votes * signs[mask]
    min_subject_count = compute_min_class_size(splits.fold_count, inner_fold_count)
    fit_mask[indices] = select_by_margin(margins, subjects, labels, min_subject_count, rng)
    return fit_mask


def select_by_margin(
    margins: FloatArray,
    subject_indices: IntArray,
    labels: IntArray,
    min_subject_count: int,
    rng: np.random.Generator,
) -> BoolArray:
    """Keep the smallest class, and as many scans of each other class, by descending margin.

    Parameters
    ----------
    margins, subject_indices, labels : shape (scan_count,)
    min_subject_count
        The kept scans of a class come from at least this many subjects, so that folds can be
        drawn even if the largest margins are all visits of a few subjects.
    rng
        Breaks ties.
    """
    counts = np.bincount(labels)
    majority_labels = compute_majority_labels(subject_indices, labels)
    ranking = np.lexsort((rng.permutation(len(margins)), -margins))
    is_kept = np.zeros(len(margins), bool)
    for label in range(len(counts)):
        order = ranking[labels[ranking] == label]
        eligible = order[majority_labels[order] == label]
        first_positions = np.sort(np.unique(subject_indices[eligible], return_index=True)[1])
        is_required = np.isin(order, eligible[first_positions[:min_subject_count]])
        is_kept[order[np.argsort(~is_required, kind="stable")][: counts.min()]] = True
    return is_kept
