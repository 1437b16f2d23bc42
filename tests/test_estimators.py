import numpy as np
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from brainvote.estimators import ForestClassifier, GramSVC, SpanMLPClassifier


@parametrize_with_checks([ForestClassifier(20), GramSVC(), SpanMLPClassifier()])
def test_classifier_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (ForestClassifier(0), "n_estimators"),
        (ForestClassifier(class_weight={0: 0, 1: 1}), "weights"),
        (GramSVC(C=0), "C"),
        (GramSVC(kernel="linear"), "kernel"),
        (SpanMLPClassifier(activation="logistic"), "activation"),
    ],
)
def test_invalid_parameter_is_named_in_error(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(np.eye(4), [0, 1, 0, 1])
