"""Neither the label nor the data of a test subject may affect the model that scores them."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from studies import cross_validate_ensemble, make_splits, with_covariates

BALANCINGS = ["none", "iht", "weights"]


@pytest.fixture
def cohort():
    """Imbalanced classes, two scans per subject, NaN, ties, and a feature of one subject only."""
    rng = np.random.default_rng(0)
    subject_indices = np.repeat(np.arange(24), 2)
    labels = (subject_indices % 3 == 0).astype(int)
    groups = {name: rng.normal(size=(48, 70)) + 0.4 * labels[:, None] for name in "AB"}
    groups["A"][rng.random((48, 70)) < 0.1] = np.nan
    groups["B"] = groups["B"].round(1)
    groups["B"][2:, 0] = np.nan
    return groups, make_splits(labels, subject_indices, fold_count=3)


@pytest.mark.parametrize("balancing", BALANCINGS)
def test_held_out_labels_do_not_affect_their_fold(cohort, balancing):
    groups, splits = cohort
    test_mask = splits.test_masks[0]
    before = cross_validate_ensemble(groups, splits, balancing=balancing)
    one_subject_mask = splits.subject_indices == splits.subject_indices[test_mask][0]
    for flip_mask in (one_subject_mask, test_mask):
        relabeled = replace(splits, labels=splits.labels ^ flip_mask)
        after = cross_validate_ensemble(groups, relabeled, balancing=balancing)
        for name in before:
            np.testing.assert_array_equal(
                after[name][0, test_mask], before[name][0, test_mask], name
            )
            assert (after[name][0, ~test_mask] != before[name][0, ~test_mask]).any()


@pytest.mark.parametrize("balancing", BALANCINGS)
def test_other_test_subjects_do_not_affect_prediction(cohort, balancing):
    groups, splits = cohort
    before = cross_validate_ensemble(groups, splits, balancing=balancing)
    observed_mask = splits.subject_indices == splits.subject_indices[splits.test_masks[0]][-1]
    other_test_mask = splits.test_masks[0] & ~observed_mask
    rng = np.random.default_rng(1)
    for values in groups.values():
        values[other_test_mask] = rng.choice(
            [np.nan, -40, 0.1, 0.25, 1000], (other_test_mask.sum(), 70)
        )
    after = cross_validate_ensemble(groups, splits, balancing=balancing)
    for name in before:
        np.testing.assert_array_equal(
            after[name][0, observed_mask], before[name][0, observed_mask], name
        )
        assert (after[name][0, other_test_mask] != before[name][0, other_test_mask]).any()


@pytest.mark.parametrize(
    ("balancing", "is_harmonized"), [("iht", False), ("iht", True), ("weights", True)]
)
def test_other_test_subjects_do_not_affect_adjusted_prediction(cohort, balancing, is_harmonized):
    """Their labels, confounds and sites would all change the matching weights."""
    groups, splits = cohort
    ages = np.random.default_rng(1).normal(70, 8, 48)
    sites = splits.subject_indices % 2 if is_harmonized else splits.site_indices
    before = cross_validate_ensemble(
        groups, with_covariates(splits, ages, sites), balancing=balancing
    )
    observed_mask = splits.subject_indices == splits.subject_indices[splits.test_masks[0]][-1]
    other_test_mask = splits.test_masks[0] & ~observed_mask
    for values in groups.values():
        values[other_test_mask] += 50
    changed = with_covariates(
        splits, ages + 30 * other_test_mask, np.where(other_test_mask, sites.max(), sites)
    )
    changed = replace(changed, labels=splits.labels ^ splits.test_masks[0])
    after = cross_validate_ensemble(groups, changed, balancing=balancing)
    for name in before:
        np.testing.assert_array_equal(
            after[name][0, observed_mask], before[name][0, observed_mask], name
        )
        assert (after[name][0, other_test_mask] != before[name][0, other_test_mask]).any()


def test_paper_protocol_leaks_test_labels(cohort):
    groups, splits = cohort
    test_mask = splits.test_masks[0]
    before = cross_validate_ensemble(groups, splits, "paper")
    after = cross_validate_ensemble(
        groups, replace(splits, labels=splits.labels ^ test_mask), "paper"
    )
    assert (after["2-1"][0, test_mask] != before["2-1"][0, test_mask]).all()


def compute_noise_auc(seed, balancing, is_grouped):
    rng = np.random.default_rng(seed)
    subject_indices = np.repeat(np.arange(40), 2)
    labels = rng.permutation(np.arange(40) < 16)[subject_indices].astype(int)
    groups = {
        name: rng.normal(size=(40, 60))[subject_indices] + 0.01 * rng.normal(size=(80, 60))
        for name in "AB"
    }
    splits = make_splits(labels, subject_indices if is_grouped else None)
    probabilities = cross_validate_ensemble(groups, splits, balancing=balancing)
    return np.mean(
        [
            roc_auc_score(labels[mask], probabilities[label][0, mask])
            for mask in splits.test_masks
            for label in ("2-1", "3-1", "4-2")
        ]
    )


@pytest.mark.parametrize("balancing", BALANCINGS)
def test_random_labels_with_duplicate_scans_give_chance(balancing):
    aucs = [compute_noise_auc(seed, balancing, is_grouped=True) for seed in range(12)]
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.07)


def test_duplicate_scans_leak_without_grouping_by_subject():
    assert compute_noise_auc(0, "none", is_grouped=False) > 0.85
