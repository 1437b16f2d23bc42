"""Propensities against scikit-learn, and the balance that overlap weights give."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import SplineTransformer

from brainvote.tasks.propensity import (
    build_spline_design,
    compute_effective_sizes,
    compute_overlap_weights,
    fit_propensities,
)


def simulate_covariates(class_count=2, scan_count=180, site_count=6):
    rng = np.random.default_rng(0)
    labels = np.arange(scan_count) % class_count
    age = 60 + 8 * (rng.normal(size=scan_count) + labels)
    sites = (rng.integers(site_count - 1, size=scan_count) + (labels > 0)) % site_count
    return np.column_stack([age, np.eye(site_count)[sites]]), labels


def compute_class_means(values, labels, weights):
    return [
        np.average(values[labels == label], axis=0, weights=weights[labels == label])
        for label in np.unique(labels)
    ]


@pytest.mark.parametrize(("class_count", "inverse_penalty"), [(2, 4), (3, 2)])
def test_propensities_match_scikit_learn(class_count, inverse_penalty):
    terms, labels = simulate_covariates(class_count)
    design = build_spline_design(terms)
    model = LogisticRegression(C=inverse_penalty, solver="newton-cholesky", tol=1e-12)
    expected = model.fit(design, labels).predict_proba(design)
    np.testing.assert_allclose(fit_propensities(design, labels, 0.5), expected, atol=1e-6)


def test_spline_design_spans_scikit_learns_quadratic_b_splines():
    age = simulate_covariates()[0][:, :1]
    expected = SplineTransformer(n_knots=3, degree=2, knots="quantile").fit_transform(age)
    design = np.column_stack([np.ones(len(age)), build_spline_design(age)])
    assert design.shape == expected.shape
    np.testing.assert_allclose(design @ np.linalg.lstsq(design, expected)[0], expected, atol=1e-9)


def test_overlap_weights_balance_every_column_of_the_design():
    terms, labels = simulate_covariates()
    terms[::17, 0] = np.nan
    design, weights = build_spline_design(terms), compute_overlap_weights(terms, labels)
    assert np.abs(np.diff(compute_class_means(design, labels, labels * 0 + 1), axis=0)).max() > 0.5
    np.testing.assert_allclose(*compute_class_means(design, labels, weights), atol=1e-3)
    np.testing.assert_allclose(*np.bincount(labels, weights))


def test_generalized_overlap_weights_balance_three_classes():
    terms, labels = simulate_covariates(3, scan_count=3000)
    weights = compute_overlap_weights(terms, labels)
    assert np.ptp(compute_class_means(terms[:, 0], labels, weights)) < 0.8  # 16 unweighted.


def test_extreme_value_leaves_the_other_scans_balanced():
    terms, labels = simulate_covariates()
    terms[0, 0] = 1e9
    weights = compute_overlap_weights(terms, labels)
    assert np.ptp(compute_class_means(terms[1:, 0], labels[1:], weights[1:])) < 0.5


def test_level_of_one_scan_only_removes_that_scan():
    terms, labels = simulate_covariates()
    weights = compute_overlap_weights(np.column_stack([terms, np.arange(180) == 179]), labels)
    assert weights[-1] < 0.01
    expected = compute_overlap_weights(terms[:-1], labels[:-1])
    np.testing.assert_allclose(weights[:-1], expected, atol=0.01)


@pytest.mark.parametrize("terms", [np.empty((40, 0)), np.full((40, 2), [np.nan, 7])])
def test_uninformative_terms_give_class_weights_and_the_class_sizes(terms):
    labels = (np.arange(40) < 10).astype(int)
    weights = compute_overlap_weights(terms, labels)
    np.testing.assert_allclose(weights, np.where(labels, 0.75, 0.25))
    np.testing.assert_allclose(compute_effective_sizes(weights, labels, np.arange(40)), [30, 10])
    clusters = np.arange(40) // 2
    np.testing.assert_allclose(compute_effective_sizes(weights, labels, clusters), [15, 5])


@pytest.mark.parametrize("class_count", [2, 3])
def test_classes_from_separate_sites_have_no_effective_size(class_count):
    sites = np.arange(600) % 6
    labels = sites % class_count
    weights = compute_overlap_weights(np.eye(6)[sites], labels)
    assert (weights > 0).all()
    assert compute_effective_sizes(weights, labels, np.arange(600)).max() < 1
