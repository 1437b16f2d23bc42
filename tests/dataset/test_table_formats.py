"""Input formats: workbooks, pasted text, missing-value codes and separators."""

import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from brainvote.dataset.cells import detect_missing_codes
from brainvote.dataset.table_reader import read_rows
from brainvote.imaging.tbss.diffusion import read_gradients
from brainvote.validation.inputs import check_study
from studies import save_image


def encode_confound(name):
    validated = check_study()
    (confound,) = (
        covariate for covariate in validated.covariates.confounds if covariate.name == name
    )
    return confound.encode(confound.get_cells(validated.cohort.scans))


def test_table_is_read_from_first_visible_worksheet_with_id_column(study):
    with pd.ExcelWriter("book.xlsx") as workbook:
        pd.DataFrame({"notes": ["exported in May"], "by": "AB"}).to_excel(
            workbook, sheet_name="notes"
        )
        study.table.assign(f0=0).to_excel(workbook, sheet_name="old", index=False)
        study.table.to_excel(workbook, sheet_name="data", index=False, startrow=2, startcol=1)
        workbook.sheets["old"].sheet_state = "hidden"
    study.config["groups"]["FA"] = {"table": "book.xlsx"}
    np.testing.assert_allclose(study.write().read_feature_group().values, study.values, atol=1e-6)


def test_workbook_dates_and_ids_match_those_of_a_text_file(study):
    ids = ["007", "002_S_0295", *range(100, 122)]
    workbook = openpyxl.Workbook()
    workbook.active.append(["participant_id", "date", "diagnosis"])
    for subject_id, label in zip(ids, study.sheet["diagnosis"], strict=True):
        workbook.active.append([subject_id, datetime.datetime(2020, 3, 1), label])
    workbook.save("sheet.xlsx")
    study.table = study.table.assign(participant_id=ids, date="2020-03-01")
    study.config |= {"samples": "sheet.xlsx", "columns": {"visit": "date"}}
    group = study.write().read_feature_group()
    assert group.ids[:3].tolist() == ["002_S_0295", "007", "100"]
    np.testing.assert_allclose(group.values[:3], study.values[[1, 0, 2]], atol=1e-6)


def test_ids_without_leading_zeros_are_reported(study):
    study.sheet["participant_id"] = range(24)
    study.table["participant_id"] = [f"{number:03}" for number in range(24)]
    assert "Excel turns the id 007 into 7" in study.write().get_validation_error()


def test_unicode_variants_of_a_name_are_equal(study):
    study.sheet["diagnosis"] = ["HC\u200b", *["HC"] * 13, "De\u0301mence", *["Démence"] * 9]
    study.sheet.loc[0, "participant_id"] = "Zoe\u0308\xa01"
    study.table.loc[0, "participant_id"] = "ZOË 1"
    study.config["contrasts"] = [["HC", "Démence"]]
    study.write()
    assert sorted(check_study().contrasts[0].labels) == [0] * 14 + [1] * 10
    study.sheet.loc[1, "participant_id"] = "zoë 1"
    assert "(rows 2, 3). Keep one row" in study.write().get_validation_error()


def test_ditto_marks_do_not_merge_rows(study):
    study.sheet["age"] = ["70", "DITTO", "71", "DITTO", *["72"] * 19, "two\nlines"]
    study.write()
    assert len(check_study().cohort.scans) == 24
    path = Path("participants.tsv")
    path.write_text(path.read_text().replace("DITTO", '"'))
    assert (
        "row 3: a quoted cell extends to row 5. Check for an unpaired quote"
        in study.get_validation_error()
    )


@pytest.mark.parametrize(
    "cells", [["F", "Male", "m", "female"], ["1", "2", "2.0", "1"], ["-1", "1", "1", "-1"]]
)
def test_each_sex_coding_gives_two_levels(study, cells):
    study.sheet["sex"], study.config["confounds"] = cells * 6, ["sex"]
    study.write()
    assert encode_confound("sex").tolist() == [[1, 0], [0, 1], [0, 1], [1, 0]] * 6


def test_mixed_sex_codings_are_rejected(study):
    study.sheet["sex"], study.config["confounds"] = ["F", "M", "M", "1"] * 6, ["sex"]
    assert "sex mixes numbers and words (1, F, M)" in study.write().get_validation_error()


@pytest.mark.parametrize(
    ("name", "cells"), [("age", range(55, 79)), ("sex", "FM" * 12), ("sex", "12" * 12)]
)
def test_adni_code_is_a_missing_confound(study, name, cells):
    study.sheet[name], study.config["confounds"] = [-4, *cells[1:]], [name]
    expected = f"sub-00 has no {name} in participants.tsv, row 2 (-4 means missing)"
    assert expected in study.write().get_validation_error()
    study.config["missing"] = "drop"
    study.write()
    assert check_study().cohort.exclusions == {f"dropped: no {name}": ["sub-00"]}


