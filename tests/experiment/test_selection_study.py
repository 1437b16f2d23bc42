"""The selection study in one process: data leakage, noise, its tables and its report section."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from brainvote.evaluation.comparison import evaluate_experiment
from brainvote.evaluation.tables import write_result_tables
from brainvote.experiment.execution import cross_validate_experiment, select_pipeline_features
from brainvote.experiment.presets import RF_AUC_COR_LABEL, build_selection, format_fixed_k_label
from brainvote.features.group import FeatureGroup
from brainvote.report.results import ReportSection, ResultTables
from brainvote.report.selection import render_selection_section
from brainvote.selection.pool import FeatureMask, FeaturePool
from studies import SMALL_GRIDS, list_scans, make_inner_splits, make_splits, with_covariates

BALANCINGS = ["none", "iht", "weights"]
BASELINE_METHODS = ["all-features", "pca", "svm", "knn-rfe-pca"]
METHODS = [RF_AUC_COR_LABEL, *BASELINE_METHODS]
K_VALUES = [0, 2]


def make_feature_names(values):
    """Return names in another order than the alphabetical one that `FeaturePool` uses."""
    return np.array([f"f{index}" for index in range(values.shape[1])][::-1])


def make_masked_pool(groups, splits, masks=None, masked_group="A"):
    """Pool `groups`, and screen the features of group A by `masks`."""
    feature_groups = {
        name: FeatureGroup.from_rows(list_scans(splits), make_feature_names(values), values)
        for name, values in groups.items()
    }
    if masks is not None:  # `paper` gets the mask of the full-data split.
        masks = np.vstack([masks, masks[-1:]])[:, None]
    mask = FeatureMask(np.array(masked_group), make_feature_names(groups["A"]), masks)
    return FeaturePool.from_groups(feature_groups, [] if masks is None else [mask], splits)


def run_selection_study(
    directory, groups, splits, protocol="nested", balancing="none", masks=None, methods=METHODS
):
    """Return the result tables of one branch, as the report reads them."""
    experiment = build_selection(list(groups), methods, SMALL_GRIDS, {"k": K_VALUES})
    pool = make_masked_pool(groups, splits, masks)
    inner_splits = make_inner_splits(pool, splits, protocol, balancing)
    predictions = cross_validate_experiment(experiment, pool, splits, inner_splits)
    subsets = {
        pipeline.method: select_pipeline_features(pipeline, pool, splits, inner_splits)
        for pipeline in experiment.pipelines
        if pipeline.method == RF_AUC_COR_LABEL
    }
    tables = evaluate_experiment(
        experiment, predictions, subsets, ["HC", "AD"], splits, inner_splits
    )
    branch = {"study": "selection", "contrast": "c", "protocol": protocol, "balancing": balancing}
    paths = [directory / f"{name}.tsv" for name in tables]
    write_result_tables(tables, branch, paths)
    return ResultTables.read(paths)


def get_probabilities(results, splits):
    """Return a table of scans by configurations. In these splits, a scan's visit is its index."""
    table = results.predictions.pivot(index="visit", columns="configuration", values="probability")
    return table.loc[splits.visits]


def get_mean_aucs(results):
    return results.summary.query("metric == 'auc'").set_index("configuration")["mean"]


def render_section_text(directory, *branches):
    tables = zip(*(vars(results).values() for results in branches), strict=True)
    results = ResultTables(*map(pd.concat, tables))
    section = ReportSection("selection", "c", "none", "title", ["HC", "AD"], ["A"], results)
    return " ".join(re.sub(r"<[^>]*>", " ", render_selection_section(section, directory)).split())


def make_cohort():
    """Imbalanced classes, two scans per subject, NaN, ties, and a feature of one subject only."""
    rng = np.random.default_rng(0)
    subject_indices = np.repeat(np.arange(24), 2)
    labels = (subject_indices % 3 == 0).astype(int)
    groups = {name: rng.normal(size=(48, 12)) + 0.6 * labels[:, None] for name in "AB"}
    groups["A"][rng.random((48, 12)) < 0.1] = np.nan
    groups["B"] = groups["B"].round(1)
    groups["B"][2:, 0] = np.nan
    return groups, make_splits(labels, subject_indices, fold_count=3)


