"""End-to-end runs of the workflow on a small study."""

import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from brainvote.utils.io import write_atomically
from studies import (
    AFFINE,
    SMALL_GRIDS,
    StudyDirectory,
    read_result_table,
    run_snakemake,
    save_image,
)

KEY_COLUMNS = ["study", "contrast", "protocol", "balancing"]
SPECIAL_LABEL = "<b>A/D $(x) $y$ {z}'"

pytestmark = pytest.mark.xdist_group("workflow")


def make_study(directory):
    directory.mkdir()
    study = StudyDirectory(directory).add_maps()
    study.sheet["diagnosis"] = study.sheet["diagnosis"].replace("AD", SPECIAL_LABEL)
    study.config["groups"]["my MD"] = study.config["groups"].pop("MD")
    study.config |= {
        "contrasts": [["HC", SPECIAL_LABEL]],
        "exclude": ["sub-00"],
        "ensemble": {"balancing": ["none", "iht"]},
        "models": SMALL_GRIDS,
    }
    return study.write()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    study = make_study(tmp_path_factory.mktemp("run") / "Anna's study")
    run_snakemake(study.directory)
    return study


def count_pending_jobs(study):
    output = run_snakemake(study.write().directory, "--dry-run")
    return Counter(
        re.findall(r"^(?:local)?rule (\w+):", output.stdout + output.stderr, re.MULTILINE)
    )


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        (
            "predictions",
            "configuration repeat fold id visit label probability calibrated_probability",
        ),
        ("scores", "configuration repeat fold metric value"),
        ("summary", "configuration members metric mean sd ci_low ci_high rule"),
        ("comparisons", "metric test better worse difference p q"),
        ("choices", "group repeat fold model parameters inner_score chosen"),
        ("winners", "configuration members metric mean corrected ci_low ci_high"),
        ("folds", "repeat fold id visit role inner_fold"),
        (
            "conclusions",
            "configuration metric estimate ci_low ci_high above_chance adjusted_for unadjusted_auc "
            "unadjusted_ci_low unadjusted_ci_high effective_sample_size note permutation_test "
            "permutation_p",
        ),
    ],
)
def test_tables_have_their_columns_and_every_branch(finished, name, columns):
    table = read_result_table(finished.directory, name)
    assert table.columns.tolist() == KEY_COLUMNS + columns.split()
    assert table[KEY_COLUMNS].drop_duplicates().to_numpy().tolist() == [
        ["ensemble", f"HC-vs-{SPECIAL_LABEL}", protocol, balancing]
        for protocol in ("nested", "paper")
        for balancing in ("none", "iht")
    ]


def test_scores_and_summary_follow_from_the_predictions(finished):
    keys = ["protocol", "balancing", "configuration", "repeat", "fold"]
    predictions = read_result_table(finished.directory, "predictions")
    expected = predictions.groupby(keys).apply(
        lambda fold: roc_auc_score(fold["label"] == SPECIAL_LABEL, fold["probability"])
    )
    scores = (
        read_result_table(finished.directory, "scores").query("metric == 'auc'").set_index(keys)
    )
    np.testing.assert_allclose(scores["value"].sort_index(), expected)
    summary = (
        read_result_table(finished.directory, "summary")
        .query("metric == 'auc'")
        .set_index(keys[:3])
    )
    np.testing.assert_allclose(
        summary[["mean", "sd"]].sort_index(), expected.groupby(keys[:3]).agg(["mean", "std"])
    )
    assert expected["nested", "none", "2-1"].mean() > 0.9


def test_classes_of_disjoint_ages_are_untestable_but_have_an_added_value(finished):
    conclusions = read_result_table(finished.directory, "conclusions").set_index("protocol")
    assert set(conclusions["above_chance"]) == {"untestable"}
    assert set(conclusions.loc["nested", "metric"]) == {"adjusted_auc"}
    assert conclusions.loc["nested", "note"].str.contains("overlap too little in age").all()
    assert set(conclusions.loc["paper", "metric"]) == {"auc"}
    added_value = read_result_table(finished.directory, "added_value")
    columns = "configuration metric baseline combined difference ci_low ci_high p"
    assert added_value.columns.tolist()[:12] == KEY_COLUMNS + columns.split()
    assert added_value["protocol"].tolist() == ["nested"] * 2
    assert (added_value["baseline"] > 0.9).all() and (added_value["p"] > 0.05).all()


def test_only_paper_undersampling_leaves_subjects_untested(finished):
    predictions = read_result_table(finished.directory, "predictions")
    subject_counts = predictions.groupby(["protocol", "balancing"])["id"].nunique()
    assert subject_counts.tolist() == [23, 23, 20, 23]
    full_cohort = predictions.query("protocol == 'nested' or balancing == 'none'")
    assert (full_cohort.groupby(["repeat", "id"])["fold"].nunique() == 1).all()
    assert predictions.set_index("id")["label"]["sub-23"].eq(SPECIAL_LABEL).all()


def test_saved_folds_match_the_predictions(finished):
    keys = ["protocol", "balancing", "repeat", "fold", "id"]
    folds = read_result_table(finished.directory, "folds")
    predicted = read_result_table(finished.directory, "predictions").query("configuration == '1-1'")
    assert (
        folds.query("role == 'test'")[keys].to_numpy().tolist()
        == predicted[keys].to_numpy().tolist()
    )
    nested = folds.query("protocol == 'nested'")
    assert (nested["inner_fold"].isna() == (nested["role"] == "test")).all()