def test_missing_code_fails_a_range_filter(study):
    study.sheet["MMSE"] = [-1, *range(18, 29), *[25] * 12]
    study.config["keep"] = {"MMSE": {"max": 29}}
    study.write()
    assert check_study().cohort.exclusions == {"filtered by `keep` on MMSE": ["sub-00"]}


def test_probable_missing_code_in_features_requires_missing_values(study):
    study.table["f0"] = [-4, *range(6000, 8300, 100)]
    study.table["f1"] = [0, -1, 999, *range(21)]
    study.table["f2"] = [-1, 1] * 12
    message = study.write().get_validation_error()
    assert "f0 has -4 for sub-00 (fa.csv, row 2); f1 has -1 for sub-01" in message
    assert "`missing_values: [-1, -4, 999]`" in message
    study.config["groups"]["FA"]["missing_values"] = []
    assert study.write().read_feature_group().values[0, 0] == -4
    study.config["groups"]["FA"]["missing_values"] = [-4, 999]
    assert np.argwhere(np.isnan(study.write().read_feature_group().values)).tolist() == [
        [0, 0],
        [2, 1],
    ]


@pytest.mark.parametrize(
    "column",
    [[-1, *[0] * 50, 1], [-1, 0, 1, 2, 3, 2, 0], [-4, -0.5, *[70] * 9], [-1, 70, 71]],
    ids=["signs", "a scale that starts at -1", "other negatives", "too few values"],
)
def test_plausible_values_are_not_missing_codes(column):
    assert not detect_missing_codes(np.array(column, float)).any()


def test_subject_id_column_is_a_feature_only_if_listed(study):
    study.table["RID"] = range(24)
    assert "RID" not in study.write().read_feature_group().names
    study.config["groups"]["FA"]["columns"] = ["f0", "RID"]
    assert study.write().read_feature_group().names.tolist() == ["f0", "RID"]


@pytest.mark.parametrize("separator", [" ", ", "])
def test_ids_of_4d_image_may_be_on_one_line(study, separator):
    study.add_maps()
    save_image("all.nii", np.moveaxis(study.volumes[::-1], 0, -1))
    Path("order.txt").write_text(separator.join(study.subject_ids[::-1]))
    study.config["groups"]["MD"] |= {"maps": "all.nii", "ids": "order.txt"}
    assert (study.write().read_feature_group("MD").values == study.volumes[:, study.mask]).all()


@pytest.mark.parametrize(
    ("decimal_mark", "separator"), [(",", " "), (",", "\t"), (".", ","), (".", ", "), (".", ";")]
)
def test_gradients_accept_common_separators_and_decimal_marks(tmp_path, decimal_mark, separator):
    diagonal_component = 0.5**0.5
    directions = np.array([[0, 0, 0], *np.eye(3), *diagonal_component * (1 - np.eye(3))])
    for name, rows in {"bval": [[0, *[1000] * 6]], "bvec": directions.T}.items():
        lines = [separator.join(f"{x:.6f}".replace(".", decimal_mark) for x in row) for row in rows]
        (tmp_path / name).write_text("\n".join(lines))
    b_values, actual, _ = read_gradients(tmp_path / "bval", tmp_path / "bvec", 7)
    assert b_values.tolist() == [0, *[1000] * 6]
    np.testing.assert_allclose(actual, directions, atol=1e-6)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-8-sig"])
def test_excel_encodings_are_read_like_utf8(study, encoding):
    study.sheet["diagnosis"] = study.sheet["diagnosis"].replace("AD", "Démence")
    study.table = study.table.rename(columns={"f0": "µm² – €"})
    study.config["contrasts"] = [["HC", "Démence"]]
    expected = study.write().read_feature_group()
    for path in map(Path, ["participants.tsv", "fa.csv"]):
        byte_order_mark = "\ufeff" * (encoding == "utf-16-be")
        path.write_text(byte_order_mark + path.read_text("utf-8"), encoding, newline="\r\n")
    actual = study.read_feature_group()
    assert actual.names[0] == "µm² – €"
    np.testing.assert_array_equal(actual.values, expected.values)


@given(cells=st.lists(st.text("az09.;éÃŒ€µ³–", min_size=1), min_size=1, max_size=5))
def test_decoding_does_not_depend_on_the_text(tmp_path_factory, cells):
    directory = tmp_path_factory.mktemp("encodings")
    # The last cell makes the Windows-1252 bytes invalid as UTF-8, as any real accent does.
    cells = [*cells, "é"]
    for encoding in ("utf-8", "utf-16", "cp1252"):
        (directory / encoding).write_text("\t".join(cells), encoding)
        assert list(read_rows(directory / encoding, "\t")) == [(1, cells)]
