from functools import partial

import numpy as np
import pytest
from sklearn import metrics

from brainvote.tasks.metrics import CLASSIFICATION_METRICS


def compute_reference_score(name, labels, probabilities, weights):
    """Return scikit-learn's score: of the positive class, or macro-averaged one-vs-rest."""
    class_count, predicted = probabilities.shape[1], probabilities.argmax(axis=1)
    if name in ("accuracy", "balanced_accuracy"):
        return getattr(metrics, f"{name}_score")(labels, predicted, sample_weight=weights)
    score = {
        "precision": metrics.precision_score,
        "recall": metrics.recall_score,
        "specificity": partial(metrics.recall_score, pos_label=0),
        "auc": metrics.roc_auc_score,
    }[name]
    outputs = probabilities if name == "auc" else np.eye(class_count)[predicted]
    classes = [1] if class_count == 2 else range(class_count)
    return np.mean(
        [score(labels == label, outputs[:, label], sample_weight=weights) for label in classes]
    )


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("metric", CLASSIFICATION_METRICS, ids=lambda metric: metric.name)
def test_weighted_metric_matches_scikit_learn_sample_weight(metric, class_count):
    rng = np.random.default_rng(0)
    labels = np.minimum(np.arange(60) % 4, class_count - 1)
    # Rounding creates tied probabilities.
    predictions = rng.dirichlet(np.ones(class_count), (2, 1, 60)).round(1)
    weights = np.array([rng.integers(0, 4, 60), rng.uniform(0.1, 3, 60), np.ones(60)])
    expected = [
        [compute_reference_score(metric.name, labels, probabilities, row) for row in weights]
        for (probabilities,) in predictions
    ]
    np.testing.assert_allclose(metric.compute(predictions, labels, weights), expected, rtol=1e-6)
