from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from brainvote.evaluation.permutations import LabelPermuter, NullDistribution
from brainvote.evaluation.scoring import Scoring
from brainvote.evaluation.statistics import compute_fold_scores, compute_permutation_p_values
from brainvote.experiment.presets import build_ensemble
from brainvote.model_selection.undersampling import TuningSettings
from studies import (
    SMALL_GRIDS,
    cross_validate_ensemble,
    make_covariates,
    make_pool,
    make_splits,
    stack_binary_probabilities,
    with_covariates,
)

SVM_GRIDS = {"svm": {"C": [1], "degree": [1], "gamma": []}}


def draw_permutations(splits, covariates, count):
    permuter = LabelPermuter.fit(splits, covariates, 0)
    return np.array([permuter.permute_labels(index).labels for index in range(count)])


@pytest.mark.parametrize("is_site_configured", [True, False])
def test_subjects_exchange_labels_within_sites_whatever_their_visit_counts(is_site_configured):
    # No two subjects of a site have the same number of visits.
    subject_indices = np.repeat(np.arange(32), 1 + np.arange(32) % 8)
    labels, sites = subject_indices % 2, subject_indices // 8
    splits, covariates = make_splits(labels, subject_indices, repeat_count=2), None
    if is_site_configured:
        splits = with_covariates(splits, sites=sites)
    else:
        covariates = make_covariates(scanner=sites.astype(str))
    permuter, moved_shares = LabelPermuter.fit(splits, covariates, 0), []
    for index in range(20):
        permuted = permuter.permute_labels(index)
        subject_labels = np.unique([subject_indices, permuted.labels], axis=1)[1]
        assert subject_labels.reshape(4, 8).sum(axis=1).tolist() == [4] * 4
        moved_shares.append(np.mean(subject_labels != np.arange(32) % 2))
        assert permuted.test_fold_indices.shape == splits.test_fold_indices.shape
        for test_mask in permuted.test_masks:
            assert not set(subject_indices[test_mask]) & set(subject_indices[~test_mask])
            assert set(permuted.labels[test_mask]) == {0, 1}
    assert np.mean(moved_shares) == pytest.approx(0.5, abs=0.06)


def test_families_move_as_one_or_exchange_labels_internally_and_converters_keep_theirs():
    # Ten concordant pairs, ten discordant pairs, and five subjects who convert.
    labels = np.concatenate([np.arange(20) // 2 % 2, np.arange(30) % 2])
    splits = make_splits(labels, np.append(np.arange(40), 40 + np.arange(10) // 2))
    splits = replace(splits, subject_indices=np.arange(50) // 2)
    permuted = draw_permutations(splits, None, 20)
    concordant, discordant, converters = np.split(permuted.reshape(20, 25, 2), [10, 20], axis=1)
    assert not np.ptp(concordant, axis=2).any() and (concordant.sum(axis=(1, 2)) == 10).all()
    assert (discordant.sum(axis=2) == 1).all()
    assert (converters == [0, 1]).all()
    assert np.ptp(permuted[:, :40], axis=0).all()


def test_permutations_follow_the_exact_conditional_distribution():
    labels, ages = np.array([0, 1, 0, 0, 1, 1]), np.array([0, 0, 0, 1, 1, 1])
    permuted = draw_permutations(make_splits(labels, fold_count=2), make_covariates(age=ages), 400)
    # The fitted odds ratio is 4, so the number of older patients follows Fisher's distribution.
    expected = 400 * stats.nchypergeom_fisher(6, 3, 3, 4).pmf(np.arange(4))
    actual = np.bincount(permuted @ ages, minlength=4)
    assert stats.chisquare(actual, expected).pvalue > 0.01


def test_permutations_keep_the_age_gap_and_break_other_associations():
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    ages, effect = rng.normal(size=(2, 200)) + 1.5 * labels
    permuted = draw_permutations(make_splits(labels), make_covariates(age=ages), 20)
    signs, observed_signs = (2 * permuted - 1) / 100, (2 * labels - 1) / 100
    assert (signs @ ages).mean() == pytest.approx(observed_signs @ ages, abs=0.1)
    assert (signs @ effect).mean() < 0.5 * observed_signs @ effect


@pytest.mark.parametrize(("mixed_count", "is_testable"), [(0, False), (4, False), (40, True)])
def test_permutation_test_that_moves_few_labels_is_untestable(mixed_count, is_testable):
    labels = np.arange(40) % 2
    splits = make_splits(labels, fold_count=2)
    sites = np.where(np.arange(40) < mixed_count, 2, labels).astype(str)
    pool = make_pool({"A": np.random.default_rng(0).normal(size=(40, 3))}, splits)
    batch = NullDistribution.from_permutations(
        build_ensemble(["A"], SVM_GRIDS),
        pool,
        Scoring(splits, make_covariates(site=sites)),
        TuningSettings("none", 2, 0),
        range(4),
    )
    assert not batch.is_testable  # Four permutations cannot reach 0.05.
    assert NullDistribution.concatenate([batch] * 5).is_testable == is_testable


def test_p_values_match_scipy_and_correct_for_maximum():
    rng = np.random.default_rng(0)
    observed, null = np.array([0.7, 0.5, 2.0]), rng.normal(0.5, 0.1, (99, 3)).round(1)
    uncorrected, corrected = compute_permutation_p_values(observed, null)
    for null_scores, p_values in ((null.T, uncorrected), ([null.max(axis=1)] * 3, corrected)):
        for value, scores, p_value in zip(observed, null_scores, p_values, strict=True):
            reference = stats.monte_carlo_test(
                [value],
                lambda size, scores=scores: scores[:, None],
                np.mean,
                n_resamples=99,
                alternative="greater",
            )
            assert p_value == pytest.approx(reference.pvalue)
    assert uncorrected[0] < corrected[0]


@pytest.mark.parametrize(("balancing", "is_harmonized"), [("iht", False), ("weights", True)])
def test_null_distribution_equals_cross_validation_of_permuted_labels(balancing, is_harmonized):
    rng = np.random.default_rng(0)
    groups = {name: rng.normal(size=(40, 50)).astype(np.float32) for name in "AB"}
    splits = make_splits((np.arange(40) < 16).astype(int))
    if is_harmonized:
        splits = with_covariates(splits, rng.normal(size=40), np.arange(40) % 2)
    experiment, settings = (
        build_ensemble(list(groups), SMALL_GRIDS),
        TuningSettings(balancing, 3, 0),
    )
    covariates = make_covariates(age=rng.normal(size=40))
    null = NullDistribution.from_permutations(
        experiment, make_pool(groups, splits), Scoring(splits, covariates), settings, [7]
    )

    permuted = LabelPermuter.fit(splits, covariates, 0).permute_labels(7)
    probabilities = cross_validate_ensemble(groups, permuted, balancing=balancing)
    expected = stack_binary_probabilities(
        [probabilities[label] for label in null.configuration_labels]
    )
    scores = compute_fold_scores(expected, permuted, Scoring(permuted, covariates).metrics)
    np.testing.assert_array_equal(null.mean_scores[0], scores.mean(axis=2))
