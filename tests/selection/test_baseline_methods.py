"""The baseline methods of the selection study, against their scikit-learn pipelines."""

from itertools import combinations

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import RFE
from sklearn.impute import SimpleImputer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from brainvote.experiment.execution import _preprocess_features, select_pipeline_features
from brainvote.experiment.presets import build_selection
from brainvote.models.neighbors import NEIGHBOR_COUNTS, compute_neighbor_votes
from brainvote.models.registry import MODELS
from brainvote.preprocessing.pca import compute_principal_components
from brainvote.selection.pool import FeaturePool
from brainvote.splits import InnerSplits
from brainvote.tasks.base import FitRequest
from studies import make_splits


class FirstSplit:
    """The first of two splits, with unequal scales, correlated features and missing values."""

    def __init__(self, feature_count, balancing="none"):
        rng = np.random.default_rng(feature_count)
        labels = (np.arange(160) % 3 == 0).astype(int)
        values = rng.normal(size=(160, 5)) @ rng.normal(size=(5, feature_count))
        values += rng.normal(size=(160, feature_count)) + labels[:, None] * rng.normal(
            size=feature_count
        )
        values = (values * rng.uniform(0.1, 50, feature_count)).astype(np.float32)
        values[rng.random(values.shape) < 0.03] = np.nan
        self.splits = make_splits(labels, fold_count=2)
        self.inner_splits = InnerSplits.from_outer_splits(self.splits, "nested", balancing, 3, 0)
        names = np.arange(feature_count).astype(str)
        self.pool = FeaturePool(
            np.full(feature_count, "A"), names, values, np.ones((4, 1, feature_count), bool)
        )
        self.request = self.inner_splits.make_refit_request(self.splits, 0)
        scaler = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
        self.training_values = scaler.fit_transform(
            values[self.request.training_indices].astype(float)
        )
        self.test_values = scaler.transform(values[self.request.test_indices].astype(float))
        self.class_weight = "balanced" if balancing == "weights" else None

    def predict_raw_outputs(self, method_name, candidates):
        """Return the uncalibrated test outputs of a method, one row for each candidate."""
        [pipeline] = build_selection(["A"], [method_name], {}, {}).pipelines
        columns = None
        if pipeline.selector_name:
            subsets = select_pipeline_features(pipeline, self.pool, self.splits, self.inner_splits)
            columns = subsets.get_subset(0, 0)
        features = _preprocess_features(pipeline, self.pool, columns, self.splits)
        family = MODELS[pipeline.model_name].load_class()(features)
        return family.predict_candidates(0, candidates, [self.request])[0]

    def predict_reference_votes(self, *steps):
        model = make_pipeline(*steps).fit(self.training_values, self.request.labels)
        return 2 * model.predict_proba(self.test_values)[:, 1] - 1


@pytest.mark.parametrize("balancing", ["none", "weights"])
def test_svm_matches_scikit_learn(balancing):
    split = FirstSplit(25, balancing)
    reference = SVC(C=10, gamma=1 / 25, class_weight=split.class_weight, tol=1e-7)
    expected = reference.fit(split.training_values, split.request.labels).decision_function(
        split.test_values
    )
    (actual,) = split.predict_raw_outputs("svm", [{"kernel": "rbf", "gamma": 1, "C": 10}])
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("feature_count", [25, 120])
def test_knn_after_rfe_and_pca_matches_scikit_learn(feature_count):
    split = FirstSplit(feature_count)
    reference = SVC(kernel="linear", C=1 / feature_count, tol=1e-7)
    expected = [
        split.predict_reference_votes(
            RFE(reference, step=0.1), PCA(0.95), KNeighborsClassifier(count)
        )
        for count in NEIGHBOR_COUNTS
    ]
    actual = split.predict_raw_outputs(
        "knn-rfe-pca", [{"neighbours": count} for count in NEIGHBOR_COUNTS]
    )
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("method_name", ["all-features", "pca"])
def test_forests_match_scikit_learn_within_seed_variation(method_name):
    split = FirstSplit(25)
    steps = [PCA(0.95)] if method_name == "pca" else []
    expected = [
        split.predict_reference_votes(*steps, RandomForestClassifier(random_state=seed))
        for seed in range(3)
    ]
    (actual,) = split.predict_raw_outputs(method_name, [{"trees": 500}])
    seed_difference = np.mean(
        [np.abs(first - second).mean() for first, second in combinations(expected, 2)]
    )
    assert np.abs(actual - expected).mean() < seed_difference


@pytest.mark.parametrize("feature_count", [1, 25, 120])
def test_principal_components_match_scikit_learn(feature_count):
    split = FirstSplit(feature_count)
    values = np.vstack([split.training_values, split.test_values]) + 3
    expected = PCA(0.95).fit(values[:50]).transform(values)
    actual = compute_principal_components(values @ values.T, np.arange(50))
    np.testing.assert_allclose(actual * np.sign(actual[0] * expected[0]), expected, atol=1e-4)


def test_neighbor_votes_use_weights_and_at_most_all_training_scans():
    points = np.array([[0.0], [1], [2], [9], [0.1]])
    request = FitRequest(
        np.arange(4), np.array([0, 1, 0, 0]), np.array([1, 3, 1, 1]), np.array([4]), 0
    )
    assert compute_neighbor_votes(points, request, [1, 3, 15])[:, 0] == pytest.approx([-1, 0.2, 0])
