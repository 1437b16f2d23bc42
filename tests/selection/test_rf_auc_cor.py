"""RF-AUC-Cor against a naive reference implementation, and its scores against full forests."""

from functools import cache
from math import isqrt

import numpy as np
import pandas as pd
import pytest
from scipy.stats import pearsonr
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from brainvote.estimators import RFAUCCor
from brainvote.models import trees
from brainvote.models.forest import RandomForest, draw_bootstrap_samples
from brainvote.models.trees import compute_feature_ranks
from brainvote.selection.rf_auc_cor import (
    OutOfBagScorer,
    compute_absolute_correlations,
    interleave_features,
    run_rf_auc_cor,
)
from brainvote.tasks.base import FitRequest

K_VALUES = [0, 1, 2, 5, 30]


def make_cohort(scan_count, feature_count, effect=0.8, seed=0):
    rng = np.random.default_rng(seed)
    labels = (np.arange(scan_count) % 3 == 0).astype(int)
    values = rng.normal(size=(scan_count, feature_count)) + rng.normal(size=(scan_count, 1))
    values[:, ::3] += effect * labels[:, None]
    return (values * rng.choice([-1, 1], feature_count)).astype(np.float32), labels


def make_scorer(values, labels, tree_count=20):
    return OutOfBagScorer(
        values, labels, np.arange(len(labels)), np.ones(len(labels), bool), tree_count, 7
    )


def run_reference_selection(values, labels, compute_subset_auc, k_values):
    """Run the method naively; return the order of each K, the best K and its subset."""

    @cache
    def compute_correlation(first, second):
        return round(abs(pearsonr(*values[:, [first, second]].T.astype(float)).statistic), 10)

    def compute_rank_key(feature):
        return compute_subset_auc([feature]), abs(
            pearsonr(values[:, feature].astype(float), labels).statistic
        )

    ranking = sorted(range(values.shape[1]), key=compute_rank_key, reverse=True)
    orders, best_auc = [], -1
    for k in k_values:
        order, remaining = [], list(ranking)
        while remaining:
            top_feature = remaining.pop(0)
            order.append(top_feature)
            for _ in range(min(k, len(remaining))):
                order.append(
                    min(remaining, key=lambda feature: compute_correlation(top_feature, feature))
                )
                remaining.remove(order[-1])
        orders.append(order)
        for size in range(1, len(order) + 1):
            if (auc := compute_subset_auc(order[:size])) > best_auc:
                best_auc, best = auc, (k, order[:size])
    return orders, *best


@pytest.mark.parametrize(("scan_count", "effect"), [(60, 0.8), (45, 0), (12, 0.8), (30, 6)])
def test_order_and_subset_match_reference(scan_count, effect):
    """A duplicate feature, few scans and a large effect each cause a different kind of tie."""
    values, labels = make_cohort(scan_count, 14, effect)
    values[:, 5] = values[:, 3]
    scorer = make_scorer(values, labels)

    def compute_subset_auc(subset):
        return scorer.score_prefixes(np.sort(subset))[-1]

    orders, k, subset = run_reference_selection(values, labels, compute_subset_auc, K_VALUES)
    result = run_rf_auc_cor(scorer, K_VALUES)
    assert result.feature_orders.tolist() == orders
    assert result.prefix_scores.tolist() == [
        [compute_subset_auc(order[: index + 1]) for index in range(14)] for order in orders
    ]
    assert K_VALUES[result.best_candidate_index] == k
    assert (
        result.feature_orders[
            result.best_candidate_index, : result.subset_sizes[result.best_candidate_index]
        ].tolist()
        == subset
    )


def test_estimator_matches_reference_given_its_scores():
    values, labels = make_cohort(300, 12)
    selector = RFAUCCor(K_VALUES[::-1], random_state=0).fit(values, labels)
    scores = {frozenset([feature]): auc for feature, auc in enumerate(selector.scores_)}
    for order, aucs in zip(selector.orders_, selector.prefix_scores_, strict=True):
        scores |= {frozenset(order[: index + 1]): aucs[index] for index in range(1, 12)}
    orders, k, subset = run_reference_selection(
        values, labels, lambda subset: scores[frozenset(subset)], K_VALUES
    )
    assert selector.orders_.tolist() == orders
    assert (selector.k_, selector.subset_.tolist()) == (k, subset)
    np.testing.assert_array_equal(selector.transform(values), values[:, sorted(subset)])


def compute_full_forest_auc(values, labels, tree_count=20):
    """Return the out-of-bag AUC of fully grown trees, on the bootstraps of `make_scorer`."""
    indices = np.arange(len(labels))
    bootstrap_counts, key = draw_bootstrap_samples(
        indices, FitRequest(indices, labels, np.ones(len(indices)), indices[:0], 7), tree_count
    )
    max_features = isqrt(values.shape[1])
    nodes = trees.grow_trees(
        values,
        compute_feature_ranks(values),
        indices,
        labels,
        bootstrap_counts,
        indices[:0],
        max_features,
        key,
    )
    votes = RandomForest(nodes, bootstrap_counts).predict_out_of_bag(values, indices)
    return roc_auc_score(labels[~np.isnan(votes)], votes[~np.isnan(votes)])