def compute_screening_masks(values, splits):
    """Mask the features by their class difference in each training set, like the region t-test."""
    values = np.nan_to_num(values)
    differences = np.abs(
        [
            values[mask & (splits.labels == 1)].mean(0)
            - values[mask & (splits.labels == 0)].mean(0)
            for mask in splits.training_masks
        ]
    )
    return differences > np.median(differences, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("balancing", "is_screened"), [("none", False), *((item, True) for item in BALANCINGS)]
)
def test_held_out_labels_and_other_test_subjects_do_not_affect_prediction(
    tmp_path, balancing, is_screened
):
    def predict_probabilities(groups, splits):
        masks = compute_screening_masks(groups["A"], splits) if is_screened else None
        return get_probabilities(
            run_selection_study(tmp_path, groups, splits, "nested", balancing, masks), splits
        )

    groups, splits = make_cohort()
    test_mask = splits.test_masks[0]
    before = predict_probabilities(groups, splits)
    assert set(before) == {*METHODS, *map(format_fixed_k_label, K_VALUES)}

    after = predict_probabilities(groups, replace(splits, labels=splits.labels ^ test_mask))
    pd.testing.assert_frame_equal(after[test_mask], before[test_mask], check_exact=True)
    assert (after != before)[~test_mask].any().all()

    observed_mask = splits.subject_indices == splits.subject_indices[test_mask][-1]
    other_test_mask, rng = test_mask & ~observed_mask, np.random.default_rng(1)
    for values in groups.values():
        values[other_test_mask] = rng.choice(
            [np.nan, -40, 0.1, 0.25, 1000], (other_test_mask.sum(), 12)
        )
    after = predict_probabilities(groups, splits)
    pd.testing.assert_frame_equal(after[observed_mask], before[observed_mask], check_exact=True)
    assert (after != before)[other_test_mask].any().all()


def test_test_subjects_do_not_affect_matching_weights_of_their_fold(tmp_path):
    groups, splits = make_cohort()
    ages = np.random.default_rng(1).normal(size=48) + 0.5 * splits.labels
    splits, test_mask = (
        with_covariates(splits, ages, splits.subject_indices % 2),
        splits.test_masks[0],
    )
    observed_mask = splits.subject_indices == splits.subject_indices[test_mask][-1]
    other_test_mask = test_mask & ~observed_mask
    changed = with_covariates(
        splits, ages + 3 * other_test_mask, splits.site_indices + other_test_mask
    )
    changed = replace(changed, labels=splits.labels ^ test_mask)
    before, after = (
        get_probabilities(run_selection_study(tmp_path, groups, item, "nested", "weights"), item)
        for item in (splits, changed)
    )
    pd.testing.assert_frame_equal(after[observed_mask], before[observed_mask], check_exact=True)
    assert (after != before)[~test_mask].any().all()


@pytest.mark.parametrize("protocol", ["nested", "paper"])
def test_methods_use_only_features_that_pass_mask(tmp_path, protocol):
    """The last feature is the label. Under `nested`, only the first fold's mask includes it."""
    _, splits = make_cohort()
    values = np.column_stack([np.random.default_rng(0).normal(size=48), splits.labels])
    masks = np.array([[False, True], [True, False], [True, False], [True, False]])
    results = run_selection_study(tmp_path, {"A": values}, splits, protocol, masks=masks)
    is_correct = get_probabilities(results, splits).gt(0.5).eq(splits.labels, axis=0)
    is_perfect = [set(is_correct[test_mask].all()) for test_mask in splits.test_masks]
    assert is_perfect == [{protocol == "nested"}, {False}, {False}]
    assert results.selected.query(f"configuration == '{RF_AUC_COR_LABEL}'")["feature"].tolist() == [
        "f0" if protocol == "nested" else "f1",
        "f1",
        "f1",
    ]


