"""Input that exceeds a limit is rejected before it is read in full."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import nibabel
import openpyxl
import pytest

from brainvote.dataset import table_reader
from brainvote.features import source_data
from brainvote.validation.inputs import check_study


def make_nested_aliases(template):
    lines = [f"a{n}: &a{n} {template.format(', '.join([f'*a{n - 1}'] * 9))}" for n in range(1, 12)]
    return "\n".join(["a0: &a0 {x: y}", *lines])


@pytest.mark.parametrize(
    "text",
    [
        make_nested_aliases("[{}]"),
        make_nested_aliases("{{<<: [{}]}}"),
        "keep: &a {age: *a}",
        "#" * 2_000_001,
    ],
    ids=["aliases", "merges", "cycle", "bytes"],
)
def test_oversized_config_is_rejected(study, text):
    Path("config.yaml").write_text(text)
    assert "config.yaml is too large" in study.get_validation_error()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"models": {"svm": {"C": list(range(1, 32))}}}, "up to 30 costs"),
        ({"evaluation": {"permutations": 10_001}}, "from 0 to 10000"),
        ({"contrasts": [["HC", "AD"]] * 51}, "up to 50 contrasts"),
        ({"ensemble": {"configurations": [["FA"]] * 61}}, "up to 60 group subsets"),
    ],
)
def test_setting_above_limit_is_rejected(study, settings, expected):
    study.config |= settings
    assert expected in study.write().get_validation_error()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("participants.tsv", "sample sheet's limit is 100 MB"), ("fa.csv", "50,000,000 characters")],
)
def test_two_gigabyte_table_is_rejected(study, name, expected):
    with Path(name).open("a") as file:
        file.write(",\t\n".join(["unmatched"] * 30))
    os.truncate(name, 2 * 10**9)
    assert expected in study.get_validation_error()


def test_row_or_value_count_above_limit_is_rejected(study, monkeypatch):
    monkeypatch.setattr(source_data, "MAX_GROUP_VALUE_COUNT", 24 * 12 - 1)
    assert "12 features for 24 scans, and the limit is 287" in study.get_validation_error()
    monkeypatch.setattr(table_reader, "MAX_ROW_COUNT", 24)
    assert "exceeds the limit of 24 rows" in study.get_validation_error()


def test_many_repeated_rows_give_one_error(study):
    study.table = study.table.iloc[[0] * 500]
    message = study.write().get_validation_error()
    assert "repeats sub-00 (rows 2, 3, 4, …)" in message
    assert len(message.splitlines()) == 2


def test_table_with_many_errors_stops_reading_early(study):
    Path("long.csv").write_text("participant_id,node,fa\n" + "sub-00,1\n" * 500)
    study.config["groups"]["FA"] |= {
        "table": "long.csv",
        "pivot": {"columns": "node", "values": "fa"},
    }
    message = study.write().get_validation_error()
    assert "long.csv, row 2 has 2 cells" in message
    assert len(message.splitlines()) == 5


def test_workbook_with_distant_cell_is_rejected(study):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = "participant_id"
    workbook.save("far.xlsx")
    study.config["samples"] = "far.xlsx"
    assert "Delete any stray cells" in study.write().get_validation_error()


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((30_000,) * 3, "the limit is 134,217,728"),
        ((512,) * 3, "the file is truncated"),
        ((-6, -7, 8), "Repair its header"),
    ],
)
def test_header_with_invalid_shape_is_rejected(study, shape, expected):
    header = nibabel.Nifti1Header()
    header["dim"][:4] = (3, *shape)
    header["vox_offset"] = 352
    Path("huge.nii").write_bytes(header.binaryblock + bytes(1000))
    study.add_maps().config["groups"]["MD"]["mask"] = "huge.nii"
    assert expected in study.write().get_validation_error()


def test_gram_matrices_exceeding_disk_space_are_rejected(study, monkeypatch):
    required_bytes = (3 * 2 + 1) * 24**2 * 8
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=required_bytes - 1))
    assert "lower `evaluation.repeats`" in study.get_validation_error()
    # The matrices of an earlier run are reused or overwritten, so they count as available space.
    gram_path = Path("results/work/ensemble/HC-vs-AD/everyone/grams/FA.npy")
    gram_path.parent.mkdir(parents=True)
    gram_path.write_bytes(b"0")
    assert check_study().groups["FA"].feature_count == 12
