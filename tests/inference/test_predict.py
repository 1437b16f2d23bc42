"""`brainvote predict` on tables and finished maps."""

import hashlib
import shutil
import zipfile

import nibabel
import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn import metrics

from predicting import (
    compute_max_probability_difference,
    get_prediction_error,
    predict_sheet,
    train_without_first_fold,
)
from studies import (
    AFFINE,
    SHAPE,
    SMALL_GRIDS,
    StudyDirectory,
    read_result_table,
    run_snakemake,
    save_image,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("predict")]


@pytest.fixture(scope="module")
def holdout(tmp_path_factory):
    """A study with confounds and two sites, and a copy trained without its first test fold."""
    study = StudyDirectory(tmp_path_factory.mktemp("Anna's tables")).add_maps()
    study.sheet["sex"] = list("FMM") * 8
    study.sheet["site"] = ["north", "south"] * 12
    study.sheet["kin"] = range(24)
    study.sheet.loc[22:, "diagnosis"] = "dementia"
    study.table.loc[::5, "f3"] = ""
    study.config |= {
        "columns": {"site": "site", "family": "kin"},
        "classes": {"AD": ["AD", "dementia"]},
        "confounds": ["age", "sex"],
        "ensemble": {"models": ["svm"], "balancing": ["weights"]},
        "models": SMALL_GRIDS,
    }
    return train_without_first_fold(study, tmp_path_factory.mktemp("trained") / "Anna's study")