@pytest.mark.parametrize(
    ("group", "masks", "message"),
    [
        ("C", np.ones((4, 12), bool), "group named C"),
        ("A", np.ones((3, 12), bool), "a row for each split"),
        ("A", np.zeros((4, 12), bool), "with no feature"),
    ],
)
def test_invalid_feature_mask_is_rejected(group, masks, message):
    groups, splits = make_cohort()
    with pytest.raises(ValueError, match=message):
        make_masked_pool({"A": groups["A"]}, splits, masks, masked_group=group)


@pytest.fixture(scope="module")
def noise_results(tmp_path_factory):
    """Both protocols on cohorts with random labels and two near-identical scans per subject."""
    directory, cohorts = tmp_path_factory.mktemp("noise"), []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        subject_indices = np.repeat(np.arange(40), 2)
        labels = rng.permutation(np.arange(40) < 16)[subject_indices].astype(int)
        groups = {
            "A": rng.normal(size=(40, 60))[subject_indices] + 0.001 * rng.normal(size=(80, 60))
        }
        splits = make_splits(labels, subject_indices)
        cohorts.append(
            [
                run_selection_study(directory, groups, splits, protocol)
                for protocol in ("nested", "paper")
            ]
        )
    return cohorts


def test_noise_gives_chance_under_nested_but_not_paper(noise_results):
    nested, paper = (
        sum(map(get_mean_aucs, runs)) / len(runs) for runs in zip(*noise_results, strict=True)
    )
    assert nested.tolist() == pytest.approx([0.5] * len(nested), abs=0.1)
    assert nested.mean() == pytest.approx(0.5, abs=0.05)
    assert paper[RF_AUC_COR_LABEL] > 0.7


def test_selector_bootstraps_subjects_in_experiment(noise_results):
    full_set_aucs = [
        nested.subsets.query("size == 60")["oob_auc"].mean() for nested, _ in noise_results
    ]
    assert np.mean(full_set_aucs) == pytest.approx(0.5, abs=0.1)


def test_tuned_configuration_equals_one_fixed_k_in_each_fold(noise_results):
    selected_k_values = set()
    for results, _ in noise_results:
        probabilities = results.predictions.groupby(["fold", "configuration"])["probability"].agg(
            list
        )
        features = results.selected.groupby(["fold", "configuration"])["feature"].agg(list)
        chosen = results.choices.query("chosen").groupby("fold")["model"].agg(list)
        for row in results.choices.query(f"model == '{RF_AUC_COR_LABEL}'").itertuples():
            parameters = json.loads(row.parameters)
            label = format_fixed_k_label(parameters["k"])
            assert probabilities[row.fold, RF_AUC_COR_LABEL] == probabilities[row.fold, label]
            assert features[row.fold, RF_AUC_COR_LABEL] == features[row.fold, label]
            assert len(features[row.fold, RF_AUC_COR_LABEL]) == parameters["features"]
            assert chosen[row.fold] == [RF_AUC_COR_LABEL, label, *BASELINE_METHODS]
            selected_k_values.add(parameters["k"])
        assert set(results.subsets.groupby("configuration")["times_chosen"].sum()) == {4}
    assert selected_k_values == set(K_VALUES)


def test_report_shows_optimism_of_paper_protocol(tmp_path, noise_results):
    nested, paper = (get_mean_aucs(results)[RF_AUC_COR_LABEL] for results in noise_results[0])
    text = render_section_text(tmp_path, *noise_results[0])
    assert paper > nested + 0.1
    assert f"{RF_AUC_COR_LABEL} {nested:.3f} {paper:.3f} +{paper - nested:.3f}" in text

    selected = noise_results[0][0].selected.query(f"configuration == '{RF_AUC_COR_LABEL}'")
    for feature, fold_count in selected["feature"].value_counts().items():
        assert f" {feature} A {fold_count / 4:.0%} " in text
    assert "Always naming the larger class 0.50 0.60 0.50 0.00 0.00 1.00" in text


def test_report_section_omits_selector_that_did_not_run(tmp_path):
    text = render_section_text(
        tmp_path, run_selection_study(tmp_path, *make_cohort(), "paper", methods=["svm"])
    )
    assert "svm, out-of-bag interval" in text
    assert "RF-AUC-Cor" not in text
