"""Tests of the report's conclusions, curves and sections."""

import html
import re
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, roc_auc_score, roc_curve

from brainvote.evaluation import statistics
from brainvote.evaluation.comparison import evaluate_experiment
from brainvote.evaluation.demographics import build_demographics_table
from brainvote.evaluation.tables import write_result_tables
from brainvote.experiment.presets import build_ensemble
from brainvote.model_selection.search import Predictions
from brainvote.models.registry import MODELS
from brainvote.report.confounding import ConfoundingSummary, render_confounding
from brainvote.report.ensemble import render_ensemble_section
from brainvote.report.page import render_cohort_section, render_conclusions, render_methods_section
from brainvote.report.performance import (
    FALSE_POSITIVE_RATES,
    RocCurves,
    compute_calibration_curve,
    compute_roc_curves,
    plot_roc_and_calibration,
)
from brainvote.report.results import SIGNIFICANCE_LEVEL, ReportSection, ResultTables
from brainvote.splits import InnerSplits
from studies import make_covariates, make_splits

SUBJECT_INDICES = np.arange(60) // 2
AGES = np.random.default_rng(1).normal(size=30)[SUBJECT_INDICES] + 0.4 * (SUBJECT_INDICES % 2)
OVERVIEW = {
    "classes": {"HC": {"scans": 30, "people": 15}, "AD": {"scans": 30, "people": 15}},
    "people": 30,
    "left_out": {},
    "contrasts": [{"name": "c", "classes": ["HC", "AD"], "sites": {}, "site_folds": []}],
    "confounds": [],
    "site": None,
    "covariates": ["age"],
    "detected_covariates": ["age"],
    "baseline_covariates": ["age"],
    "covariate_notes": [],
    "clusters": [],
    "cluster_notes": [],
    "groups": [],
    "studies": {"ensemble": {"balancing": ["none"], "repeats": 2}},
    "evaluation": {
        "protocols": ["nested"],
        "folds": 3,
        "inner_folds": 2,
        "seed": 0,
        "permutations": 0,
    },
}
CONCLUSION = {
    "configuration": "2-1",
    "estimate": 0.8,
    "ci_low": 0.65,
    "ci_high": 0.9,
    "unadjusted_auc": 0.88,
    "unadjusted_ci_low": 0.77,
    "unadjusted_ci_high": 0.95,
    "above_chance": "yes",
    "note": "",
}


def make_ensemble_section(
    directory, groups, classes, listed_votes=None, model_name="svm", covariates=None
):
    """Build the section of 30 subjects with two scans each; the first group predicts best."""
    subject_indices, rng = SUBJECT_INDICES, np.random.default_rng(0)
    splits = make_splits(
        subject_indices % len(classes), subject_indices, fold_count=3, repeat_count=2
    )
    inner_splits = InnerSplits.from_outer_splits(splits, "nested", "none", 3, 0)
    experiment = build_ensemble(groups, {model_name: {}}, listed_votes)
    predictions = {}
    for index, pipeline in enumerate(experiment.pipelines):
        logits = rng.normal(size=(8, 60, len(classes)))
        signal = 2 / (1 + index) * np.eye(len(classes))[splits.labels]
        probabilities = softmax(logits + signal, axis=-1)
        predictions[pipeline.key] = Predictions(
            np.array(["{}"] * 6), np.ones(6), probabilities[2:], probabilities[:2]
        )
    tables = evaluate_experiment(
        experiment, predictions, {}, classes, splits, inner_splits, covariates
    )
    tables["demographics"] = build_demographics_table(
        {"age": AGES[:, None]}, {"age": []}, classes, splits
    )
    paths = [directory / f"{name}.tsv" for name in tables if name != "timings"]
    keys = {"study": "ensemble", "contrast": "c", "protocol": "nested", "balancing": "none"}
    write_result_tables(tables, keys, paths)
    return ReportSection(
        "ensemble", "c", "none", "title", classes, groups, ResultTables.read(paths), listed_votes
    )


@pytest.fixture(scope="module")
def adjusted_section(tmp_path_factory):
    directory = tmp_path_factory.mktemp("adjusted")
    return make_ensemble_section(
        directory, ["FA", "MD"], ["HC", "AD"], covariates=make_covariates(age=AGES)
    )


