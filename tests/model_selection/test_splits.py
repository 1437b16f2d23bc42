import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from brainvote.dataset.stratification import compute_min_class_size
from brainvote.model_selection.undersampling import TuningSettings, select_by_margin
from brainvote.splits import InnerSplits
from studies import cross_validate_ensemble, make_inner_splits, make_pool, make_splits


@given(st.integers(2, 6), st.integers(2, 5), st.integers(0, 9), st.integers(0, 99))
def test_splits_keep_subjects_together_and_contain_both_classes(
    fold_count, inner_fold_count, extra_count, seed
):
    rng = np.random.default_rng(seed)
    min_class_size = compute_min_class_size(fold_count, inner_fold_count)
    majority_labels = np.repeat([0, 1], [min_class_size + extra_count, min_class_size])
    subject_indices = np.repeat(
        np.arange(len(majority_labels)), rng.integers(1, 4, len(majority_labels))
    )
    converters = np.flatnonzero(np.bincount(subject_indices) == 3)
    labels = np.concatenate([majority_labels[subject_indices], 1 - majority_labels[converters]])
    subject_indices = np.concatenate([subject_indices, converters])
    splits = make_splits(labels, subject_indices, fold_count, repeat_count=2, seed=seed)
    inner_splits = InnerSplits.from_outer_splits(splits, "nested", "none", inner_fold_count, seed)

    assert (splits.test_masks.sum(axis=0) == 2).all()
    for split_index, test_mask in enumerate(splits.test_masks):
        requests = inner_splits.make_inner_requests(splits, split_index)
        assert len(requests) == inner_fold_count
        assert sorted(np.concatenate([request.test_indices for request in requests])) == list(
            np.flatnonzero(~test_mask)
        )
        for request in [*requests, inner_splits.make_refit_request(splits, split_index)]:
            assert not set(subject_indices[request.training_indices]) & {
                *subject_indices[request.test_indices],
                *subject_indices[test_mask],
            }
            assert (
                set(labels[request.training_indices]) == set(labels[request.test_indices]) == {0, 1}
            )


def test_folds_are_stratified_and_differ_between_repeats():
    labels = np.repeat([0, 1], [49, 43])
    splits = make_splits(labels, fold_count=10, repeat_count=10)
    assert set(splits.test_masks @ labels) == {4, 5}
    assert set(splits.test_masks.sum(axis=1)) == {9, 10}
    assert len(np.unique(splits.test_fold_indices, axis=0)) == 10


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("majority_label", [0, 1])
def test_iht_balances_classes_exactly_when_margins_tie(seed, majority_label):
    rng = np.random.default_rng(seed)
    labels = np.repeat([majority_label, 1 - majority_label], [49, 43])
    margins = rng.integers(0, 3, 92) / 2
    is_kept = select_by_margin(margins, np.arange(92), labels, 10, rng)
    assert np.bincount(labels[is_kept]).tolist() == [43, 43]
    assert margins[~is_kept].max() <= margins[is_kept & (labels == majority_label)].min()


def test_iht_keeps_enough_subjects_for_folds():
    subject_indices = np.concatenate([np.repeat(np.arange(6), 5), np.arange(6, 11)])
    labels = (subject_indices >= 6).astype(int)
    is_kept = select_by_margin(
        -1.0 * subject_indices, subject_indices, labels, 4, np.random.default_rng(0)
    )
    assert subject_indices[is_kept & (labels == 0)].tolist() == [0, 0, 1, 2, 3]


def test_iht_removes_controls_that_resemble_patients():
    labels = np.repeat([0, 1], [24, 20])
    values = np.random.default_rng(0).normal(size=(44, 30))
    values[20:] += 3
    splits = make_splits(labels)
    pool = make_pool({"A": values}, splits)
    probabilities = cross_validate_ensemble({"A": values}, splits, balancing="iht")

    inner_splits = make_inner_splits(pool, splits, balancing="iht")
    assert np.isfinite(probabilities["1-1"]).all()
    for split_index, training_mask in enumerate(splits.training_masks[:-1]):
        assert (
            labels[inner_splits.make_refit_request(splits, split_index).training_indices].mean()
            == 0.5
        )
        assert (inner_splits.get_tuning_mask(split_index) == training_mask).all()
        assert not set(np.flatnonzero(training_mask & ~inner_splits.fit_mask[split_index])) & set(
            range(24, 44)
        )

    full_data = TuningSettings("iht", 3, 0).make_inner_splits(pool.values, splits, is_final=True)
    assert set(splits.subject_ids[~full_data.fit_mask[0]]) == set(splits.subject_ids[20:24])


def test_inner_fit_keeps_class_whose_remaining_scans_are_all_held_out():
    splits = make_splits(np.arange(48) % 2)
    folds = InnerSplits.from_outer_splits(splits, "nested", "none", 3, 0).inner_fold_indices
    fit_mask = np.where(splits.labels, folds >= 0, folds == 0)
    inner_splits = InnerSplits.from_outer_splits(splits, "nested", "iht", 3, 0, fit_mask)
    np.testing.assert_array_equal(inner_splits.inner_fold_indices, folds)
    counts = [
        np.bincount(item.labels).tolist() for item in inner_splits.make_inner_requests(splits, 0)
    ]
    assert counts == [[12, 12], [6, 12], [6, 12]]
