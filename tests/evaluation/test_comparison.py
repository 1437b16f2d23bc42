import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from statsmodels.stats.multitest import multipletests

from brainvote.evaluation import statistics
from brainvote.evaluation.bias_correction import (
    bootstrap_best_configuration,
    estimate_bias_corrected_scores,
)
from brainvote.evaluation.statistics import compute_fold_scores
from brainvote.evaluation.tables import build_comparisons_table
from brainvote.experiment.combiners import StackingCombiner, VotingCombiner, combine_predictions
from brainvote.experiment.definition import Choice, Configuration, Experiment
from brainvote.experiment.presets import list_ensemble_configurations
from brainvote.model_selection.search import Predictions
from brainvote.splits import InnerSplits, compute_balanced_weights
from brainvote.tasks.logistic import compute_sigmoid
from brainvote.tasks.metrics import CLASSIFICATION_METRICS, METRIC_NAMES
from studies import cross_validate_ensemble, make_splits, stack_binary_probabilities

LABELS = (np.arange(60) % 3 == 0).astype(int)


def test_four_groups_use_published_labels():
    actual = {
        configuration.label: " ".join(configuration.members)
        for configuration in list_ensemble_configurations(["FA", "MD", "RD", "LD"])
    }
    assert actual == {
        **{"1-1": "FA", "1-2": "MD", "1-3": "RD", "1-4": "LD"},
        **{"2-1": "FA LD", "2-2": "FA MD", "2-3": "FA RD"},
        **{"2-4": "LD MD", "2-5": "LD RD", "2-6": "MD RD"},
        **{"3-1": "FA LD MD", "3-2": "FA LD RD", "3-3": "FA MD RD", "3-4": "LD MD RD"},
        **dict.fromkeys(["4-1", "5-1", "6-1", "6-2"], "FA MD RD LD"),
    }


def test_other_group_counts_are_labeled_by_position():
    assert list_ensemble_configurations(["A"]) == [
        Configuration("1-1", ("A",), "vote", ("A",), "A alone")
    ]
    configurations = {
        configuration.label: ("".join(configuration.members), configuration.rule)
        for configuration in list_ensemble_configurations(list("ABC"))
    }
    assert [configurations[label][0] for label in ("2-1", "2-2", "2-3", "3-1")] == [
        "AB",
        "AC",
        "BC",
        "ABC",
    ]
    assert [configurations[label][1] for label in ("4-1", "5-1", "5-2")] == [
        "concatenation",
        "weighted",
        "stacked",
    ]


def test_vote_matches_scikit_learn():
    values = np.random.default_rng(0).normal(size=(60, 4)) + LABELS[:, None]
    models = [("a", GaussianNB()), ("b", LogisticRegression()), ("c", LogisticRegression(C=0.01))]
    reference = VotingClassifier(models, voting="soft").fit(values, LABELS)
    members = {
        name: Predictions(np.zeros(4), np.zeros(4), np.zeros(4), model.predict_proba(values)[None])
        for name, model in reference.named_estimators_.items()
    }
    splits = make_splits(LABELS)
    inner_splits = InnerSplits.from_outer_splits(splits, "nested", "none", 3, 0)
    names = tuple(members)
    choices = tuple(Choice(name, (name,)) for name in names)
    experiment = Experiment((), choices, (Configuration("3-1", names, "vote", names),))
    actual = combine_predictions(experiment, members, splits, inner_splits)["3-1"]
    np.testing.assert_allclose(actual[0], reference.predict_proba(values), rtol=1e-12)


def test_single_member_vote_equals_calibrated_probability():
    labels = np.arange(20) % 2
    values = np.random.default_rng(0).normal(size=(20, 30)) + 0.1 * labels[:, None]
    grids = {"svm": {"C": [0.1, 1], "degree": [1], "gamma": []}}
    splits = make_splits(labels)
    probabilities = cross_validate_ensemble({"A": values}, splits, grids=grids)
    np.testing.assert_array_equal(probabilities["1-1"], probabilities["A svm"])
    accuracy = compute_fold_scores(stack_binary_probabilities(probabilities["1-1"])[None], splits)[
        METRIC_NAMES.index("accuracy")
    ].mean()
    assert accuracy == pytest.approx(np.mean((probabilities["1-1"] > 0.5) == labels))


def test_stacking_matches_scikit_learn_logistic_regression():
    logits = np.random.default_rng(0).normal(size=(3, 60)) + [[2], [1], [0]] * LABELS
    weights = compute_balanced_weights(LABELS)
    reference = LogisticRegression(tol=1e-10).fit(logits.T, LABELS, sample_weight=weights)
    combiner = StackingCombiner.fit(
        stack_binary_probabilities(compute_sigmoid(logits)), LABELS, weights
    )
    actual = combiner.apply(stack_binary_probabilities(compute_sigmoid(-logits)))[:, 1]
    np.testing.assert_allclose(actual, reference.predict_proba(-logits.T)[:, 1], atol=1e-6)


def test_weighted_vote_ignores_member_below_chance():
    informative, inverted = 0.2 + 0.6 * LABELS, 0.8 - 0.6 * LABELS
    test_probabilities = stack_binary_probabilities([[0.9], [0.1]])
    for members, expected in (([informative, inverted], 0.9), ([inverted, inverted], 0.5)):
        vote = VotingCombiner.fit(stack_binary_probabilities(members), LABELS, np.ones(60))
        assert vote.apply(test_probabilities)[0, 1] == pytest.approx(expected)