def replace_cells(section, **cells_by_table):
    """Return `section` with the given columns of each named table overwritten."""
    tables = {
        name: getattr(section.tables, name).assign(**cells)
        for name, cells in cells_by_table.items()
    }
    return replace(section, tables=replace(section.tables, **tables))


def extract_text(page):
    return html.unescape(" ".join(re.sub(r"<[^>]*>", " ", page).split()))


def render_first_section(section, **overview_values):
    overview = OVERVIEW | overview_values
    confounding = ConfoundingSummary(section.tables, overview["contrasts"][0], overview)
    return extract_text(render_conclusions(0, [section], confounding, [], overview))


def test_conclusion_states_both_aucs_and_the_corrected_tests_of_its_metric(adjusted_section):
    tests = adjusted_section.tables.comparisons
    is_significant = tests.eval("metric == 'adjusted_auc' and test == 'corrected-t'")
    q_values = np.where(is_significant == (tests["worse"] != "1-2"), 0.04, 0.3)
    section = replace_cells(
        adjusted_section,
        conclusions=CONCLUSION | {"adjusted_for": "age, Sex (1=M, 2=F)"},
        comparisons={"q": q_values},
    )
    assert section.primary.conclusion_text == (
        "Yes. The best configuration is 2-1, the vote of FA, MD, with an estimated AUC of 0.80 "
        "(95% interval 0.65 to 0.90) in unseen participants, adjusted for age and Sex (1=M, 2=F); "
        "the unadjusted AUC is 0.88 (95% interval 0.77 to 0.95). It outperforms FA alone and the "
        "concatenation, but does not differ significantly from MD alone."
    )
    assert SIGNIFICANCE_LEVEL == statistics.SIGNIFICANCE_LEVEL


@pytest.mark.parametrize(
    ("cells", "opening"),
    [
        ({"ci_low": 0.3}, "Yes. The best"),
        ({"above_chance": "no"}, "No, not significantly better than chance. The best"),
        ({"above_chance": "no", "note": "A reason."}, "than chance. A reason. The best"),
        ({"above_chance": "untestable", "note": "Not in age."}, "Untestable. Not in age. The best"),
    ],
)
def test_answer_follows_the_table_whatever_the_interval(adjusted_section, cells, opening):
    text = render_first_section(replace_cells(adjusted_section, conclusions=CONCLUSION | cells))
    assert opening in text


def test_adjusted_auc_is_omitted_where_the_classes_do_not_overlap(tmp_path):
    covariates = make_covariates(age=AGES + 20 * (SUBJECT_INDICES % 2))
    section = make_ensemble_section(tmp_path, ["FA"], ["HC", "AD"], covariates=covariates)
    text = render_first_section(section) + extract_text(render_ensemble_section(section, tmp_path))
    assert "Untestable. The classes overlap too little in age" in text
    assert "which may reflect only age" in text
    assert "could not be matched well enough in age" in text
    assert not re.search(r"\b(nan|adjusted AUC)\b", text, re.IGNORECASE)
    assert not re.search("luck|selection bias|bias-corrected", text)


def test_paper_conclusion_makes_no_claim_about_unseen_subjects(adjusted_section):
    rows = {name: {"protocol": "paper"} for name in vars(adjusted_section.tables)}
    rows["conclusions"] |= {"metric": "auc", "above_chance": "untestable", "adjusted_for": ""}
    section = replace_cells(adjusted_section, **rows)
    section = replace(section, tables=replace(section.tables, added_value=pd.DataFrame()))
    evaluation = OVERVIEW["evaluation"] | {"protocols": ["paper"]}
    page_text = render_first_section(section, evaluation=evaluation)
    assert "The AUC is not adjusted for age." in page_text
    assert "Untested: only the nested protocol estimates it." in page_text
    text = section.primary.conclusion_text
    assert text.startswith("In this replication")
    assert "overstates" in text
    assert "estimated" not in text


