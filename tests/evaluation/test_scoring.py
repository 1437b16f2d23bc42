"""The adjusted AUC in the result tables, and the conclusion that rests on it."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from brainvote.evaluation.demographics import build_demographics_table
from brainvote.evaluation.scoring import Scoring, apply_permutation_test, build_conclusions_table
from brainvote.evaluation.statistics import compute_pseudo_values
from brainvote.evaluation.tables import build_score_tables
from brainvote.experiment.definition import Configuration
from brainvote.tasks.propensity import compute_overlap_weights
from studies import make_covariates, make_splits, stack_binary_probabilities

LABELS = np.arange(200) % 2
AGES = np.random.default_rng(0).normal(size=200) + 1.5 * LABELS
NOISE = np.random.default_rng(1).normal(size=(3, 200))


def evaluate_logits(logits_by_label, covariates, splits=None, is_replication=False):
    """Return the tables of configurations that have the same logits in every repeat."""
    splits = splits or make_splits(LABELS, fold_count=5)
    logits = np.array(list(logits_by_label.values()))[:, None].repeat(splits.repeat_count, 1)
    configurations = [Configuration(label, (label,)) for label in logits_by_label]
    scoring = Scoring(splits, covariates)
    tables = build_score_tables(
        stack_binary_probabilities(expit(logits)), configurations, scoring, 0
    )
    tables["conclusions"] = build_conclusions_table(
        tables["winners"], tables["summary"], scoring, ["HC", "AD"], is_replication
    )
    return tables


def get_conclusion(logits, covariates, **options):
    return evaluate_logits({"A": logits}, covariates, **options)["conclusions"].iloc[0]


@pytest.mark.parametrize("class_count", [2, 3])
def test_each_fold_holds_scikit_learns_weighted_auc_of_its_repeat(class_count):
    labels = np.arange(200) % class_count
    splits, covariates = (
        make_splits(labels, fold_count=5, repeat_count=2),
        make_covariates(age=AGES),
    )
    predictions = np.random.default_rng(2).dirichlet(np.ones(class_count), (1, 2, 200))
    scoring = Scoring(splits, covariates)
    tables = build_score_tables(predictions, [Configuration("A", ())], scoring, 0)
    weights = compute_overlap_weights(covariates.terms, labels)
    expected = [
        roc_auc_score(labels, values, sample_weight=weights, multi_class="ovr")
        for values in (predictions[0] if class_count > 2 else predictions[0, ..., 1])
    ]
    actual = tables["scores"].query("metric == 'adjusted_auc'")["value"]
    np.testing.assert_allclose(actual, np.repeat(expected, 5), rtol=1e-12)
    for name in ("scores", "summary", "winners"):
        assert tables[name]["metric"].iloc[0] == "adjusted_auc"
    assert tables["summary"]["mean"].iloc[0] == pytest.approx(np.mean(expected))


def test_score_that_only_reads_age_is_not_above_chance():
    conclusion = get_conclusion(AGES + 0.3 * NOISE[0], make_covariates(age=AGES))
    assert conclusion["unadjusted_ci_low"] > 0.7
    assert conclusion["estimate"] == pytest.approx(0.5, abs=0.04)
    assert conclusion[["metric", "above_chance", "adjusted_for"]].tolist() == [
        "adjusted_auc",
        "no",
        "age",
    ]


def test_adjusted_auc_selects_true_effect_over_stronger_confound():
    logits = {"age": AGES, "disease": NOISE[0] + LABELS, "noise": NOISE[1]}
    unadjusted, adjusted = (
        evaluate_logits(logits, covariates) for covariates in (None, make_covariates(age=AGES))
    )
    assert unadjusted["conclusions"].iloc[0][["configuration", "metric"]].tolist() == ["age", "auc"]
    conclusion = adjusted["conclusions"].iloc[0]
    assert conclusion[["configuration", "above_chance"]].tolist() == ["disease", "yes"]
    assert conclusion["ci_low"] < stats.norm.cdf(1 / np.sqrt(2)) < conclusion["ci_high"]
    comparisons = adjusted["comparisons"].set_index(["metric", "test", "better", "worse"])
    means = adjusted["summary"].set_index(["metric", "configuration"])["mean"]["adjusted_auc"]
    row = comparisons.loc["adjusted_auc", "corrected-t", "disease", "age"]
    assert row["difference"] == pytest.approx(means["disease"] - means["age"])
    assert 1e-6 < row["p"] < 0.1


def test_pseudo_values_have_the_sampling_variance_of_the_pooled_score():
    splits = make_splits(LABELS, fold_count=10)
    logits = np.random.default_rng(2).normal(size=(300, 1, 200))
    metric = Scoring(splits, make_covariates(age=AGES)).adjusted_metric
    predictions = stack_binary_probabilities(expit(logits))
    values = compute_pseudo_values(predictions, splits, metric)
    pooled = metric.compute(predictions, LABELS, None)[:, 0]
    np.testing.assert_allclose(values.mean(axis=1), pooled)
    assert np.sqrt(values.var(axis=1, ddof=1).mean() / 10) == pytest.approx(pooled.std(), rel=0.15)


def test_repeated_scans_do_not_narrow_the_interval():
    subjects = np.arange(200).repeat(2)[:398]
    single = evaluate_logits({"A": NOISE[0]}, make_covariates(age=AGES))
    repeated = evaluate_logits(
        {"A": NOISE[0][subjects]},
        make_covariates(age=AGES[subjects]),
        make_splits(LABELS[subjects], subjects, fold_count=5),
    )
    for name in ("summary", "conclusions"):
        limits = (tables[name].loc[0, ["ci_low", "ci_high"]] for tables in (single, repeated))
        np.testing.assert_allclose(*(row.to_numpy(float) for row in limits), atol=0.02)


def test_single_configuration_is_not_corrected_for_selection():
    # Offsets between folds lower a pooled AUC, and leave the folds' own unchanged.
    splits = make_splits(LABELS, fold_count=5)
    logits = NOISE[0] + LABELS + splits.test_fold_indices[0]
    winners = evaluate_logits({"A": logits}, make_covariates(age=AGES), splits)["winners"]
    np.testing.assert_array_equal(winners["corrected"], winners["mean"])
    assert winners["corrected"].between(winners["ci_low"], winners["ci_high"]).all()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("age", AGES + 10 * LABELS),
        ("site", np.array(list("ABCD"))[np.arange(200) % 4]),
        ("education", np.where(LABELS, NOISE[2], np.nan)),
    ],
)
def test_classes_without_overlap_are_untestable_and_name_the_covariate(name, values):
    covariates = make_covariates(height=NOISE[1], **{name: values})
    tables = evaluate_logits({"noise": NOISE[0], "effect": NOISE[0] + 3 * LABELS}, covariates)
    conclusion = tables["conclusions"].iloc[0]
    assert conclusion[["configuration", "above_chance"]].tolist() == ["effect", "untestable"]
    assert f"overlap too little in {name}:" in conclusion["note"]
    assert np.isnan(conclusion["estimate"]) and conclusion["unadjusted_auc"] > 0.9
    assert tables["summary"][["mean", "ci_low", "ci_high"]].notna().all(axis=None)


def test_small_matched_cohort_is_untestable_for_its_size():
    labels = LABELS[:14]
    covariates = make_covariates(age=np.arange(14) // 2)
    conclusion = get_conclusion(4.0 * labels, covariates, splits=make_splits(labels))
    assert conclusion["above_chance"] == "untestable"
    assert conclusion["effective_sample_size"] == pytest.approx(7)
    assert "too small to match the classes in age" in conclusion["note"]


def test_extreme_value_rare_level_and_many_sites_keep_a_true_effect():
    sites = np.random.default_rng(2).integers(40, size=200).astype(str)
    covariates = make_covariates(
        age=np.append(1e9, AGES[1:]), sex=np.append("X", np.resize(list("FFMM"), 199)), site=sites
    )
    conclusion = get_conclusion(NOISE[0] + 2 * LABELS, covariates)
    assert conclusion["above_chance"] == "yes"
    assert conclusion["estimate"] == pytest.approx(stats.norm.cdf(2 / np.sqrt(2)), abs=0.06)


def test_clusters_that_each_hold_both_classes_are_scored():
    splits = make_splits(LABELS, np.arange(200) // 2, fold_count=5)
    conclusion = get_conclusion(NOISE[0] + 2 * LABELS, None, splits=splits)
    assert conclusion["above_chance"] == "yes"
    assert 0.8 < conclusion["ci_low"] < conclusion["estimate"] < conclusion["ci_high"] < 1


def test_paper_protocol_supports_no_conclusion():
    conclusion = get_conclusion(NOISE[0] + 3 * LABELS, None, is_replication=True)
    assert conclusion[["metric", "above_chance"]].tolist() == ["auc", "untestable"]
    assert conclusion["estimate"] > 0.9


@pytest.mark.parametrize(
    ("before", "p_value", "is_testable", "expected"),
    [
        ("yes", 0.05, True, ["yes", "yes"]),
        ("yes", 0.1, True, ["no", "no"]),
        ("yes", 0.9, False, ["yes", "untestable"]),
        ("no", 0.01, True, ["no", "yes"]),
        ("untestable", 0.5, True, ["untestable", "no"]),
    ],
)
def test_only_a_testable_permutation_test_overrules(before, p_value, is_testable, expected):
    key = {"configuration": "1-1", "metric": "adjusted_auc"}
    conclusions = pd.DataFrame([key | {"above_chance": before, "note": ""}])
    permutations = pd.DataFrame([key | {"p_corrected": p_value, "testable": is_testable}])
    row = apply_permutation_test(conclusions, permutations).iloc[0]
    assert row[["above_chance", "permutation_test"]].tolist() == expected
    assert row["permutation_p"] == p_value


def test_standardized_mean_difference_matches_cohens_d():
    is_female = np.where(LABELS, np.arange(200) < 140, np.arange(200) < 100)
    covariates = {"age": AGES[:, None], "sex": np.eye(2)[1 - is_female]}
    levels = {"age": [], "sex": ["F", "M"]}
    table = build_demographics_table(covariates, levels, ["HC", "AD"], make_splits(LABELS))
    cohens_d = stats.ttest_ind(AGES[1::2], AGES[::2]).statistic * np.sqrt(2 / 100)
    proportion_d = (0.7 - 0.5) / np.sqrt((0.21 + 0.25) / 2)
    np.testing.assert_allclose(table["smd"], np.repeat([cohens_d, proportion_d, -proportion_d], 2))