def test_fold_scores_match_scikit_learn():
    splits = make_splits(LABELS, fold_count=5, repeat_count=2)
    probabilities = np.random.default_rng(0).random((4, 2, 60)).round(1)
    probabilities[0], probabilities[1] = 0.5, 0.9
    scores = compute_fold_scores(stack_binary_probabilities(probabilities), splits)
    for split_index, ((repeat, _), test_mask) in enumerate(
        zip(splits.repeat_fold_pairs, splits.test_masks, strict=True)
    ):
        for index, row in enumerate(probabilities[:, repeat, test_mask]):
            true_labels, predicted = LABELS[test_mask], row > 0.5
            expected = {
                "accuracy": metrics.accuracy_score(true_labels, predicted),
                "precision": metrics.precision_score(true_labels, predicted, zero_division=0),
                "recall": metrics.recall_score(true_labels, predicted),
                "specificity": metrics.recall_score(true_labels, predicted, pos_label=0),
                "balanced_accuracy": metrics.balanced_accuracy_score(true_labels, predicted),
                "auc": metrics.roc_auc_score(true_labels, row),
            }
            assert dict(
                zip(METRIC_NAMES, scores[:, index, split_index], strict=True)
            ) == pytest.approx(expected)


@pytest.mark.parametrize("split_count", [5, 100])
def test_p_values_match_scipy_and_q_values_match_statsmodels(split_count):
    scores = np.random.default_rng(0).random((6, 4, split_count)) + 0.1 * np.arange(4)[:, None]
    scores[:, :2] = scores[:, :2].round(1)
    table = build_comparisons_table(scores, list("abcd"), CLASSIFICATION_METRICS, fold_count=5)
    assert len(table) == 6 * 2 * 12
    for (metric, test), rows in table.groupby(["metric", "test"]):
        by_label = dict(zip("abcd", scores[METRIC_NAMES.index(metric)], strict=True))
        for row in rows.itertuples():
            better, worse = by_label[row.better], by_label[row.worse]
            if test == "mann-whitney":
                expected = stats.mannwhitneyu(better, worse, alternative="greater").pvalue
            else:
                corrected_t = stats.ttest_rel(better, worse).statistic / np.sqrt(
                    1 + split_count / 4
                )
                expected = stats.t.sf(corrected_t, split_count - 1)
            assert row.p == pytest.approx(expected)
            assert row.difference == pytest.approx(better.mean() - worse.mean())
        np.testing.assert_allclose(rows["q"], multipletests(rows["p"], method="fdr_bh")[1])


def test_scores_within_rounding_error_are_tied():
    noisy, exact = np.full((1, 50), 0.1 + 0.2), np.full((1, 50), 0.3)
    assert statistics.run_corrected_t_test(noisy, exact, 10) == [0.5]
    assert statistics.run_mann_whitney_test(noisy, exact) == [1]


def test_corrected_interval_is_inflated_t_interval():
    scores = np.random.default_rng(0).uniform(0.5, 0.9, 100)
    expected = stats.t.interval(0.95, 99, scores.mean(), stats.sem(scores) * np.sqrt(1 + 100 / 9))
    assert statistics.compute_corrected_interval(scores, 10) == pytest.approx(expected)


@pytest.mark.parametrize("separation", [0, 1])
def test_bootstrap_correction_removes_selection_bias(separation):
    true_auc = stats.norm.cdf(separation / np.sqrt(2))
    splits = make_splits(LABELS)
    max_aucs, corrected, is_covered = [], [], []
    for seed in range(30):
        noise = np.random.default_rng(seed).normal(size=(18, 1, 60))
        probabilities = stack_binary_probabilities(compute_sigmoid(noise + separation * LABELS))
        max_aucs.append(
            compute_fold_scores(probabilities, splits)[METRIC_NAMES.index("auc")].mean(axis=1).max()
        )
        aucs = bootstrap_best_configuration(probabilities, splits, seed)["auc"]
        corrected.append(aucs.mean())
        is_covered.append(np.quantile(aucs, 0.025) < true_auc < np.quantile(aucs, 0.975))
    assert np.mean(max_aucs) > true_auc + 0.08
    assert np.mean(corrected) == pytest.approx(true_auc, abs=0.03)
    assert np.mean(is_covered) >= 0.9


def test_perfect_small_cohort_gets_wilson_interval():
    labels = np.repeat([0, 1], [8, 12])
    probabilities = stack_binary_probabilities(compute_sigmoid(4.0 * labels - 2)[None, None])
    actual = estimate_bias_corrected_scores(probabilities, make_splits(labels), 0)
    for metric, subject_count in {"accuracy": 20, "recall": 12, "specificity": 8}.items():
        wilson = stats.binomtest(subject_count, subject_count).proportion_ci(method="wilson")
        assert actual[metric] == pytest.approx([1, *wilson])
    assert all(low < 0.9 for _, low, _ in actual.values())


def test_duplicate_scans_do_not_narrow_bootstrap_interval():
    probabilities = stack_binary_probabilities(
        compute_sigmoid(np.random.default_rng(0).normal(size=(3, 1, 60)) + LABELS)
    )
    subject_indices = np.repeat(np.arange(60), 3)
    original = bootstrap_best_configuration(probabilities, make_splits(LABELS), 0)
    repeated = bootstrap_best_configuration(
        probabilities[:, :, subject_indices],
        make_splits(LABELS[subject_indices], subject_indices),
        0,
    )
    for metric in METRIC_NAMES:
        np.testing.assert_allclose(repeated[metric], original[metric])
