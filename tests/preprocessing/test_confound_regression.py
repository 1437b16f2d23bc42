"""Removal of confounds and sites, against scikit-learn and on simulated cohorts."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score

from brainvote.dataset.stratification import NO_SITE, assign_site_folds
from brainvote.preprocessing.confound_regression import ConfoundRegressor, residualize_gram_matrix
from brainvote.splits import compute_matching_weights
from studies import (
    SMALL_GRIDS,
    compute_mean_scores,
    cross_validate_ensemble,
    make_splits,
    with_covariates,
)

PIPELINE_NAMES = ["A svm", "A forest", "A mlp"]


def test_regression_and_residualized_gram_match_scikit_learn():
    rng = np.random.default_rng(0)
    sex = np.eye(2)[rng.integers(2, size=50)]
    confounds = np.column_stack([rng.normal(70, 8, 50), sex, rng.normal(1500, 150, 50)])
    values = rng.normal(size=(50, 30)) + confounds @ rng.normal(0, 0.01, (4, 30))
    training_indices, sites = np.arange(35), np.full(50, NO_SITE)
    expected = values - LinearRegression().fit(confounds[:35], values[:35]).predict(confounds)
    regressor = ConfoundRegressor.fit(values[:35], confounds[:35], sites[:35])
    np.testing.assert_allclose(regressor.apply(values, confounds, sites), expected, atol=1e-8)
    gram = residualize_gram_matrix(values @ values.T, confounds, sites, training_indices)
    np.testing.assert_allclose(gram, expected @ expected.T, atol=1e-6)


@pytest.mark.parametrize("term_count", [0, 1])
def test_site_removal_matches_scikit_learn_for_sites_of_any_size(term_count):
    rng = np.random.default_rng(0)
    sites = np.append(np.repeat([0, 2, 3, 5], [30, 20, 2, 1]), [0, 2, 3, 5])
    ages, training = rng.normal(size=(57, term_count)), np.arange(53)
    values = rng.normal(size=(57, 40)) + rng.normal(1, 1, (6, 40))[sites]
    values += ages @ rng.normal(size=(term_count, 40))
    design = np.hstack([ages, np.eye(6)[sites]])
    expected = values - LinearRegression().fit(design[training], values[training]).predict(design)
    regressor = ConfoundRegressor.fit(values[training], ages[training], sites[training])
    np.testing.assert_allclose(regressor.apply(values, ages, sites), expected, atol=1e-8)
    gram = residualize_gram_matrix(values @ values.T, ages, sites, training)
    np.testing.assert_allclose(gram, expected @ expected.T, atol=1e-6)


def test_site_absent_from_training_loses_grand_mean():
    sites, confounds = np.repeat([0, 2, 1], [14, 6, 10]), np.empty((30, 0))
    values = np.random.default_rng(0).normal(size=(30, 20)) + 5 * sites[:, None]
    regressor = ConfoundRegressor.fit(values[:20], confounds[:20], sites[:20])
    actual = regressor.apply(values, confounds, sites)
    np.testing.assert_allclose(actual[20:], values[20:] - values[:20].mean(axis=0))
    assert abs(actual[:14].mean() - actual[14:20].mean()) < 1e-8
    gram = residualize_gram_matrix(values @ values.T, confounds, sites, np.arange(20))
    np.testing.assert_allclose(gram, actual @ actual.T, atol=1e-6)


@pytest.mark.parametrize("site_count", [12, 30])
def test_class_matched_sites_give_chance(site_count):
    labels, sites, aucs = np.arange(120) % 2, np.arange(120) // (120 // site_count), []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        values = rng.normal(size=(120, 1000)) + 0.3 * rng.normal(size=(site_count, 1000))[sites]
        splits = with_covariates(make_splits(labels, fold_count=5, seed=seed), sites=sites)
        probabilities = cross_validate_ensemble(
            {"A": values}, splits, grids={"svm": SMALL_GRIDS["svm"]}
        )
        aucs.append(compute_mean_scores(probabilities["1-1"], splits)[0])
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.05)


def compute_raw_and_adjusted_scores(make_cohort):
    """Return the AUC, accuracy and matched AUC of five cohorts: shape (2, pipeline_count, 3)."""
    scores = []
    for seed in range(5):
        values, labels, covariates = make_cohort(np.random.default_rng(seed))
        splits = make_splits(labels)
        adjusted_splits = with_covariates(splits, **covariates)
        weights = compute_matching_weights(adjusted_splits, splits.training_masks[-1])
        for variant in (splits, adjusted_splits):
            result = cross_validate_ensemble({"A": values}, variant)
            scores += [
                (
                    *compute_mean_scores(result[name], splits),
                    roc_auc_score(labels, result[name][0], sample_weight=weights),
                )
                for name in PIPELINE_NAMES
            ]
    return np.reshape(scores, (5, 2, len(PIPELINE_NAMES), 3)).mean(axis=0)


def make_age_cohort(rng, effect=0.0):
    labels = np.arange(100) % 2
    ages = rng.normal(size=100) + 1.5 * labels
    values = rng.normal(size=(100, 80)) + 0.5 * ages[:, None] * rng.normal(size=80)
    return values + effect * labels[:, None] * (np.arange(80) < 10), labels, {"confounds": ages}


def make_site_cohort(rng, effect=0.0):
    sites = np.arange(120) % 3
    labels = (rng.random(120) < np.array([0.15, 0.5, 0.85])[sites]).astype(int)
    values = rng.normal(size=(120, 80)) * rng.uniform(0.7, 1.4, (3, 80))[sites]
    values += rng.normal(size=(3, 80))[sites]
    return values + effect * labels[:, None] * (np.arange(80) < 10), labels, {"sites": sites}


def make_discrete_cohort(rng):
    """Return uninformative binary features, whose ties an adjustment would order by age."""
    labels = np.arange(100) % 2
    ages = rng.normal(size=100) + 4 * labels
    return rng.integers(0, 2, (100, 12)), labels, {"confounds": ages}


@pytest.mark.parametrize("make_cohort", [make_age_cohort, make_site_cohort])
def test_adjustment_reduces_confounded_classes_to_chance(make_cohort):
    """Sites also differ in variance, which only the comparison within sites discounts."""
    raw, adjusted = compute_raw_and_adjusted_scores(make_cohort)
    assert raw[:, 0].min() > 0.72
    assert adjusted[:, 2 if make_cohort is make_site_cohort else 0] == pytest.approx(
        [0.5] * 3, abs=0.07
    )


@pytest.mark.parametrize("make_cohort", [make_age_cohort, make_site_cohort])
def test_adjustment_preserves_true_effect(make_cohort):
    _, adjusted = compute_raw_and_adjusted_scores(lambda rng: make_cohort(rng, effect=2))
    assert adjusted[:, 0].min() > 0.85
    assert adjusted[:, 1].min() > 0.75


def test_adjustment_does_not_leak_confound_through_ties():
    _, adjusted = compute_raw_and_adjusted_scores(make_discrete_cohort)
    assert adjusted[:, 0].max() < 0.58


def test_feature_equal_to_confound_gives_chance():
    labels = np.arange(60) % 2
    ages = np.random.default_rng(0).normal(size=60) + 4 * labels
    splits = with_covariates(make_splits(labels), ages)
    probabilities = cross_validate_ensemble({"A": np.column_stack([ages, 3 * ages])}, splits)
    assert compute_mean_scores(probabilities["A forest"], splits)[0] == 0.5


def test_site_folds_keep_sites_whole_and_merge_small_sites():
    sizes = [(8, 8), (1, 0), (6, 5), (0, 2), (2, 0), (1, 1)]
    sites = np.repeat(np.arange(6), np.sum(sizes, axis=1))
    labels = np.concatenate([np.repeat([0, 1], class_sizes) for class_sizes in sizes])
    fold_indices = assign_site_folds(np.arange(len(sites)).astype(str), labels, sites, 3)
    assert [sorted(set(sites[fold_indices == fold])) for fold in range(3)] == [
        [0],
        [2],
        [1, 3, 4, 5],
    ]
    assert assign_site_folds(np.arange(40).astype(str), *[np.arange(40) % 2] * 2, 3) is None
