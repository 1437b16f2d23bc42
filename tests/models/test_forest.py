import subprocess
import sys
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.stats import rankdata
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.tree import DecisionTreeClassifier

from brainvote.estimators import ForestClassifier
from brainvote.models import trees
from brainvote.models.forest import grow_forest
from brainvote.models.trees import compute_feature_ranks
from brainvote.tasks.base import FitRequest


def make_cohort(scan_count, feature_count, is_rounded=False):
    rng = np.random.default_rng(feature_count)
    labels = (rng.random(scan_count) < 0.35).astype(int)
    values = rng.normal(size=(scan_count, feature_count))
    values[:, : max(1, feature_count // 10)] += 0.8 * labels[:, None]
    return (values.round() if is_rounded else values).astype(np.float32), labels


@pytest.mark.parametrize(
    ("scan_count", "feature_count", "is_rounded", "class_weight"),
    [
        (80, 3000, False, None),
        (300, 1, False, None),
        (300, 100, False, "balanced"),
        (150, 40, True, None),
    ],
)
def test_probabilities_match_scikit_learn_within_seed_variation(
    scan_count, feature_count, is_rounded, class_weight
):
    values, labels = make_cohort(scan_count + 400, feature_count, is_rounded)

    def predict_probabilities(forest, seed):
        model = forest(200, class_weight=class_weight, random_state=seed)
        return model.fit(values[:scan_count], labels[:scan_count]).predict_proba(
            values[scan_count:]
        )[:, 1]

    expected = [predict_probabilities(RandomForestClassifier, seed) for seed in range(5)]
    actual = [predict_probabilities(ForestClassifier, seed) for seed in range(5)]
    seed_differences = [
        np.abs(first - second).mean() for first, second in combinations(expected, 2)
    ]
    implementation_differences = [
        np.abs(first - second).mean() for first in actual for second in expected
    ]
    assert np.mean(implementation_differences) <= max(seed_differences)


@pytest.mark.parametrize("is_rounded", [False, True])
def test_root_split_on_all_features_matches_scikit_learn(is_rounded):
    values, labels = make_cohort(200, 70, is_rounded)
    indices = np.arange(200)
    counts = trees.draw_bootstrap_counts(np.ones(200), 20, np.uint64(1))
    nodes = trees.grow_trees(
        values,
        compute_feature_ranks(values),
        indices,
        labels,
        counts,
        indices[:0],
        70,
        np.uint64(2),
    )
    for root, weights in zip(nodes, counts, strict=False):
        stump = DecisionTreeClassifier(max_depth=1).fit(values, labels, sample_weight=weights).tree_
        assert root["feature"] == stump.feature[0]
        assert root["threshold"] == pytest.approx(stump.threshold[0], abs=1e-6)


def test_lazy_forest_matches_full_forest_with_fewer_nodes():
    values, labels = make_cohort(120, 50)
    indices, ranks = np.arange(120), compute_feature_ranks(values)
    request = FitRequest(indices[3:], labels[3:], np.ones(117), indices[:3], 7)
    lazy = grow_forest(values, ranks, indices, request, 50)
    full = grow_forest(values, ranks, indices, replace(request, test_indices=indices[:0]), 80)
    np.testing.assert_array_equal(
        lazy.predict_tree_votes(values, request.test_indices),
        full.predict_tree_votes(values, request.test_indices)[:50],
    )
    assert len(lazy.nodes) / 50 < 0.8 * len(full.nodes) / 80


def test_out_of_bag_scores_match_scikit_learn():
    values, labels = make_cohort(200, 20)
    actual, expected = (
        forest(500, oob_score=True, random_state=0).fit(values, labels)
        for forest in (ForestClassifier, RandomForestClassifier)
    )
    assert np.abs(actual.oob_decision_function_ - expected.oob_decision_function_).mean() < 0.045
    assert actual.oob_score_ == pytest.approx(expected.oob_score_, abs=0.04)


def test_subject_bootstrap_gives_chance_out_of_bag_auc_on_noise():
    rng = np.random.default_rng(0)
    subject_indices = np.repeat(np.arange(120), 3)
    values = rng.normal(size=(120, 20))[subject_indices] + 0.01 * rng.normal(size=(360, 20))

    def compute_out_of_bag_auc(groups):
        forest = ForestClassifier(oob_score=True, random_state=0).fit(
            values, subject_indices % 2, groups
        )
        return roc_auc_score(subject_indices % 2, forest.oob_decision_function_[:, 1])

    assert compute_out_of_bag_auc(None) > 0.95
    assert compute_out_of_bag_auc(subject_indices) == pytest.approx(0.5, abs=0.15)


def test_bootstrap_draws_subjects_in_proportion_to_weights():
    weights = np.array([5.0, 0.1, 1, 1, 0.4, 2.5])
    counts = trees.draw_bootstrap_counts(weights, 20_000, np.uint64(3))
    assert (counts.sum(axis=1) == 6).all()
    np.testing.assert_allclose(counts.mean(axis=0) / 6, weights / 10, atol=0.005)


def test_forest_finds_only_varying_feature_among_constants():
    values = np.zeros((40, 400))
    labels = np.arange(40) % 2
    values[:, 123] = labels
    forest = ForestClassifier(10, random_state=0).fit(values, labels)
    np.testing.assert_array_equal(forest.predict_proba(values)[:, 1], labels)


@given(
    arrays(
        np.float32,
        array_shapes(min_dims=2, max_dims=2),
        elements=st.floats(width=32, allow_nan=False),
    )
)
def test_ranks_match_scipy(values):
    np.testing.assert_array_equal(
        compute_feature_ranks(values).T, rankdata(values, "dense", axis=0) - 1
    )


def test_new_process_loads_compiled_forest_from_cache():
    script = (
        "from brainvote.estimators import ForestClassifier;"
        "from brainvote.models.trees import grow_trees;"
        "ForestClassifier(1).fit([[0], [1]], [0, 1]); print(len(grow_trees.stats.cache_misses))"
    )
    ForestClassifier(1).fit([[0], [1]], [0, 1])
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "0"
