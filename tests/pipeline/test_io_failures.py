"""Full disks, unwritable directories, and names that must be treated as plain text."""

import json
import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from brainvote.imaging.core.volume import Volume, save_volume
from brainvote.pipeline.steps.experiment import compute_gram_matrices
from brainvote.utils.errors import JobError
from brainvote.utils.io import encode_file_name, save_array, write_atomically, write_tsv
from brainvote.validation.inputs import check_study, estimate_gram_bytes
from studies import AFFINE, make_splits

NOISE = np.random.default_rng(0).random((6, 6, 6))
WRITERS = {
    "a.npy": lambda path: save_array(path, NOISE),
    "a.npz": make_splits(np.arange(20) % 2).save,
    "a.tsv": lambda path: write_tsv(path, ["x"], NOISE.reshape(-1, 1)),
    "a.nii.gz": lambda path: save_volume(path, Volume(NOISE, AFFINE)),
}


@contextmanager
def limit_file_size(size):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.mark.parametrize("name", WRITERS)
def test_write_on_full_disk_names_the_file_and_keeps_the_old_one(tmp_path, name):
    path = tmp_path / name
    path.write_text("old")
    with pytest.raises(JobError) as caught, limit_file_size(500):
        WRITERS[name](path)
    assert f"{path} cannot be written: File too large" in str(caught.value)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "old")]


def test_job_on_full_disk_reports_one_line_and_needs_the_estimated_space(study):
    checked_study, group = check_study(), study.read_feature_group()
    splits = make_splits(np.array(checked_study.contrasts[0].labels), fold_count=3, repeat_count=2)
    splits.save(Path("splits.npz"))
    replace(group, ids=splits.subject_ids, visits=splits.visits).save(Path("group.npz"))
    command = [sys.executable, "-B", "-m", "brainvote.pipeline.runner"]
    command += ["experiment.compute_gram_matrices"]
    job = {"settings": {"group": "group.npz", "splits": "splits.npz", "grams": "out/grams.npy"}}
    estimated_bytes = estimate_gram_bytes(
        checked_study.config, checked_study.cohort.scans, {"FA": 12}
    )
    with limit_file_size(estimated_bytes):
        process = subprocess.run(
            command, input=json.dumps(job), capture_output=True, text=True, check=False
        )
    (line,) = process.stderr.splitlines()
    assert line.startswith("out/grams.npy cannot be written: File too large")
    assert (process.returncode, list(Path("out").iterdir())) == (1, [])
    compute_gram_matrices(Path("group.npz"), Path("splits.npz"), Path("out/grams.npy"))
    assert Path("out/grams.npy").stat().st_size == pytest.approx(estimated_bytes, rel=0.02)


def test_read_only_study_is_rejected_before_its_images_are_read(study, monkeypatch):
    # Root may write anywhere, whatever the directory's mode.
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert f"{study.directory} is read-only" in study.add_maps().get_validation_error()
    assert not Path(".snakemake").exists()


def test_directory_creation_error_names_the_output(tmp_path):
    (tmp_path / "results").touch()
    with pytest.raises(JobError, match=r"a\.npy cannot be written: Not a directory"):
        save_array(tmp_path / "results/work/a.npy", NOISE)


def test_error_in_another_file_is_not_attributed_to_the_output(tmp_path):
    with (
        pytest.raises(FileNotFoundError, match="absent"),
        write_atomically(tmp_path / "copy") as temporary_path,
    ):
        temporary_path.write_bytes((tmp_path / "absent").read_bytes())


@given(st.lists(st.text(min_size=1), min_size=2, max_size=2, unique=True), st.integers(0, 200))
def test_encode_file_name_is_injective_and_safe(texts, padding):
    names = {encode_file_name("é" * padding + text) for text in texts}
    assert len(names) == 2
    for name in names:
        assert len(os.fsencode(name)) <= 100
        assert not name.startswith(".")
        assert set(name).isdisjoint("/\\ '\"{}$*@,")


@pytest.mark.parametrize("name", ["=1+1", "@x", "-x", "+x", "x" * 201, "two\nlines"])
def test_site_or_confound_that_is_a_spreadsheet_formula_is_rejected(study, name):
    study.sheet = study.sheet.assign(site=["a", name] * 12, hand=["left", name] * 12)
    study.sheet[name] = range(24)
    study.config |= {"columns": {"site": "site"}, "confounds": ["hand", name]}
    message = study.write().get_validation_error()
    for prefix in ("site has the value", "hand has the value", "has the column"):
        assert f"{prefix} {name[:200]!r}" in message


def test_bare_signs_are_valid_levels_and_demographic_with_formula_is_omitted(study):
    study.sheet = study.sheet.assign(amyloid=["+", "-"] * 12, sex=["F", "=1+1"] * 12)
    study.config["confounds"] = ["amyloid"]
    study.write()
    demographics = check_study().covariates.demographics
    assert [(column.name, column.levels) for column in demographics] == [
        ("amyloid", ["+", "-"]),
        ("age", []),
    ]


@pytest.mark.parametrize(
    ("subject_id", "expected"), [("~nobody-1", "has no ~nobody-1.nii.gz"), ("é" * 150, "too long")]
)
def test_subject_id_that_gives_an_invalid_path_is_reported(study, subject_id, expected):
    study.add_maps().sheet.loc[0, "participant_id"] = subject_id
    assert expected in study.write().get_validation_error()
    assert not Path("results").exists()