def compute_checksums(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def test_predictions_match_cross_validation_fold(holdout, tmp_path):
    before = compute_checksums(holdout.trained_directory)
    actual = predict_sheet(holdout.trained_directory, holdout.test_sheet, tmp_path)
    assert compute_max_probability_difference(actual, holdout.expected) < 1e-4
    assert (
        actual["predicted"].tolist() == np.where(actual["probability"] > 0.5, "AD", "HC").tolist()
    )
    best_configuration = read_result_table(holdout.trained_directory, "winners").query(
        "protocol == 'nested'"
    )["configuration"]
    assert set(actual.query("best")["configuration"]) == set(best_configuration)
    assert compute_checksums(holdout.trained_directory) == before


def test_single_subject_prediction_equals_batch_prediction(holdout, tmp_path):
    batch = predict_sheet(holdout.trained_directory, holdout.test_sheet, tmp_path)
    assert (tmp_path / "out-validation.tsv").exists()
    single = predict_sheet(
        holdout.trained_directory, holdout.test_sheet[-1:].drop(columns="diagnosis"), tmp_path
    )
    assert single.equals(batch[-len(single) :].reset_index(drop=True))
    assert not (tmp_path / "out-validation.tsv").exists()


def test_age_without_its_decimal_mark_is_flagged(holdout, tmp_path):
    sheet = holdout.test_sheet.assign(age=[752, *holdout.test_sheet["age"][1:]])
    flags = predict_sheet(holdout.trained_directory, sheet, tmp_path).query("best")["flag"].tolist()
    assert flags[0] == "its confounds are far from the training data"
    assert not any(flags[1:])


def test_sheet_features_are_read_from_new_sheet(study, tmp_path, capsys):
    study.config["groups"] = {"age": {"table": study.config["samples"], "columns": ["age"]}}
    study.config |= {"ensemble": {"models": ["svm"], "balancing": ["none"]}, "models": SMALL_GRIDS}
    study.write()
    (tmp_path / "new").mkdir()
    sheet = pd.DataFrame({"participant_id": ["x", "y"], "age": [60, 80]})
    actual = predict_sheet(study.directory, sheet, tmp_path / "new")
    assert set(actual["id"]) == {"x", "y"}
    assert f"Reading age from {tmp_path / 'new/new.tsv'}" in capsys.readouterr().out


def test_model_file_contains_no_subject_ids(holdout):
    with zipfile.ZipFile(holdout.trained_directory / "results/model.npz") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert "north".encode("utf-32-le") in content
    assert not any("sub-".encode(encoding) in content for encoding in ("utf-8", "utf-32-le"))


def test_validation_matches_scikit_learn_and_excludes_training_subjects(holdout, tmp_path, capsys):
    sheet = holdout.study.sheet.copy()
    unlabeled_index = holdout.test_sheet.index[0]
    sheet.loc[unlabeled_index, "diagnosis"] = ""
    actual = predict_sheet(holdout.trained_directory, sheet, tmp_path)
    assert actual["id"].nunique() == 24
    output = capsys.readouterr()
    assert all(
        (row.participant_id in output.err) != (row.Index in holdout.test_sheet.index)
        for row in sheet.itertuples()
    )
    assert "Validation on 7 new subjects" in output.out
    table = pd.read_csv(tmp_path / "out-validation.tsv", sep="\t")
    table = table.set_index(["configuration", "metric"])
    validated = holdout.test_sheet.drop(index=unlabeled_index)
    is_patient = validated["diagnosis"] != "HC"
    for label, rows in actual[actual["id"].isin(validated["participant_id"])].groupby(
        "configuration"
    ):
        predicted = rows["predicted"] == "AD"
        expected = {
            "accuracy": metrics.accuracy_score(is_patient, predicted),
            "precision": metrics.precision_score(is_patient, predicted, zero_division=0),
            "recall": metrics.recall_score(is_patient, predicted),
            "specificity": metrics.recall_score(is_patient, predicted, pos_label=False),
            "balanced_accuracy": metrics.balanced_accuracy_score(is_patient, predicted),
            "auc": metrics.roc_auc_score(is_patient, rows["probability"]),
        }
        assert table.loc[label, "value"].to_dict() == pytest.approx(expected)
    assert (table["ci_low"] <= table["value"]).all()
    assert (table["value"] <= table["ci_high"]).all()
    winners = read_result_table(holdout.trained_directory, "winners").query("protocol == 'nested'")
    # The new cohort is scored without adjustment, so the unadjusted scores are what to expect.
    winners = winners.query("metric != 'adjusted_auc'")
    np.testing.assert_allclose(table.query("best")["expected"], winners["corrected"])


def test_files_beside_sheet_take_precedence_and_outliers_are_flagged(holdout, tmp_path, capsys):
    table = holdout.study.table.iloc[:, ::-1].assign(diagnosis="HC", remark="any text")
    outlier_index = holdout.test_sheet.index[1]
    table.loc[outlier_index, "f0":"f0"] = 50
    table.loc[outlier_index, "f1":"f1"] = 50
    table.to_csv(tmp_path / "fa.csv", index=False)
    actual = predict_sheet(holdout.trained_directory, holdout.test_sheet, tmp_path)
    flags = actual.query("best").set_index("id")["flag"]
    assert flags[flags != ""].to_dict() == {
        f"sub-{outlier_index:02}": "far from the training data in FA"
    }
    assert f"sub-{outlier_index:02}: far from" in capsys.readouterr().out
    unflagged = actual[actual["flag"] == ""]
    assert (
        compute_max_probability_difference(
            unflagged, holdout.expected.query(f"id != 'sub-{outlier_index:02}'")
        )
        < 1e-4
    )


def test_standalone_model_reads_4d_image_and_detects_training_scans(holdout, tmp_path, capsys):
    model = shutil.copy(holdout.trained_directory / "results/model.npz", tmp_path / "shared.npz")
    study, subject_ids = holdout.study, [f"new-{index:02}" for index in range(24)]
    study.table.assign(participant_id=subject_ids).to_csv(tmp_path / "other.csv", index=False)
    save_image(tmp_path / "all.nii.gz", np.moveaxis(study.volumes[::-1], 0, -1))
    groups = {"FA": {"table": "other.csv"}, "MD": {"maps": "all.nii.gz", "ids": subject_ids[::-1]}}
    (tmp_path / "sources.yaml").write_text(yaml.safe_dump({"groups": groups}))
    sheet = study.sheet.assign(participant_id=subject_ids)
    actual = predict_sheet(model, sheet, tmp_path, "--sources", tmp_path / "sources.yaml")
    actual["id"] = actual["id"].str.replace("new", "sub")
    test_rows = actual[actual["id"].isin(holdout.test_sheet["participant_id"])]
    assert compute_max_probability_difference(test_rows, holdout.expected) < 1e-4
    assert "Validation on 8 new subjects" in capsys.readouterr().out


def test_all_input_errors_are_reported_together(holdout, tmp_path, capsys):
    sheet = holdout.study.sheet[:4].astype(str)
    sheet.loc[0, "site"], sheet.loc[1, "sex"], sheet.loc[2, "age"] = "east", "X", ""
    sheet.loc[3, "age"] = "old"
    holdout.study.table[1:].drop(columns="f7").to_csv(tmp_path / "fa.csv", index=False)
    for subject, shift in zip(sheet["participant_id"], (0, 0, 5), strict=False):
        affine = nibabel.affines.from_matvec(AFFINE[:3, :3], [shift, 0, 0])
        save_image(tmp_path / f"{subject}.nii.gz", np.ones(SHAPE), affine)
    output = get_prediction_error(holdout.trained_directory, sheet, tmp_path, capsys)
    for expected in (
        "site is 'east' in row 2 (sub-00)",
        "sex is 'X' in row 3 (sub-01)",
        "no age in row 4 (sub-02)",
        "row 5 (sub-03) has 'old'",
        "lacks the study's features f7",
        "sub-00 is not in",
        "(sub-02) is off the grid",
        f"sub-03 has no {tmp_path}",
    ):
        assert expected in output


def test_maps_with_different_voxel_size_are_rejected(holdout, tmp_path, capsys):
    save_image(tmp_path / "sub-00.nii.gz", np.ones((12, 14, 16)), np.eye(4))
    assert "off the study's grid" in get_prediction_error(
        holdout.trained_directory, holdout.study.sheet[:1], tmp_path, capsys
    )


def test_model_is_trained_on_demand_unless_results_would_change(holdout, tmp_path, capfd):
    directory = shutil.copytree(holdout.trained_directory, tmp_path / "study")
    model, config = directory / "results/model.npz", (directory / "config.yaml").read_text()
    model.unlink()
    before = compute_checksums(directory / "results/tables")
    (directory / "config.yaml").write_text(config.replace("repeats: 1", "repeats: 2"))
    assert "would change them" in get_prediction_error(
        directory, holdout.test_sheet, tmp_path, capfd
    )
    (directory / "config.yaml").write_text(config)
    assert (
        compute_max_probability_difference(
            predict_sheet(directory, holdout.test_sheet, tmp_path), holdout.expected
        )
        < 1e-4
    )
    assert compute_checksums(directory / "results/tables").items() >= before.items()


def test_existing_model_is_rebuilt_after_config_change(holdout):
    dry_run = run_snakemake(
        holdout.trained_directory, "--dry-run", "--config", "models={svm: {C: [1]}}"
    )
    assert "rule write_model_file" in dry_run.stdout + dry_run.stderr
