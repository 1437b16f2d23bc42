"""The `table` source."""

from pathlib import Path

import numpy as np
import pytest

from brainvote.dataset.cells import NumberParser
from brainvote.validation.inputs import check_study


def test_rows_are_matched_by_id_and_unmatched_rows_are_ignored(study):
    study.table.loc[99] = ["other-subject", *["text"] * 12]
    study.table = study.table.sample(frac=1, random_state=0)
    group = study.write().read_feature_group()
    assert group.ids.tolist() == study.subject_ids
    assert group.values.dtype == np.float32
    np.testing.assert_allclose(group.values, study.values, rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"sep": ";", "decimal": ","},
        {"decimal": ","},
        {"sep": "\t"},
        {"index": True},
        {"quoting": 1},
    ],
)
def test_csv_dialects_yield_identical_features(study, options):
    expected = study.read_feature_group()
    study.table.infer_objects().to_csv("fa.csv", **{"index": False, **options})
    np.testing.assert_array_equal(study.read_feature_group().values, expected.values)
    np.testing.assert_array_equal(study.read_feature_group().names, expected.names)


@pytest.mark.parametrize(
    "cells",
    [
        ("1,234.5", "1,234,567", "0.5"),
        ("1.234,5", "1.234.567", "0,5"),
        ("1 234,5", "1\xa0234\xa0567", "0,5"),
    ],
)
def test_unambiguous_thousands_separators_are_parsed(cells):
    parser = NumberParser()
    values, text_indices = parser.parse_row(2, [*cells, "1,234,5"])
    assert (values[:3].tolist(), text_indices) == ([1234.5, 1234567, 0.5], [3])
    assert parser.check_decimal_separator("a.csv") == []


def test_selected_rows_are_invariant_to_column_order(study):
    before = study.read_feature_group()
    study.table = study.table.iloc[:, ::-1]
    after = study.write().read_feature_group()
    assert after.names.tolist() == before.names.tolist()[::-1]
    scans = before.ids, before.visits
    np.testing.assert_array_equal(after.select_rows(*scans), before.select_rows(*scans))


def test_blanks_are_missing_values(study):
    study.table.iloc[0, 1:5] = ["", "n/a", "NA", "NaN"]
    assert (
        np.isnan(study.write().read_feature_group().values).sum(axis=1).tolist() == [4] + [0] * 23
    )


def test_columns_can_be_listed_or_ignored(study):
    study.table["site"] = "north"
    study.config["groups"] = {
        "some": {"table": "fa.csv", "columns": ["F1", "f3"]},
        "rest": {"table": "fa.csv", "ignore": "site"},
    }
    study.write()
    assert study.read_feature_group("some").names.tolist() == ["f1", "f3"]
    assert study.read_feature_group("rest").values.shape == (24, 12)


@pytest.mark.parametrize(
    ("row", "column", "value", "expected"),
    [
        (3, "f2", "high", "fa.csv: column 'f2' has 'high' in row 5 (sub-03)"),
        (3, "f2", "inf", "column 'f2' has 'inf' in row 5"),
        (3, "f2", "002_0295", "column 'f2' has '002_0295' in row 5"),
        (3, "f2", "1,234", "row 5: the comma in '1,234' could mark decimals or thousands"),
        (3, "participant_id", "sub-3", "sub-03 is not in fa.csv (which has 'sub-3')"),
        (3, "participant_id", "sub-02", "fa.csv repeats sub-02 (rows 4, 5)"),
        (3, "F1", 0.5, "fa.csv repeats the column F1"),
        (3, "=cmd()", 0.5, "fa.csv has the column '=cmd()'"),
    ],
)
def test_invalid_table_error_names_location(study, row, column, value, expected):
    study.table.loc[row, column] = value
    assert expected in study.write().get_validation_error()


def test_label_column_cannot_be_listed(study):
    study.table["Diagnosis"] = 1
    study.config["groups"]["FA"]["columns"] = ["f0", "Diagnosis"]
    assert "lists the label column 'Diagnosis'" in study.write().get_validation_error()


def test_constant_group_is_rejected(study):
    study.table.iloc[:, 1:] = 1
    assert "every scan has the same values" in study.write().get_validation_error()


def test_truncated_table_is_rejected(study):
    Path("fa.csv").write_text(Path("fa.csv").read_text()[:-40])
    assert "fa.csv, row 25 has" in study.get_validation_error()


def test_duplicate_rows_are_rejected_unless_they_have_few_distinct_values(study):
    study.table.iloc[20, 1:] = study.table.iloc[3, 1:]
    assert "sub-03 (fa.csv, row 5), sub-20 (fa.csv, row 22)" in study.write().get_validation_error()
    study.config["groups"]["FA"]["columns"] = ["f0", "f1"]
    assert len(study.write().read_feature_group().ids) == 24


def test_missing_drop_removes_a_scan_from_every_group(study):
    study.add_maps()
    study.table.iloc[5, 1:] = ""
    study.table = study.table.drop(3)
    Path("sub-20.nii.gz").unlink()
    study.config["missing"] = "drop"
    study.write()
    assert check_study().cohort.exclusions == {
        "dropped: no data in FA": ["sub-03", "sub-05"],
        "dropped: no data in MD": ["sub-20"],
    }
    assert (
        study.read_feature_group("FA").ids.tolist() == study.read_feature_group("MD").ids.tolist()
    )
    assert len(study.read_feature_group().ids) == 21


def test_class_sizes_are_checked_after_dropping(study):
    study.table = study.table[:16]
    study.config["missing"] = "drop"
    assert "'AD' has too few subjects (2)" in study.write().get_validation_error()
