"""An end-to-end run with three classes, confounds, sites and permutations, in both studies."""

import html
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from brains import add_grey_matter
from studies import SMALL_GRIDS, StudyDirectory, read_result_table, run_snakemake

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("multiclass")]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    study = StudyDirectory(tmp_path_factory.mktemp("multiclass"))
    study.sheet["diagnosis"] = ["HC", "MCI", "AD"] * 8
    study.sheet["scanner"] = ["<i>a"] * 12 + ["b"] * 12
    study.table.iloc[:, 1:] = study.values + 3 * (np.arange(24) % 3)[:, None]
    add_grey_matter(study, loss=0)
    study.config["groups"] |= {"FA": {"table": "fa.csv"}}
    study.config |= {
        "contrasts": [["HC", "MCI", "AD"]],
        "columns": {"site": "scanner"},
        "confounds": ["age"],
        "ensemble": {"models": ["svm"], "balancing": ["none"]},
        "selection": {"methods": ["svm"], "balancing": ["weights"]},
        "models": SMALL_GRIDS,
    }
    study.config["evaluation"] |= {"repeats": 1, "protocols": ["nested"], "permutations": 21}
    run_snakemake(study.write().directory)
    return study


def test_predictions_have_a_probability_for_each_class(finished):
    predictions = read_result_table(finished.directory, "predictions")
    columns = [f"probability_{name}" for name in ("HC", "MCI", "AD")]
    calibrated_columns = [f"calibrated_{name}" for name in columns]
    assert predictions.columns.tolist()[-6:] == columns + calibrated_columns
    np.testing.assert_allclose(predictions[columns].sum(axis=1), 1)


def test_leave_site_out_tests_one_site_in_each_fold(finished):
    rows = read_result_table(finished.directory, "predictions").query(
        "protocol == 'leave-site-out'"
    )
    sites = rows["id"].map(finished.sheet.set_index("participant_id")["scanner"])
    assert sites.groupby(rows["fold"]).agg(set).tolist() == [{"<i>a"}, {"b"}]
    assert set(rows["study"]) == {"ensemble", "selection"}


def test_true_difference_exceeds_every_permutation(finished):
    rows = read_result_table(finished.directory, "permutations").query("metric == 'auc'")
    rows = rows.set_index("configuration")
    assert set(rows["permutations"]) == {21}
    assert rows.loc[["1-2", "svm"], "p_corrected"].tolist() == pytest.approx([1 / 22] * 2)
    assert rows["null_mean"].tolist() == pytest.approx([0.5] * 7, abs=0.08)
    assert (rows["p"] <= rows["p_corrected"]).all()


def test_conclusions_hold_the_permutation_test_of_the_adjusted_auc(finished):
    conclusions = read_result_table(finished.directory, "conclusions")
    assert conclusions["protocol"].tolist() == ["nested", "leave-site-out"] * 2
    assert conclusions["permutation_test"].notna().tolist() == [True, False] * 2
    assert set(conclusions["adjusted_for"]) == {"age, scanner"}
    permutations = read_result_table(finished.directory, "permutations")
    rows = conclusions.merge(permutations, on=["study", "protocol", "configuration", "metric"])
    assert rows["metric"].tolist() == ["adjusted_auc"] * 2
    assert rows["permutation_p"].tolist() == rows["p_corrected"].tolist()


def test_confounds_table_scores_each_confound(finished):
    rows = read_result_table(finished.directory, "confounds").query("metric == 'auc'")
    assert rows["variable"].tolist() == ["age", "scanner", "all together"]
    assert rows["mean"].max() < 0.7


def read_report_text(study):
    page = (study.directory / "results/report.html").read_text()
    assert "<i>" not in page
    return html.unescape(" ".join(re.sub(r"<[^>]*>", " ", page).split()))


def test_report_states_conclusion_adjustments_and_confusion_matrix(finished):
    text = read_report_text(finished)
    assert "Can these scans tell HC, MCI and AD apart?" in text
    assert "corrected p = 0.045 over 21 permutations" in text
    assert "Regressed out: age. Site means removed: scanner." in text
    assert "Where in the brain? Ensemble: In FA, " in text
    assert "Called HC Called MCI Called AD" in text
    assert (
        "volumes (not clearly above chance) This classifier is not clearly better than chance"
        in text
    )


def test_report_scores_each_site(finished):
    rows = read_result_table(finished.directory, "predictions")
    rows = rows.query("protocol == 'leave-site-out' and configuration == 'svm'")
    for site, (_, site_rows) in zip(["<i>a", "b"], rows.groupby("fold"), strict=True):
        aucs = [
            roc_auc_score(site_rows["label"] == name, site_rows[f"probability_{name}"])
            for name in ("HC", "MCI", "AD")
        ]
        assert f"{site} 4 / 4 / 4 {np.mean(aucs):.2f}" in read_report_text(finished)


def test_methods_text_cites_only_the_methods_that_ran(finished):
    methods = read_report_text(finished).rpartition("We analysed")[2]
    assert f"NumPy {np.__version__}" in methods
    assert "21 permutations" in methods
    assert [methods.count(name) for name in ("Johnson", "Westfall", "Zien")] == [0, 2, 2]
    assert "Each site's mean was removed by least squares" in methods
    assert not re.search("Tract-based|DARTEL|hardness|forest|RF-AUC-Cor", methods)


def test_removed_group_leaves_no_importance_map(finished):
    def list_mapped_studies():
        return {path.parts[-3] for path in directory.glob("*/*/volumes_importance.nii.gz")}

    directory = finished.directory / "results/importance"
    assert list_mapped_studies() == {"ensemble", "selection"}
    run_snakemake(finished.directory, "results/importance", "--config", "ensemble={groups: [FA]}")
    assert list_mapped_studies() == {"selection"}
    assert len(pd.read_csv(directory / "groups.tsv", sep="\t")) == 3
