"""The `table` source with several files, worksheets, long tables, categories and censoring."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from brainvote.dataset.scan import Scan
from brainvote.features.sources import read_source_features
from brainvote.utils.errors import InputError
from brainvote.validation.inputs import check_study
from predicting import read_new_values
from studies import require_shared_data


def configure_group(study, **settings):
    study.config["groups"] = {"FA": settings}
    return study.write()


def read_frame(study, name="FA"):
    group = study.read_feature_group(name)
    return pd.DataFrame(group.values, index=group.ids, columns=group.names)


def assert_frames_match(actual, expected):
    assert sorted(actual) == sorted(expected)
    np.testing.assert_allclose(actual, expected[actual.columns].astype(float), rtol=1e-6)


def assert_study_values(study):
    assert_frames_match(read_frame(study), study.table.iloc[:, 1:])


def list_errors():
    with pytest.raises(InputError) as error:
        check_study()
    return error.value.messages


def write_workbook(**tables):
    with pd.ExcelWriter("dti.xlsx") as workbook:
        for name, table in tables.items():
            table.to_excel(workbook, sheet_name=name, index=False)


def write_long_table(study):
    table = study.table.melt("participant_id", value_name="fa")
    numbers = table.pop("variable").str[1:].astype(int)
    table.insert(1, "tractID", np.where(numbers < 6, "Left CST", "Right CST"))
    table.insert(2, "nodeID", numbers % 6)
    table.sample(frac=1, random_state=0).to_csv("nodes.csv", index=False)
    return table


def test_files_add_columns_and_scans(study):
    study.table.iloc[::-1, :8].to_csv("left.csv", index=False)
    right = study.table.iloc[:, [0, *range(7, 13)]].rename(columns={"participant_id": "Subject"})
    right[:10].to_csv("north.csv", index=False)
    right[10:].to_csv("south.csv", index=False, sep=";")
    paths = ["left.csv", "north.csv", "south.csv"]
    configure_group(study, table=paths, id_column=["participant_id", "Subject", "Subject"])
    assert_study_values(study)
    assert set(map(Path, paths)) < set(check_study().list_input_paths())
    right[11:].to_csv("south.csv", index=False)
    (error,) = list_errors()
    assert "sub-10 is not in" in error
    configure_group(study, table=paths, id_column=["a", "b"])
    assert "`id_column` lists 2 names for 3 files" in study.get_validation_error()


def test_files_that_disagree_on_a_cell_are_rejected(study):
    study.table.assign(f3=study.values[:, 3] + 1).to_csv("md.csv", index=False)
    assert (
        "disagree on f3 of sub-00"
        in configure_group(study, table=["fa.csv", "md.csv"]).get_validation_error()
    )
    configure_group(study, table=["fa.csv", "md.csv"], ignore="f3")
    assert read_frame(study).shape == (24, 11)


def test_missing_id_column_error_names_the_group_key(study):
    study.table = study.table.rename(columns={"participant_id": "Code"})
    assert "set the group's `id_column`" in study.write().get_validation_error()
    assert_study_values(configure_group(study, table="fa.csv", id_column="code"))


def test_group_reads_the_worksheet_of_its_name_or_key(study):
    negated = study.table.assign(f0=-study.values[:, 0])
    write_workbook(md=negated, FA=study.table)
    study.config["groups"] = {
        "FA": {"table": "dti.xlsx"},
        "MD": {"table": "dti.xlsx"},
        "other": {"table": "dti.xlsx", "worksheet": "fa"},
    }
    study.write()
    for name, expected in {"FA": study.table, "MD": negated, "other": study.table}.items():
        assert_frames_match(read_frame(study, name), expected.iloc[:, 1:])
    del study.config["groups"]["other"]["worksheet"]
    study.write()
    (error,) = list_errors()
    assert error.startswith("Group other") and "`worksheet` to one of: md, FA" in error
    assert (
        "no worksheet 'RD'"
        in configure_group(study, table="dti.xlsx", worksheet="RD").get_validation_error()
    )
    assert (
        "is no workbook"
        in configure_group(study, table="fa.csv", worksheet="FA").get_validation_error()
    )


def test_listed_columns_identify_a_worksheet(study):
    write_workbook(subjects=study.sheet, measures=study.table)
    assert_study_values(configure_group(study, table="dti.xlsx", columns="f*"))


def test_prediction_requires_the_worksheet_of_the_study(study):
    write_workbook(MD=study.table.assign(f0=0.5), FA=study.table)
    expected = read_frame(configure_group(study, table="dti.xlsx"))
    assert_frames_match(read_new_values(study.sheet)[0], expected)
    with pytest.raises(InputError, match="no worksheet 'FA'"):
        read_new_values(study.sheet, lambda: write_workbook(MD=study.table))


def test_glob_patterns_select_and_ignore_columns(study):
    study.table = study.table.rename(columns={"f2": "area [mm2]"})
    configure_group(study, table="fa.csv", columns=["F1*", "area [mm2]"], ignore=["f?0"])
    assert list(read_frame(study)) == ["f1", "area [mm2]", "f11"]
    assert (
        "no column 'g*'"
        in configure_group(study, table="fa.csv", columns="g*").get_validation_error()
    )


def test_long_table_error_suggests_a_working_pivot(study):
    write_long_table(study)
    configure_group(study, table="nodes.csv", columns=["fa"])
    (error,) = list_errors()
    assert "add `pivot: {columns: [tractID, nodeID], values: fa}`" in error
    pivot = {"columns": ["tractID", "nodeID"], "values": "fa"}
    frame = read_frame(configure_group(study, table="nodes.csv", columns=["fa"], pivot=pivot))
    names = [f"{side} CST_{node}" for side in ("Left", "Right") for node in range(6)]
    assert_frames_match(frame, pd.DataFrame(study.values, columns=names))
    configure_group(study, table="nodes.csv", pivot=pivot | {"columns": "tractID"})
    (error,) = list_errors()
    assert "Add the column that distinguishes them to `pivot.columns`" in error


def test_absent_rows_of_a_long_table_are_missing_values_in_prediction(study):
    table = write_long_table(study)
    pivot = {"columns": ["tractID", "nodeID"], "values": "fa"}
    expected = read_frame(configure_group(study, table="nodes.csv", pivot=pivot))[:1]
    new_table = table[table["nodeID"] != 2].astype({"nodeID": float})
    actual, _ = read_new_values(study.sheet[:1], lambda: new_table.to_csv("nodes.csv"))
    assert_frames_match(actual, expected.assign(**{"Left CST_2": np.nan, "Right CST_2": np.nan}))


def test_real_afq_table_equals_pandas_pivot():
    path = require_shared_data("formats") / "afq/nodes.csv"
    keys, measures = ["tractID", "nodeID"], ["fa", "md"]
    expected = pd.read_csv(path).pivot(index="subjectID", columns=keys, values=measures)
    expected.columns = ["_".join(map(str, names)) for names in expected.columns]
    settings = {"table": str(path), "pivot": {"columns": keys, "values": measures}}
    scans = list(map(Scan, expected.index))
    data = read_source_features(settings, {"id": "subjectID", "label": "patient"}, scans)
    group = data.to_feature_group(scans)
    assert group.values.shape == (6, 4000)
    assert_frames_match(pd.DataFrame(group.values, columns=group.names), expected)


@given(
    cells=st.dictionaries(
        st.tuples(st.sampled_from(["007", "7", "NA"]), st.sampled_from("abc"), st.integers(0, 3)),
        st.floats(0, 1e6, width=32),
        min_size=1,
    )
)
def test_pivot_assigns_each_value_to_its_scan_and_feature(tmp_path_factory, cells):
    path = tmp_path_factory.mktemp("pivot") / "long.csv"
    rows = [",".join(map(str, (*key, value))) for key, value in cells.items()]
    path.write_text("\n".join(["id,tract,node,fa", *rows]))
    settings = {"table": str(path), "pivot": {"columns": ["tract", "node"], "values": ["fa"]}}
    scans = list(map(Scan, {key[0] for key in cells}))
    group = read_source_features(settings, {"id": "id", "label": "dx"}, scans).to_feature_group(
        scans
    )
    actual = pd.DataFrame(group.values, index=group.ids, columns=group.names).stack().dropna()
    expected = {(key[0], f"{key[1]}_{key[2]}"): value for key, value in cells.items()}
    assert actual.to_dict() == expected


def test_keep_applies_to_a_table_that_is_the_sample_sheet(study):
    baseline = study.sheet.merge(study.table).assign(VISCODE="bl")
    study.sheet = pd.concat([baseline.assign(VISCODE="m06", f0="failed"), baseline])
    study.config["keep"] = {"VISCODE": ["bl"]}
    assert_study_values(configure_group(study, table="./participants.tsv", columns="f*"))
    Path("copy.tsv").write_text(Path("participants.tsv").read_text())
    configure_group(study, table="copy.tsv", columns="f*")
    (error,) = list_errors()
    assert "repeats 24 scans, such as sub-00 (rows 2, 26)" in error
    assert "set `columns.visit` to VISCODE" in error


def test_categorical_columns_give_a_feature_for_each_level(study):
    study.table["APOE"] = ["e3/e3", "E3/e4", "e3/e4", "e3/e4", "", "-4"] * 4
    study.table["stage"] = ["1", "2.0", "2"] * 8
    frame = read_frame(configure_group(study, table="fa.csv", categorical="stage"))
    assert list(frame)[12:] == ["APOE=e3/e3", "APOE=e3/e4", "stage=1", "stage=2"]
    np.testing.assert_array_equal(frame["APOE=e3/e4"][:6], [0, 1, 1, 1, np.nan, np.nan])
    assert frame["stage=1"].tolist() == [1, 0, 0] * 8
    study.sheet["diagnosis"] = study.sheet["diagnosis"].to_numpy()[::-1]
    pd.testing.assert_frame_equal(read_frame(study.write()), frame)


def test_text_with_many_levels_is_not_categorical(study):
    study.table["volume"] = [f"{value} ml" for value in range(24)]
    assert "column 'volume' has '0 ml' in row 2" in study.write().get_validation_error()


def test_prediction_uses_the_levels_of_the_study(study):
    study.table["dose=mg"] = ["<5", ">=5", "none"] * 8
    expected = read_frame(study.write())
    assert {"dose=mg=<5", "dose=mg=>=5", "dose=mg=none"} < set(expected)
    assert_frames_match(read_new_values(study.sheet[1:2])[0], expected[1:2])
    study.table.loc[1, "dose=mg"] = "high"
    with pytest.raises(InputError, match=r"'high' in row 3 \(sub-01\), but the study knows only"):
        read_new_values(study.sheet[1:2], study.write)


def test_censored_values_are_read_as_their_limit(study):
    study.table["ABETA"] = [">1700", "< 200", "≥1700.5", "1600+", *range(900, 1100, 10)]
    assert read_frame(study.write())["ABETA"][:5].tolist() == [1700, 200, 1700.5, 1600, 900]
    assert (
        "Censored values are read as their limit in ABETA (4)." in check_study().groups["FA"].notes
    )
    assert read_new_values(study.sheet[:1])[0]["ABETA"].tolist() == [1700]
    study.table.loc[0, "ABETA"] = ">1,700"
    assert "could mark decimals or thousands" in study.write().get_validation_error()


def test_prediction_reads_several_files_of_which_one_is_the_sheet(study):
    study.sheet["score"] = study.table.pop("f0")
    configure_group(study, table=["participants.tsv", "fa.csv"], columns=["score", "f*"])
    actual, _ = read_new_values(study.sheet[:2].assign(score=7))
    assert_frames_match(actual, read_frame(study)[:2].assign(score=7))


def test_ids_that_resemble_numbers_or_missing_values_are_distinct(study):
    study.subject_ids[:3] = ["007", "7", "NA"]
    study.sheet["participant_id"] = study.table["participant_id"] = study.subject_ids
    study.add_maps()
    assert_study_values(study)
    assert study.read_feature_group("MD").ids[:3].tolist() == ["007", "7", "NA"]
    del study.config["groups"]["MD"]
    study.write()
    assert read_new_values(study.sheet[:3])[0].index.tolist() == ["007", "7", "NA"]


@pytest.mark.parametrize("options", [{}, {"id_column": "RID"}])
def test_table_with_another_id_of_the_sheet_names_that_column(study, options):
    study.sheet["RID"] = study.table["participant_id"] = range(4000, 4024)
    study.table = study.table.rename(columns={"participant_id": "RID"})
    study.config["groups"]["FA"] |= options
    assert "Set `columns.id` to RID" in study.write().get_validation_error()
    study.config["columns"] = {"id": "RID"}
    np.testing.assert_allclose(study.write().read_feature_group().values, study.values, atol=1e-6)


def test_table_without_visits_is_refused_until_one_visit_is_kept(study):
    study.sheet = study.sheet.assign(visit="bl")
    study.sheet.loc[24] = ["sub-00", "HC", 56, "m12"]
    study.config["columns"] = {"visit": "visit"}
    assert "or `keep` one visit" in study.write().get_validation_error()
    study.config["keep"] = {"visit": ["bl"]}
    assert len(study.write().read_feature_group().values) == 24