@pytest.mark.parametrize(("answer", "word"), [("yes", "Yes"), ("no", "Not significantly")])
def test_added_value_follows_the_table(adjusted_section, answer, word):
    cells = {"baseline": 0.63, "combined": 0.81, "difference": 0.18, "ci_low": -0.02}
    cells |= {"ci_high": 0.3, "configuration": "1-1", "adds_value": answer}
    assert (
        f"Does imaging add to the covariates? {word}. The AUC is 0.63 from age and 0.81 with 1-1 "
        "added: a difference of 0.18 (95% interval −0.02 to 0.30)."
    ) in render_first_section(replace_cells(adjusted_section, added_value=cells))


@pytest.mark.parametrize(
    ("result", "p", "phrase"),
    [
        ("yes", 0.004, "Yes: corrected p = 0.004 over 999 permutations."),
        ("no", 0.051, "No: corrected p = 0.051 over 999 permutations."),
        (
            "untestable",
            0.5,
            "Untestable: corrected p = 0.500 over 999 permutations, which changed 4%",
        ),
    ],
)
def test_permutation_result_follows_the_table(adjusted_section, result, p, phrase):
    row = {"configuration": "2-1", "metric": "adjusted_auc", "protocol": "nested"}
    section = replace_cells(
        adjusted_section,
        conclusions=CONCLUSION | {"permutation_test": result, "permutation_p": p},
        permutations={name: [cell] for name, cell in row.items()}
        | {"permutations": 999, "moved": 0.04},
    )
    assert phrase in render_first_section(section)


def test_clinical_scores_are_not_called_imaging(adjusted_section):
    groups = [{"name": "FA", "content": "imaging"}, {"name": "MD", "content": "clinical"}]
    section = replace_cells(adjusted_section, conclusions=CONCLUSION)
    text = render_first_section(section, groups=groups)
    caveat = "MD holds clinical variables, so this is not an imaging result."
    assert caveat in text
    assert not re.search("imaging|these scans|in the brain", text.replace(caveat, ""))


@pytest.mark.parametrize("covariates", [["age"], []])
def test_balance_is_a_standardized_difference_and_unadjusted_columns_are_named(
    adjusted_section, covariates
):
    controls, patients = AGES[0::4], AGES[2::4]
    pooled_sd = np.sqrt((controls.var(ddof=1) + patients.var(ddof=1)) / 2)
    smd = abs(patients.mean() - controls.mean()) / pooled_sd
    text = render_first_section(adjusted_section, covariates=covariates)
    assert f"differ most in age (standardised mean difference {smd:.2f})" in text
    assert ("The AUC is not adjusted for age." in text) == (not covariates)
    overview = OVERVIEW | {"covariates": covariates}
    summary = ConfoundingSummary(adjusted_section.tables, overview["contrasts"][0], overview)
    assert f"{smd:.2f}</td>" in render_confounding(summary, overview)


def test_cohort_section_lists_covariates_and_clusters_as_text():
    families = {"reason": "the family column <i>", "subject_ids": [["a", "b"], ["c", "d", "<e>"]]}
    notes = {"covariate_notes": ["<b>89+ is read as 89."], "cluster_notes": ["FID is ignored."]}
    text = extract_text(render_cohort_section(OVERVIEW | notes | {"clusters": [families]}, {}))
    assert "the AUC is adjusted for age. age was detected" in text
    assert "the family column <i> a, b; c, d, <e> 5 2" in text
    assert all(note in text for (note,) in notes.values())


def interpolate_roc_curve(is_positive, probability, weights):
    """Return scikit-learn's curve at `FALSE_POSITIVE_RATES`, at the top of each vertical step."""
    false_rates, true_rates, _ = roc_curve(is_positive, probability, sample_weight=weights)
    return np.interp(FALSE_POSITIVE_RATES + 1e-9, false_rates, true_rates)


