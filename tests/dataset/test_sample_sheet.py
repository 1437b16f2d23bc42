"""Reading, filtering and validating the sample sheet."""

from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from brainvote.config.loading import resolve_config
from brainvote.dataset import sample_sheet
from brainvote.validation.inputs import check_study, load_config_schema
from studies import require_shared_data

SHEET_VARIANTS = {
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "commas": lambda text: text.replace("\t", ","),
    "semicolons and spaces": lambda text: text.replace("\t", " ; "),
    "title and empty rows": lambda text: "Cohort, 2026\n\t\t\n" + text.replace("\n", "\n\n"),
    "letter case": lambda text: text.replace("diagnosis", "Diagnosis").replace("HC", "hc", 3),
    "rows reversed": lambda text: "\n".join(text.split("\n")[:1] + text.split("\n")[:0:-1]),
}


def list_cohort_rows():
    return [(scan.id, scan.visit, scan.label) for scan in check_study().cohort.scans]


@pytest.mark.parametrize("variant", SHEET_VARIANTS)
def test_sheet_formatting_does_not_change_the_cohort(study, variant):
    expected, path = list_cohort_rows(), Path("participants.tsv")
    path.write_bytes(SHEET_VARIANTS[variant](path.read_text()).encode())
    assert len(expected) == 24
    assert list_cohort_rows() == expected


def test_workbook_gives_the_same_cohort_as_text(study):
    study.sheet["participant_id"] = study.table["participant_id"] = range(100, 124)
    study.write()
    expected = list_cohort_rows()
    study.sheet.to_excel("sheet.xlsx", index=False, startrow=2)
    study.config["samples"] = "sheet.xlsx"
    study.write()
    assert list_cohort_rows() == expected


def test_numeric_labels_match_in_any_notation(study):
    study.sheet["diagnosis"] = ["1"] * 7 + ["1.0"] * 7 + ["2"] * 10
    study.config["contrasts"] = [[1, 2]]
    study.write()
    assert check_study().contrasts[0].labels == [0] * 14 + [1] * 10


def test_excluded_rows_are_recorded_and_need_no_data(study):
    study.sheet.loc[[2, 3, 20, 21], "diagnosis"] = ["n/a", "FTD", "mild", "Severe"]
    study.table = study.table.drop([0, 1, 2, 3, 4])
    study.config |= {
        "keep": {"age": {"min": 57}},
        "exclude": ["SUB-04"],
        "classes": {"AD": ["mild", "severe"]},
    }
    study.write()
    validated = check_study()
    assert Counter(scan.label for scan in validated.cohort.scans) == {"HC": 9, "AD": 10}
    assert validated.cohort.exclusions == {
        "named in `exclude`": ["sub-04"],
        "filtered by `keep` on age": ["sub-00", "sub-01"],
        "no label": ["sub-02"],
        "in no contrast (FTD: 1)": ["sub-03"],
    }


def test_repeat_visits_keep_their_own_labels_and_rows(study):
    study.sheet = pd.concat([study.sheet.assign(visit=visit) for visit in ("bl", "m12", "m24")])
    study.sheet.iloc[24, 1] = "AD"
    study.table = pd.concat([study.table.assign(visit="m12", f0=7), study.table.assign(visit="BL")])
    study.config |= {
        "columns": {"visit": "visit"},
        "keep": {"visit": ["bl", "m12"]},
        "exclude": ["sub-01/bl", "sub-02"],
    }
    study.write()
    assert list_cohort_rows()[:4] == [
        ("sub-00", "bl", "HC"),
        ("sub-00", "m12", "AD"),
        ("sub-01", "m12", "HC"),
        ("sub-03", "bl", "HC"),
    ]
    assert study.read_feature_group().values[:3, 0] == pytest.approx([study.values[0, 0], 7, 7])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"samples": "absent.tsv"}, "absent.tsv does not exist"),
        ({"columns": {"id": "participant"}}, "Did you mean 'participant_id'?"),
        ({"columns": {"label": "group"}}, "no column 'group', which `columns.label` names"),
        ({"contrasts": [["HC", "MCI"]]}, "the class 'MCI', which no row of participants.tsv has"),
        ({"exclude": ["sub-7"]}, "`exclude` names 'sub-7'"),
        ({"keep": {"sex": ["F"]}}, "no column 'sex', which `keep` names"),
        ({"keep": {"age": [200]}}, "selects age '200', which no row"),
        ({"keep": {"diagnosis": {"min": 1}}}, "row 2 (sub-00): diagnosis is 'HC'"),
        ({"keep": {"age": ">=60"}}, "Write a range as {min: 60"),
        ({"classes": {"ill": ["AD"]}}, "names 'AD', which `classes` has renamed. Use 'ill'"),
        ({"classes": {"A": ["HC"], "B": ["hc"]}}, "in two classes"),
    ],
)
def test_config_inconsistent_with_sheet_is_reported(study, change, expected):
    study.config |= change
    assert expected in study.write().get_validation_error()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("sub-03", "SUB-02", "repeats SUB-02 (rows 5, 4)"),
        ("sub-03", "", "row 5: `id` is empty"),
        ("sub-03", "=1+1", "row 5: `id` is '=1+1'"),
        ("age", "Diagnosis", "repeats the column Diagnosis"),
        ("sub-03\t", "sub-03\tx\t", "row 5 has 4 cells under a header of 3"),
        ("sub-03", '"sub-03', "row 5: unexpected end of data"),
        ("sub-03", "sub-\x81", "is not UTF-8, UTF-16 or Windows-1252 text"),
    ],
)
def test_invalid_sheet_is_reported(study, old, new, expected):
    path = Path("participants.tsv")
    path.write_bytes(path.read_text().replace(old, new).encode("latin-1"))
    assert expected in study.get_validation_error()


