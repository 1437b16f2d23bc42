"""Classification with more than two classes."""

import numpy as np
import pytest
from sklearn import metrics

from brainvote.evaluation.bias_correction import estimate_bias_corrected_scores
from brainvote.evaluation.statistics import compute_fold_scores
from brainvote.features.ttest import select_voxels_by_ttest
from brainvote.tasks.classification import couple_pairwise_logits, list_class_pairs
from brainvote.tasks.metrics import METRIC_NAMES, compute_weighted_aucs
from studies import (
    cross_validate_ensemble,
    make_inner_splits,
    make_pool,
    make_splits,
    stack_binary_probabilities,
)

LABELS = np.repeat([0, 1, 2], [36, 24, 15])


def test_coupling_recovers_probabilities_from_consistent_odds():
    expected = np.random.default_rng(0).dirichlet(np.ones(4), 10)
    log_odds = np.array([np.log(expected[:, j] / expected[:, i]) for i, j in list_class_pairs(4)])
    np.testing.assert_allclose(couple_pairwise_logits(log_odds), expected)


def test_macro_metrics_match_scikit_learn():
    splits = make_splits(LABELS, fold_count=3)
    probabilities = np.random.default_rng(0).dirichlet(np.ones(3), (1, 1, 75))
    for scores, test_mask in zip(
        compute_fold_scores(probabilities, splits)[:, 0].T, splits.test_masks, strict=True
    ):
        true_labels, fold_probabilities = LABELS[test_mask], probabilities[0, 0, test_mask]
        predicted = fold_probabilities.argmax(axis=1)
        expected_scores = {
            "accuracy": metrics.accuracy_score(true_labels, predicted),
            "precision": metrics.precision_score(true_labels, predicted, average="macro"),
            "recall": metrics.recall_score(true_labels, predicted, average="macro"),
            "specificity": np.mean(
                [
                    metrics.recall_score(true_labels != label, predicted != label)
                    for label in range(3)
                ]
            ),
            "balanced_accuracy": metrics.balanced_accuracy_score(true_labels, predicted),
            "auc": metrics.roc_auc_score(true_labels, fold_probabilities, multi_class="ovr"),
        }
        assert dict(zip(METRIC_NAMES, scores, strict=True)) == pytest.approx(expected_scores)
    weights = np.random.default_rng(1).integers(0, 4, (1, 75)).astype(float)
    expected = metrics.roc_auc_score(
        LABELS, probabilities[0, 0], multi_class="ovr", sample_weight=weights[0]
    )
    assert compute_weighted_aucs(probabilities, LABELS, weights)[0, 0] == pytest.approx(expected)


@pytest.mark.parametrize("balancing", ["none", "iht", "weights"])
def test_intermediate_class_is_predicted(balancing):
    rng = np.random.default_rng(0)
    groups = {name: rng.normal(size=(75, 20)) + 1.2 * LABELS[:, None] for name in "AB"}
    splits = make_splits(LABELS, fold_count=3)
    for name, probabilities in cross_validate_ensemble(groups, splits, balancing=balancing).items():
        np.testing.assert_allclose(probabilities.sum(axis=-1), 1)
        recalls = metrics.recall_score(LABELS, probabilities[0].argmax(axis=1), average=None)
        assert recalls[1] > 0.7, name
        assert recalls.mean() > 0.8, name
    if balancing == "iht":
        fit_mask = make_inner_splits(make_pool(groups, splits), splits, balancing="iht").fit_mask
        assert [np.bincount(LABELS[row]).tolist() for row in fit_mask] == [[10] * 3] * 3


def test_t_test_selects_differences_between_any_two_classes():
    values = np.random.default_rng(0).normal(size=(75, 50)).astype(np.float32)
    values[LABELS == 1, 7] += 3
    values[LABELS == 2, 30] -= 3
    (is_selected,) = select_voxels_by_ttest(
        values, np.arange(75), LABELS, np.ones((1, 75), bool), 2
    )
    assert np.flatnonzero(is_selected).tolist() == [7, 30]


def test_perfect_classification_has_interval_that_narrows_with_cohort_size():
    def compute_lower_limit(subject_count):
        labels = np.arange(subject_count) % 2
        probabilities = stack_binary_probabilities(0.2 + 0.6 * labels)[None, None]
        return estimate_bias_corrected_scores(probabilities, make_splits(labels), 0)["auc"][1]

    assert 0.7 < compute_lower_limit(20) < 0.85 < compute_lower_limit(200) < 1
