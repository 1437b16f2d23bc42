"""Added value of the imaging score over a model of the covariates."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from brainvote.evaluation.added_value import cross_validate_added_value, estimate_added_value
from brainvote.evaluation.comparison import evaluate_experiment
from brainvote.evaluation.scoring import Scoring
from brainvote.experiment.execution import cross_validate_experiment
from brainvote.experiment.presets import build_ensemble
from brainvote.tasks.propensity import build_spline_design
from studies import (
    make_covariates,
    make_inner_splits,
    make_pool,
    make_splits,
    stack_binary_probabilities,
)

LABELS = np.arange(150) % 2
SPLITS = make_splits(LABELS, fold_count=5)


def evaluate_groups(groups, covariates, splits=SPLITS, is_replication=False):
    experiment = build_ensemble(list(groups), {"svm": {"C": [1], "degree": [1], "gamma": []}})
    pool = make_pool({name: values.astype(np.float32) for name, values in groups.items()}, splits)
    inner_splits = make_inner_splits(pool, splits)
    predictions = cross_validate_experiment(experiment, pool, splits, inner_splits)
    class_names = list("ABC")[: splits.class_count]
    return evaluate_experiment(
        experiment, predictions, {}, class_names, splits, inner_splits, covariates, is_replication
    )


def test_models_match_scikit_learn_and_train_on_inner_predictions():
    rng = np.random.default_rng(0)
    terms = (rng.normal(size=150) + LABELS)[:, None]
    test_logits, *inner_logits = rng.normal(size=(6, 150)) + LABELS
    inner = stack_binary_probabilities(np.where(SPLITS.test_masks, np.nan, expit(inner_logits)))
    actual = cross_validate_added_value(
        terms, stack_binary_probabilities(expit(test_logits))[None, None], inner[None], SPLITS
    )
    model = LogisticRegression(solver="newton-cholesky", tol=1e-12)
    for is_test, logits in zip(SPLITS.test_masks, inner_logits, strict=True):
        baseline = build_spline_design(terms, ~is_test)
        combined = np.column_stack([baseline, np.where(is_test, test_logits, logits)])
        for design, predictions in zip((baseline, combined), actual, strict=True):
            expected = model.fit(design[~is_test], LABELS[~is_test]).predict_proba(design[is_test])
            np.testing.assert_allclose(predictions[0, 0, is_test], expected, atol=1e-6)


def test_test_scans_covariates_do_not_shape_the_design():
    terms, is_test = np.random.default_rng(0).normal(size=(150, 1)), SPLITS.test_masks[0]
    changed = np.where(is_test[:, None], 100 * terms, terms)
    designs = (build_spline_design(values, ~is_test)[~is_test] for values in (terms, changed))
    np.testing.assert_array_equal(*designs)


@pytest.mark.parametrize("class_count", [2, 3])
def test_independent_effect_adds_value(class_count):
    rng, labels = np.random.default_rng(0), np.arange(150) % class_count
    groups = {"A": rng.normal(size=(150, 5)), "B": rng.normal(size=(150, 5)) + labels[:, None]}
    covariates = make_covariates(age=rng.normal(size=150) + 0.5 * labels)
    tables = evaluate_groups(groups, covariates, make_splits(labels, fold_count=5))
    (row,) = tables["added_value"].itertuples()
    assert row.configuration == tables["conclusions"]["configuration"].item()
    assert (row.metric, row.baseline_covariates, row.adjusted_for) == ("auc", "age", "")
    assert 0.1 < row.ci_low < row.difference < row.ci_high and row.p < 0.01
    assert row.adds_value == "yes"
    assert row.difference == pytest.approx(row.combined - row.baseline)


def test_reading_a_curved_function_of_age_adds_nothing():
    rng = np.random.default_rng(0)
    ages = rng.normal(size=150) * (1 + 2 * LABELS)
    values = np.abs(ages)[:, None] + 0.5 * rng.normal(size=(150, 5))
    row = evaluate_groups({"A": values}, make_covariates(age=ages))["added_value"].iloc[0]
    assert row["baseline"] > 0.7 and row["p"] > 0.05
    assert row["adds_value"] == "no"
    assert row["difference"] == pytest.approx(0, abs=0.03)


def test_reading_a_covariate_outside_the_baseline_adds_nothing():
    rng = np.random.default_rng(0)
    sites = LABELS ^ (rng.random(150) < 0.2)
    covariates = make_covariates(age=rng.normal(size=150), site=sites.astype(str))
    tables = evaluate_groups({"A": rng.normal(size=(150, 5)) + 2 * sites[:, None]}, covariates)
    row = tables["added_value"].iloc[0]
    assert tables["conclusions"]["unadjusted_auc"].item() > 0.7
    assert (row["metric"], row["adjusted_for"]) == ("adjusted_auc", "site")
    assert row["p"] > 0.05


def test_lifting_a_baseline_from_below_chance_adds_nothing():
    noise = np.random.default_rng(0).normal(size=(2, 1, 1, 150))
    baseline, combined = stack_binary_probabilities(expit([noise[0] - LABELS, noise[1]]))
    score, _, difference, low, _, p_value = estimate_added_value(
        baseline, combined, 0, Scoring(SPLITS), 0
    )
    assert score == 0.5 and abs(difference) < 0.1
    assert low < 0 and p_value > 0.05


@pytest.mark.parametrize("is_replication", [False, True])
def test_table_is_empty_without_baseline_covariates_or_under_paper(is_replication):
    rng = np.random.default_rng(0)
    covariates = make_covariates(**{"age" if is_replication else "site": rng.normal(size=150)})
    tables = evaluate_groups({"A": rng.normal(size=(150, 5))}, covariates, SPLITS, is_replication)
    assert tables["added_value"].empty
    assert ("adjusted_auc" in set(tables["summary"]["metric"])) != is_replication
