"""`calibrated_probability`: balanced predictions converted to the training prevalence."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import brier_score_loss, recall_score

from brainvote.evaluation.tables import build_predictions_table
from brainvote.tasks.classification import Classification
from studies import (
    cross_validate_ensemble,
    make_splits,
    require_shared_data,
    stack_binary_probabilities,
)


@pytest.mark.parametrize("class_sizes", [(60, 20), (50, 20, 10)])
def test_undo_balancing_equals_scikit_learn_with_other_priors(class_sizes):
    """The classes have equal scatter, so the priors do not change the pooled covariance."""
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    values = (np.resize([-1.0, 1.0], len(labels)) + labels)[:, None]
    balanced, expected = (
        LinearDiscriminantAnalysis("lsqr", priors=priors).fit(values, labels).predict_proba(values)
        for priors in (np.full(len(class_sizes), 1 / len(class_sizes)), None)
    )
    np.testing.assert_allclose(Classification(labels).undo_balancing(balanced, labels), expected)


def test_calibrated_probability_uses_training_prevalence_only():
    splits = make_splits((np.arange(40) < 8).astype(int))
    relabeled = replace(splits, labels=splits.labels | splits.test_masks[0])
    predictions = np.full((1, 1, 40, 2), 0.5)
    balanced, unbalanced = (
        build_predictions_table(predictions, ["1-1"], relabeled, ["HC", "AD"], is_balanced)
        for is_balanced in (True, False)
    )
    by_fold = balanced.groupby("fold")["calibrated_probability"].mean()
    assert by_fold.tolist() == pytest.approx([6 / 30, *[14 / 30] * 3])
    assert (balanced["probability"] == 0.5).all()
    assert (unbalanced["calibrated_probability"] == 0.5).all()


def test_weights_give_sensitivity_and_calibration_on_imbalanced_oasis():
    table = pd.read_csv(require_shared_data("oasis-thickness") / "thickness.csv")
    table = table.query("age >= 60 and (cdr == 0 or cdr >= 1)")
    splits = make_splits((table["cdr"] >= 1).to_numpy(int), fold_count=5, repeat_count=2)
    groups = {"A": table.filter(regex="^[LR]_").to_numpy(np.float32)}
    probabilities = cross_validate_ensemble(groups, splits, balancing="weights")["1-1"]
    predictions = stack_binary_probabilities(probabilities)[None]
    rows = build_predictions_table(predictions, ["1-1"], splits, ["HC", "AD"], True)
    is_positive = rows["label"] == "AD"
    assert recall_score(is_positive, rows["probability"] > 0.5) > 0.5
    assert brier_score_loss(is_positive, rows["calibrated_probability"]) < is_positive.var(ddof=0)