def test_family_with_the_lowest_loss_is_chosen(finished):
    choices = read_result_table(finished.directory, "choices")
    folds = choices.groupby(["protocol", "balancing", "group", "repeat", "fold"])
    assert (folds["chosen"].sum() == 1).all()
    assert choices.loc[folds["inner_score"].idxmin(), "chosen"].all()
    paper = choices.query("protocol == 'paper'").groupby(["balancing", "group", "model"])
    assert (paper["inner_score"].nunique() == 1).all()


def test_report_starts_with_the_conclusion_is_self_contained_and_escapes_names(finished):
    page = (finished.directory / "results/report.html").read_text()
    winner = read_result_table(finished.directory, "winners").query("metric == 'auc'").iloc[0]
    conclusion = re.search(r"<p[^>]*>(.*?)</p>", page)[1]
    assert f"is {winner['configuration']}, " in conclusion
    assert f"AUC of {winner['corrected']:.2f}" in conclusion
    assert "named in `exclude`" in page
    assert "<b>A/D" not in page
    assert "&lt;b&gt;A/D $(x)" in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    figures = Counter(path.suffix for path in (finished.directory / "results/figures").glob("HC*"))
    assert figures == {".png": page.count("<img"), ".svg": page.count("<img")}


def test_small_groups_are_exported(finished):
    table = pd.read_csv(finished.directory / "results/features/FA.tsv", sep="\t")
    assert table["id"].tolist() == finished.subject_ids[1:]
    np.testing.assert_allclose(table.iloc[:, 2:], finished.values[1:])


def test_edit_reruns_only_the_affected_jobs(finished):
    finished.sheet = finished.sheet.iloc[::-1].assign(unused=1)
    assert count_pending_jobs(finished) == {}

    downstream_jobs = {"evaluate_branch": 4, "concatenate_tables": 1, "all": 1}
    downstream_jobs |= {"compute_importance": 1, "write_report": 1}
    finished.config["models"] = {**SMALL_GRIDS, "svm": {"C": [3]}}
    assert count_pending_jobs(finished) == {"cross_validate": 4 * 3, **downstream_jobs}
    finished.config["models"] = SMALL_GRIDS

    finished.sheet.loc[1, "diagnosis"] = SPECIAL_LABEL
    jobs = count_pending_jobs(finished)
    assert (jobs["make_outer_splits"], jobs["cross_validate"], jobs["read_features"]) == (1, 36, 0)
    finished.sheet.loc[1, "diagnosis"] = "HC"

    finished.table.loc[1, "f0"] = 9
    assert count_pending_jobs(finished)["read_features"] == 1


@pytest.mark.slow
def test_one_core_and_another_row_order_give_the_same_predictions(finished, tmp_path):
    study = make_study(tmp_path / "again")
    study.sheet = study.sheet.sample(frac=1, random_state=0)
    study.table = study.table.iloc[::-1]
    study.config |= {"ensemble": {"balancing": "iht"}}
    study.config["evaluation"]["protocols"] = ["nested"]
    command = [Path(sys.executable).with_name("brainvote"), "run", study.write().directory]
    subprocess.run([*command, "results/tables/predictions.tsv", "--cores", "1"], check=True)
    first = read_result_table(finished.directory, "predictions").query(
        "protocol == 'nested' & balancing == 'iht'"
    )
    pd.testing.assert_frame_equal(
        read_result_table(study.directory, "predictions"),
        first.reset_index(drop=True),
        check_exact=True,
    )


def test_invalid_input_stops_before_any_job_with_every_error(study):
    study.add_maps()
    study.config |= {"contrasts": [["HC", "AD"], ["HC", "MCI"]], "evaluaton": {}}
    study.config["evaluation"]["folds"] = 12
    study.sheet.loc[24] = study.sheet.loc[0]
    study.table.loc[2, "f3"] = "high"
    study.table = study.table.drop(1).rename(columns={"f5": "f4"})
    Path("sub-05.nii.gz").unlink()
    save_image("sub-06.nii.gz", study.volumes[6], 1.5 * AFFINE)
    save_image("sub-07.nii.gz", np.full_like(study.volumes[7], np.nan))
    shutil.copy("sub-08.nii.gz", "sub-09.nii.gz")
    process = run_snakemake(study.write().directory, check=False)
    assert process.returncode != 0
    assert "Traceback" not in process.stderr
    assert not Path("results").exists()
    for message in [
        "`evaluaton` is not a known key",
        "the class 'MCI', which no row",
        "'AD' has too few subjects (10) for 12 folds",
        "participants.tsv repeats sub-00",
        "sub-01 is not in fa.csv",
        "'high' in row 3 (sub-02)",
        "repeats the column f4",
        "sub-05 has no sub-05.nii.gz",
        "(sub-06) is off the grid",
        "(sub-07) has 60 NaN",
        "identical data: sub-08 (sub-08.nii.gz), sub-09",
    ]:
        assert message in process.stderr


def test_dry_run_prints_the_cohort(study):
    study.sheet.loc[0, "diagnosis"] = "HC?"
    process = run_snakemake(study.write().directory, "--dry-run")
    assert "Class HC: 13 scans of 13 participants" in process.stdout + process.stderr
    assert "Excluded rows: 1, in no contrast (HC?: 1)" in process.stdout + process.stderr


def test_removed_group_leaves_no_table(study):
    run_snakemake(study.add_maps().directory, "results/features")
    del study.config["groups"]["MD"]
    run_snakemake(study.write().directory, "results/features")
    assert [path.name for path in Path("results/features").glob("*.tsv")] == ["FA.tsv"]


def test_failed_write_leaves_only_the_old_file(tmp_path):
    path = tmp_path / "summary.tsv"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), write_atomically(path) as temporary_path:
        temporary_path.write_text("half")
        raise OSError("full")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        ("summary.tsv", "old")
    ]
