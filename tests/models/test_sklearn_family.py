from functools import reduce

import numpy as np
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from brainvote.models.sklearn_family import SklearnFamily
from brainvote.preprocessing.features import PreprocessedFeatures
from brainvote.splits import InnerSplits
from studies import make_splits

LABELS = (np.arange(60) % 3 == 0).astype(int)
SPLITS = make_splits(LABELS)
BALANCINGS = [("none", None), ("weights", "balanced")]


class LogisticFamily(SklearnFamily):
    estimator = LogisticRegression(tol=1e-10)


class NaiveBayesFamily(SklearnFamily):
    estimator = GaussianNB()


def make_values(seed=0):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=(60, 8)) + LABELS[:, None]) * np.geomspace(0.1, 50, 8)
    values[rng.random(values.shape) < 0.05] = np.nan
    return values


def make_request(split_index, balancing="none"):
    protocol = "paper" if split_index == SPLITS.full_data_split_index else "nested"
    inner_splits = InnerSplits.from_outer_splits(SPLITS, protocol, balancing, 3, 0)
    return inner_splits.make_refit_request(SPLITS, split_index)


def fit_reference(estimator, values, request):
    pipeline = make_pipeline(SimpleImputer(strategy="median"), StandardScaler(), estimator)
    return pipeline.fit(values[request.training_indices], request.labels)


@pytest.mark.parametrize(("balancing", "class_weight"), BALANCINGS)
def test_candidates_match_scikit_learn_decision_values(balancing, class_weight):
    values, request = make_values(), make_request(0, balancing)
    family = LogisticFamily(PreprocessedFeatures(values, SPLITS))
    [outputs] = family.predict_candidates(0, family.list_candidates({"C": [0.1, 10]}), [request])
    for cost, actual in zip([0.1, 10], outputs, strict=True):
        estimator = LogisticRegression(C=cost, class_weight=class_weight, tol=1e-10)
        expected = fit_reference(estimator, values, request).decision_function(
            values[request.test_indices]
        )
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("balancing", "class_weight"), BALANCINGS)
def test_final_steps_match_scikit_learn_on_new_scans(balancing, class_weight):
    values, new_values = make_values(), make_values(seed=1)
    request = make_request(SPLITS.full_data_split_index, balancing)
    features = PreprocessedFeatures(values, SPLITS)
    steps = LogisticFamily(features).fit_final(features, {"C": 0.1}, request)
    actual = reduce(lambda inputs, step: step.apply(inputs), steps, new_values)
    estimator = LogisticRegression(C=0.1, class_weight=class_weight, tol=1e-10)
    expected = fit_reference(estimator, values, request).decision_function(new_values)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_estimator_without_decision_function_gives_rescaled_probabilities():
    values, request = make_values(), make_request(0)
    family = NaiveBayesFamily(PreprocessedFeatures(values, SPLITS))
    [[actual]] = family.predict_candidates(0, family.list_candidates({}), [request])
    expected = fit_reference(GaussianNB(), values, request).predict_proba(
        values[request.test_indices]
    )
    np.testing.assert_allclose(actual, 2 * expected[:, 1] - 1, atol=1e-8)


def test_nonlinear_final_model_requires_export_estimator():
    features = PreprocessedFeatures(make_values(), SPLITS)
    with pytest.raises(TypeError, match="Override export_estimator in NaiveBayesFamily"):
        NaiveBayesFamily(features).fit_final(
            features, {}, make_request(SPLITS.full_data_split_index)
        )