def test_roc_curves_match_scikit_learn_with_ties_and_zero_weights():
    rng, is_positive = np.random.default_rng(0), np.arange(80) % 2 == 1
    probabilities = (rng.normal(size=(3, 80)) + is_positive).round(1)
    weights = np.array([np.ones(80), rng.random(80), rng.poisson(1, 80)])
    curves = zip(weights, *compute_roc_curves(probabilities, is_positive, weights), strict=True)
    for row, sensitivities, area in curves:
        expected = [interpolate_roc_curve(is_positive, values, row) for values in probabilities]
        np.testing.assert_allclose(sensitivities, np.mean(expected, axis=0), atol=1e-6)
        aucs = [roc_auc_score(is_positive, values, sample_weight=row) for values in probabilities]
        assert area == pytest.approx(np.mean(aucs))


def test_calibration_curve_matches_scikit_learn():
    rng = np.random.default_rng(0)
    probability = rng.random(300).round(2)
    is_positive = rng.random(300) < probability**2
    expected = calibration_curve(is_positive, probability, n_bins=7, strategy="quantile")
    np.testing.assert_allclose(
        compute_calibration_curve(probability, is_positive, 7), expected[::-1]
    )


def test_figure_shows_pooled_weighted_roc_and_calibrated_probabilities(adjusted_section):
    squares = adjusted_section.tables.predictions["probability"] ** 2
    section = replace_cells(adjusted_section, predictions={"calibrated_probability": squares})
    roc_axes, calibration_axes = plot_roc_and_calibration(section, "nested").axes
    primary = section.primary
    rows = primary.best_predictions.merge(section.tables.scans).assign(unit_weight=1)
    for line, column in zip(roc_axes.lines[1:], ["overlap_weight", "unit_weight"], strict=False):
        expected = [
            interpolate_roc_curve(repeat["label"] == "AD", repeat["probability"], repeat[column])
            for _, repeat in rows.groupby("repeat")
        ]
        np.testing.assert_allclose(line.get_ydata()[1:], np.mean(expected, axis=0), atol=1e-6)
    _, area = RocCurves(section.tables, section.classes).compute_curve(primary.best_label, 1)
    assert area == pytest.approx(primary.get_mean_score(primary.best_label, "adjusted_auc"))

    expected = calibration_curve(
        rows["label"] == "AD", rows["calibrated_probability"], n_bins=3, strategy="quantile"
    )
    np.testing.assert_allclose(calibration_axes.lines[1].get_data(), expected[::-1])


def test_roc_band_resamples_clusters_not_scans(adjusted_section):
    def compute_band(tables):
        return RocCurves(tables, adjusted_section.classes).compute_band("1-2", 1)

    tables = adjusted_section.tables
    copies = {
        name: pd.concat([table.assign(visit=table["visit"] + suffix) for suffix in "abcd"])
        for name, table in (("scans", tables.scans), ("predictions", tables.predictions))
    }
    low, high = band = compute_band(tables)
    curve, _ = RocCurves(tables, adjusted_section.classes).compute_curve("1-2", 1)
    assert (low <= curve + 1e-6).all() and (curve <= high + 1e-6).all()
    np.testing.assert_allclose(compute_band(replace(tables, **copies)), band, atol=1e-6)
    copies["scans"]["cluster"] = np.arange(240)
    narrow_low, narrow_high = compute_band(replace(tables, **copies))
    assert np.mean(narrow_high - narrow_low) < 0.7 * np.mean(high - low)


def test_report_without_covariates_has_only_the_unadjusted_auc(tmp_path):
    section = make_ensemble_section(tmp_path, ["FA"], ["HC", "AD"])
    text = render_first_section(section, covariates=[])
    assert f"AUC of {section.primary.get_mean_score('1-1'):.2f} (95% interval" in text
    assert "Untested: there are no covariates." in text
    assert "adjusted AUC" not in text


def test_multiclass_errors_are_counted_by_class_and_by_subject(tmp_path):
    classes = ["NA", "007", "AD"]
    primary = make_ensemble_section(tmp_path, ["FA"], classes).primary
    rows = primary.tables.predictions
    predicted = rows.filter(regex="^probability_").idxmax(axis=1).str.removeprefix("probability_")
    expected = confusion_matrix(rows["label"], predicted, labels=classes)
    np.testing.assert_array_equal(primary.confusion_matrix, expected / 2)

    subjects = primary.misclassified_subjects.set_index("id")
    wrong_rows = rows.assign(predicted=predicted)[predicted != rows["label"]]
    assert subjects["wrong"].to_dict() == wrong_rows["id"].value_counts().to_dict()
    assert subjects["wrong"].is_monotonic_decreasing
    assert set(subjects["tests"]) == {4}
    for subject_id, subject_rows in wrong_rows.groupby("id"):
        assert subjects["taken_for"][subject_id] in subject_rows["predicted"].mode().tolist()


