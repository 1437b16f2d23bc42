"""Stratification of subjects by class and by site. A subject may have scans in several of each."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from brainvote.utils.typing import BoolArray, IntArray

NO_SITE = -1
_MIN_TEST_CLASS_SIZE = 2
LEAVE_SITE_OUT = "leave-site-out"


def compute_majority_labels(subject_indices: IntArray, labels: IntArray) -> IntArray:
    """Return the most frequent label of each scan's subject; a tie goes to the higher label.

    Parameters
    ----------
    subject_indices, labels : shape (scan_count,)
        Non-negative subject index and label of each scan.

    Returns
    -------
    IntArray of shape (scan_count,)
    """
    counts = np.zeros((subject_indices.max(initial=0) + 1, labels.max(initial=0) + 1), np.int64)
    np.add.at(counts, (subject_indices, labels), 1)
    return (counts.shape[1] - 1 - counts[:, ::-1].argmax(axis=1))[subject_indices]


def compute_min_class_size(folds: int, inner_folds: int) -> int:
    """Return the number of subjects that a class needs to appear in every outer and inner fold."""
    return max(folds, ceil(inner_folds * folds / (folds - 1)))


def compute_cluster_strata(cluster_indices: IntArray, subject_strata: IntArray) -> IntArray:
    """Stratify clusters by the set of strata that their subjects have.

    Mixed sets, such as discordant twins, are ordered between their members' strata. Folds that are
    assigned in this order then spread each of two classes evenly.

    Parameters
    ----------
    cluster_indices, subject_strata : shape (scan_count,)
        Non-negative cluster index of each scan, and the stratum of its subject.

    Returns
    -------
    IntArray of shape (scan_count,)
        Ordered as `subject_strata` are if no cluster is mixed.
    """
    clusters = np.unique(cluster_indices, return_inverse=True)[1]
    membership = _build_membership(clusters, subject_strata)
    mean_strata = membership @ np.arange(membership.shape[1]) / membership.sum(axis=1)
    keys = np.column_stack([mean_strata, membership])
    return np.unique(keys, axis=0, return_inverse=True)[1].ravel()[clusters]


def _build_membership(cluster_indices: IntArray, labels: IntArray) -> BoolArray:
    """Return whether each cluster has each label, in shape (cluster_count, label_count)."""
    shape = cluster_indices.max(initial=-1) + 1, labels.max(initial=0) + 1
    membership = np.zeros(shape, bool)
    membership[cluster_indices, labels] = True
    return membership


def check_fold_counts(
    subject_indices: IntArray,
    cluster_indices: IntArray,
    labels: IntArray,
    class_names: Sequence[str],
    folds: int,
    inner_folds: int,
) -> list[str]:
    """Return an error for each class with too few clusters for every outer and inner fold.

    Parameters
    ----------
    subject_indices, cluster_indices, labels : shape (scan_count,)
        Consecutive indices of each scan's subject and cluster, and its subject's majority label.
    class_names
        The name of each label.
    folds, inner_folds
        The configured numbers of folds.
    """
    first_scans = np.unique(cluster_indices, return_index=True)[1]
    order = np.argsort(compute_cluster_strata(cluster_indices, labels)[first_scans], kind="stable")
    errors = []
    min_class_size = compute_min_class_size(folds, inner_folds)
    for label, name in enumerate(class_names):
        # Folds are assigned in turn, so only consecutive clusters are sure to reach every fold.
        gaps = np.flatnonzero(~np.isin(order, cluster_indices[labels == label]))
        count = int(np.diff([-1, *gaps, len(order)]).max()) - 1
        if count >= min_class_size:
            continue
        # Fewer outer folds mean smaller training sets, so reduce them only as needed.
        feasible_folds = min(count, max(folds, 3) if count == 3 else folds)
        feasible_inner_folds = min(inner_folds, count - ceil(count / max(feasible_folds, 1)))
        hint = (
            f"The largest feasible counts are `evaluation: {{folds: {feasible_folds}, "
            f"inner_folds: {feasible_inner_folds}}}`."
            if feasible_inner_folds >= 2
            else f"These fold counts require {min_class_size} subjects; no fold counts are "
            "feasible with fewer than 3."
        )
        subject_count = len(np.unique(subject_indices[labels == label]))
        size = f"subjects ({count})"
        if subject_count > count:
            size = (
                f"independent subjects ({count} of {subject_count}, since a family or a set of "
                "near-duplicate scans counts once)"
            )
        errors.append(
            f"the class '{name}' has too few {size} for {folds} folds with {inner_folds} inner "
            f"folds. {hint}"
        )
    return errors


def assign_site_folds(
    ids: Sequence[str],
    labels: IntArray,
    sites: IntArray,
    inner_folds: int,
    cluster_ids: Sequence[str] | None = None,
) -> IntArray | None:
    """Assign scans to leave-site-out folds.

    A cluster belongs to its most frequent site. Sites with fewer than two clusters of some class
    are merged into shared folds.

    Parameters
    ----------
    ids, labels, sites : shape (scan_count,)
        Subject id, class index and site index of each scan.
    inner_folds
        Minimum number of clusters of each class in every training set.
    cluster_ids : shape (scan_count,)
        The cluster of each scan; by default its subject.

    Returns
    -------
    IntArray of shape (scan_count,), or None
        Fold index of each scan; `None` if there are fewer than two folds, or a training set is too
        small.
    """
    subject_labels = compute_majority_labels(np.unique(ids, return_inverse=True)[1], labels)
    cluster_indices = np.unique(ids if cluster_ids is None else cluster_ids, return_inverse=True)[1]
    cluster_sites = compute_majority_labels(cluster_indices, sites)
    shape = sites.max() + 1, labels.max() + 1
    site_class_sizes = count_clusters(cluster_indices, cluster_sites, subject_labels, shape)

    fold_by_site = np.zeros(len(site_class_sizes), np.int64)
    fold_class_sizes: list[IntArray] = []
    pending_sizes = np.zeros_like(site_class_sizes[0])
    for site in np.argsort(site_class_sizes.min(axis=1) < _MIN_TEST_CLASS_SIZE, kind="stable"):
        fold_by_site[site], pending_sizes = (
            len(fold_class_sizes),
            pending_sizes + site_class_sizes[site],
        )
        if pending_sizes.min() >= _MIN_TEST_CLASS_SIZE:
            fold_class_sizes.append(pending_sizes)
            pending_sizes = np.zeros_like(pending_sizes)
    if len(fold_class_sizes) < 2:
        return None
    smallest_fold = np.sum(fold_class_sizes, axis=1).argmin()
    fold_by_site[fold_by_site == len(fold_class_sizes)] = smallest_fold
    fold_class_sizes[smallest_fold] += pending_sizes
    is_feasible = has_feasible_site_folds(np.array(fold_class_sizes), inner_folds)
    return fold_by_site[cluster_sites] if is_feasible else None


def count_clusters(
    cluster_indices: IntArray, block_indices: IntArray, labels: IntArray, shape: tuple[int, int]
) -> IntArray:
    """Count the clusters of each class in each block, such as a site or a fold.

    Parameters
    ----------
    cluster_indices, block_indices, labels : shape (scan_count,)
        A cluster lies in one block, and counts once for each of its labels.
    shape
        The shape of the result: (block_count, class_count).
    """
    first_scans = np.unique([cluster_indices, labels], axis=1, return_index=True)[1]
    counts = np.zeros(shape, np.int64)
    np.add.at(counts, (block_indices[first_scans], labels[first_scans]), 1)
    return counts


def has_feasible_site_folds(cluster_counts: IntArray, inner_folds: int) -> bool:
    """Return whether each fold tests every class, and trains on `inner_folds` clusters of each.

    `cluster_counts` has shape (fold_count, class_count).
    """
    training_counts = cluster_counts.sum(axis=0) - cluster_counts
    return bool(cluster_counts.all() and training_counts.min() >= inner_folds)