@pytest.mark.parametrize(
    ("scan_count", "decimals", "tree_count"), [(70, 6, 20), (70, 0, 20), (300, 1, 20), (70, 6, 3)]
)
def test_scorer_matches_fully_grown_forests(scan_count, decimals, tree_count):
    values, labels = make_cohort(scan_count, 50)
    values = values.round(decimals)
    scorer = make_scorer(values, labels, tree_count)
    single_feature_aucs = [
        compute_full_forest_auc(values[:, [feature]].copy(), labels, tree_count)
        for feature in range(8)
    ]
    np.testing.assert_allclose(scorer.score_single_features()[:8], single_feature_aucs, atol=1e-12)
    order = np.random.default_rng(0).permutation(50)
    assert scorer.score_prefixes(order)[-1] == pytest.approx(
        compute_full_forest_auc(values, labels, tree_count), abs=1e-12
    )


def test_prefix_scores_match_scikit_learn_out_of_bag_auc():
    values, labels = make_cohort(240, 20, effect=1.2)
    order = np.array([1, 2, 0, 4, 5, 7, 8, 10, 3, 6, 9, 12])
    actual = make_scorer(values, labels, 300).score_prefixes(order)
    for size in (2, 4, 12):
        forest = RandomForestClassifier(150, oob_score=True, random_state=0)
        votes = forest.fit(values[:, order[:size]], labels).oob_decision_function_[:, 1]
        assert actual[size - 1] == pytest.approx(roc_auc_score(labels, votes), abs=0.025)
    assert actual[1] + 0.1 < actual[3] < actual[11] - 0.1


@pytest.mark.parametrize("seed", range(3))
def test_informative_features_are_selected_among_near_duplicates(seed):
    rng = np.random.default_rng(seed)
    labels = np.arange(300) % 2
    informative = rng.normal(size=(300, 3)) + labels[:, None] * [2.0, 1.6, 1.3]
    copies = informative.repeat(5, axis=1) + 0.05 * rng.normal(size=(300, 15))
    values = np.hstack([copies, rng.normal(size=(300, 25))])
    selector = RFAUCCor(random_state=seed).fit(values, labels)
    assert set(selector.orders_[0, :10]) <= set(range(15))
    assert set(selector.subset_ // 5) >= {0, 1, 2}
    assert len(selector.subset_) < 40
    # With K = 0 a near-duplicate follows the top feature; with any other K, none does.
    first_sources, second_sources = selector.orders_[:, :2].T // 5
    assert (first_sources == second_sources).tolist() == [True] + [False] * 5


@pytest.mark.parametrize("column", [0, 150, 299])
def test_auc_ties_are_broken_by_effect_size_not_column_index(column):
    labels = np.repeat([0, 1], 5)
    values = np.random.default_rng(0).random((10, 300)) + 2 * labels[:, None]
    values[:, column] += 20 * labels
    selector = RFAUCCor([0], random_state=0).fit(values, labels)
    assert (selector.scores_ == 1).all()
    assert selector.subset_.tolist() == [column]


def test_constant_feature_does_not_count_as_uncorrelated():
    values, _ = make_cohort(40, 4)
    values[:, 1] = 0.1
    order = interleave_features(np.array([0, 3, 2, 1]), compute_absolute_correlations(values), 2)
    assert order[-1] == 1


def test_selector_bootstraps_subjects_not_scans():
    rng = np.random.default_rng(0)
    subject_indices = rng.permutation(np.repeat(np.arange(80), 3))
    values = rng.normal(size=(80, 10))[subject_indices] + 0.001 * rng.normal(size=(240, 10))
    by_scan, by_subject = (
        RFAUCCor(0, random_state=0).fit(values, subject_indices % 2, groups)
        for groups in (None, subject_indices)
    )
    assert min(by_scan.scores_.mean(), by_scan.prefix_scores_[0, -1]) > 0.9
    assert by_subject.scores_.mean() == pytest.approx(0.5, abs=0.08)
    assert by_subject.prefix_scores_[0, -1] == pytest.approx(0.5, abs=0.2)


def test_undersampled_scans_are_scored_but_never_drawn():
    labels = np.arange(40) % 2
    fit_mask = np.arange(40) < 30
    # The feature equals the label inside fit_mask, and is inverted outside it.
    values = np.where(fit_mask, labels, 1 - labels).astype(np.float32)[:, None]
    scorer = OutOfBagScorer(values, labels, np.arange(40), fit_mask, 50, 0)
    assert [*scorer.score_single_features(), *scorer.score_prefixes(np.arange(1))] == [0.75, 0.75]


def test_result_is_independent_of_row_and_column_order():
    values, labels = make_cohort(50, 12)
    values[::7, 2] = np.nan
    table = pd.DataFrame(values).add_prefix("f")
    shuffled = table.sample(frac=1, random_state=0).sample(frac=1, axis=1, random_state=0)
    first = RFAUCCor(random_state=0).fit(table, labels)
    second = RFAUCCor(random_state=0).fit(shuffled, labels[shuffled.index])
    np.testing.assert_array_equal(first.prefix_scores_, second.prefix_scores_)
    assert set(first.get_feature_names_out()) == set(second.get_feature_names_out())


@parametrize_with_checks([RFAUCCor((0, 1), n_estimators=10)])
def test_selector_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("parameters", [{"k": -1}, {"k": []}, {"k": [0.5]}, {"n_estimators": 0}])
def test_invalid_parameter_is_named_in_error(parameters):
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(parameters))} "):
        RFAUCCor(**parameters).fit(np.eye(4), [0, 1, 0, 1])