def test_section_with_30_groups_abbreviates_conclusion_and_escapes_names(tmp_path):
    groups = [f"group {index:02} " + "w" * 31 for index in range(30)]
    classes = ["<script>alert(1)</script>", "$\\q$ " + "W" * 35]
    listed_votes = list(combinations(groups, 2))[:33]
    section = make_ensemble_section(tmp_path, groups, classes, listed_votes)
    assert len(section.configurations) == 66
    conclusion = replace_cells(section, conclusions={"above_chance": "yes"}).primary.conclusion_text
    assert len(conclusion) < 500
    assert "single groups" in conclusion

    page = render_ensemble_section(section, tmp_path)
    assert "<script" not in page
    assert all(name in html.unescape(page) for name in classes + groups)
    assert "the 20 best by AUC" in page
    widths = {re.search(r'width="(.*?)"', svg.read_text())[1] for svg in tmp_path.glob("*.svg")}
    assert widths == {"648pt"}


def render_methods_text(studies, grids, has_added_value=False, **overview_values):
    overview = {
        **OVERVIEW,
        **overview_values,
        "studies": {
            name: {"groups": ["FA"], "balancing": ["none"], "repeats": 1, **settings}
            for name, settings in studies.items()
        },
        "grids": grids,
    }
    return render_methods_section(
        overview, {"versions": {"brainvote": "1"}}, False, has_added_value
    )


@pytest.mark.parametrize(
    ("overview_values", "is_adjusted"),
    [
        ({}, True),
        ({"covariates": []}, False),
        ({"evaluation": OVERVIEW["evaluation"] | {"protocols": ["paper"]}}, False),
    ],
)
def test_methods_section_describes_the_adjustment_only_if_it_ran(overview_values, is_adjusted):
    studies, grids = {"ensemble": {"models": ["svm"]}}, {"svm": {}}
    text = render_methods_text(studies, grids, is_adjusted, **overview_values)
    for phrase in ("overlap weights (Li et al., 2018)", "Zaslavsky", "Added value"):
        assert (phrase in text) == is_adjusted
    assert not re.search("bias correction|famil(y|ies) column|permut", text)


def test_newly_registered_family_appears_and_unused_families_do_not(tmp_path, monkeypatch):
    entry = replace(MODELS["svm"], display_name="Probit", description="a probit regression")
    monkeypatch.setitem(MODELS, "probit", entry)
    grids = {name: {"penalty": [0.5, 2]} for name in MODELS}
    text = render_methods_text({"ensemble": {"models": ["probit"]}}, grids)
    assert "(a probit regression)" in text
    assert "<td>Probit</td><td>penalty: 0.5, 2</td>" in text

    section = make_ensemble_section(tmp_path, ["FA"], ["HC", "AD"], model_name="probit")
    page = re.sub(r'src="[^"]*"', "", render_ensemble_section(section, tmp_path))
    assert "<th>Probit</th>" in page
    for unused in (MODELS[name] for name in MODELS if name != "probit"):
        assert unused.display_name not in text + page
        assert unused.description not in text + page


@pytest.mark.parametrize(
    ("methods", "expected_families"),
    [(["knn-rfe-pca"], []), (["svm"], ["SVM"]), (["pca", "svm"], ["SVM", "Random forest"])],
)
def test_methods_section_lists_grids_of_selection_methods(methods, expected_families):
    grids = {name: {"penalty": [1]} for name in MODELS}
    text = render_methods_text({"selection": {"methods": methods}}, grids)
    assert re.findall(r"<td>([^<]*)</td><td>penalty", text) == expected_families
    assert ("Recursive feature elimination" in text) == ("knn-rfe-pca" in methods)
    assert ("Principal components (PCA)" in text) == (methods != ["svm"])