def test_misspelled_label_in_classes_is_reported(study):
    study.sheet.loc[20:, "diagnosis"] = "Dementia"
    study.config["classes"] = {"AD": ["Dementa"]}
    assert "Did you mean 'Dementia'?" in study.write().get_validation_error()


@pytest.mark.parametrize(
    ("patient_count", "requested", "feasible"),
    [(6, (10, 5), (6, 5)), (5, (5, 5), (5, 4)), (6, (2, 5), (2, 3)), (3, (2, 2), (3, 2))],
)
def test_small_class_is_rejected_with_feasible_fold_counts(
    study, patient_count, requested, feasible
):
    study.sheet = study.sheet[: 14 + patient_count]
    study.config["evaluation"] = dict(zip(("folds", "inner_folds"), requested, strict=True))
    message = study.write().get_validation_error()
    assert f"the class 'AD' has too few subjects ({patient_count})" in message
    assert "{{folds: {}, inner_folds: {}}}".format(*feasible) in message
    study.config["evaluation"] = dict(zip(("folds", "inner_folds"), feasible, strict=True))
    study.write()
    assert len(list_cohort_rows()) == 14 + patient_count


def test_id_column_that_identifies_scans_is_rejected(study):
    study.sheet["Patient"] = study.sheet["diagnosis"]
    study.sheet["Subject ID"] = [f"P{index // 2}" for index in range(24)]
    message = study.write().get_validation_error()
    assert "1 error" in message
    assert "sub-00, sub-01 differ in 'participant_id' but share the Subject ID 'P0'" in message


def test_single_subject_sheet_is_rejected(study):
    study.sheet = study.sheet[:1]
    assert "the class 'AD', which no row" in study.write().get_validation_error()


def test_scan_count_above_limit_is_rejected(study):
    ids = [f"s{index}" for index in range(sample_sheet.MAX_SCAN_COUNT + 1)]
    study.sheet = pd.DataFrame({"participant_id": ids, "diagnosis": "AD"})
    assert "10,001 scans and the limit is 10,000" in study.write().get_validation_error()


@pytest.mark.parametrize(
    ("name", "columns", "contrast"),
    [
        ("ds000030_participants.tsv", {}, ["CONTROL", "SCHZ"]),
        ("ds004504_participants.tsv", {"label": "Group"}, ["C", "A"]),
        (
            "oasis_longitudinal.csv",
            {"id": "Subject ID", "visit": "Visit", "label": "Group"},
            ["Nondemented", "Demented"],
        ),
    ],
)
def test_real_sheets_give_the_same_class_counts_as_pandas(study, name, columns, contrast):
    path = require_shared_data(f"sheets/{name}")
    overrides = {"samples": str(path), "columns": columns, "contrasts": [contrast]}
    errors = []
    config = resolve_config([], overrides, errors, load_config_schema())
    cohort = sample_sheet.read_cohort(config, errors)
    labels = pd.read_csv(path, sep=None, engine="python")[columns.get("label", "diagnosis")]
    assert errors == []
    assert Counter(scan.label for scan in cohort.scans) == Counter(labels[labels.isin(contrast)])
