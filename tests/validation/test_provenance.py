"""The provenance record of a run."""

import hashlib
import json
import os
import subprocess
from importlib.metadata import version
from pathlib import Path

import numpy as np

from brains import add_diffusion
from brainvote.utils.disk_cache import compute_file_checksum
from brainvote.validation.inputs import check_study
from brainvote.validation.provenance import (
    PROVENANCE_PATH,
    RUN_RECORD_DIRECTORY,
    RunRecord,
    get_software_versions,
)


def read_run_statuses():
    return [
        json.loads(path.read_text())["status"] for path in sorted(RUN_RECORD_DIRECTORY.iterdir())
    ]


def test_record_has_config_versions_and_checksums_matching_sha256sum(study):
    study.add_maps(".img")
    record = RunRecord(check_study())
    record.start()
    record.record_success(is_complete=True)
    provenance = json.loads(PROVENANCE_PATH.read_text())
    assert provenance["config"]["evaluation"]["seed"] == 0
    assert provenance["versions"]["NumPy"] == provenance["packages"]["numpy"] == np.__version__
    assert set(provenance["inputs"]) == {p.name for p in Path().glob("[!.]*.*")} - {"config.yaml"}
    checksum_lines = "".join(f"{digest}  {path}\n" for path, digest in provenance["inputs"].items())
    subprocess.run(["sha256sum", "--check", "--quiet"], input=checksum_lines, text=True, check=True)


def test_only_complete_run_writes_provenance_file(study):
    validated = check_study()
    # The last run is killed, so it never ends.
    for finish_run in (
        RunRecord.record_failure,
        lambda record: record.record_success(is_complete=False),
        lambda record: None,
    ):
        complete_record, incomplete_record = RunRecord(validated), RunRecord(validated)
        complete_record.start()
        complete_record.record_success(is_complete=True)
        assert PROVENANCE_PATH.exists()
        incomplete_record.start()
        finish_run(incomplete_record)
        assert not PROVENANCE_PATH.exists()
    assert read_run_statuses() == [
        "finished",
        "failed",
        "finished",
        "partial",
        "finished",
        "started",
    ]


def test_checksum_is_cached_until_file_changes_even_with_same_size_and_mtime(study, monkeypatch):
    path = Path("scan")
    path.write_text("first")
    before = path.stat()
    assert compute_file_checksum(path) == hashlib.sha256(b"first").hexdigest()
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert compute_file_checksum(path) == hashlib.sha256(b"first").hexdigest()
    # File timestamps have a coarse resolution.
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_text("other")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert compute_file_checksum(path) == hashlib.sha256(b"other").hexdigest()


def test_versions_list_only_tools_that_run(study):
    validated = check_study([], add_diffusion(study).config)
    assert {"greedy", "FSL", "SPM"}.isdisjoint(get_software_versions(validated))
    validated.config["tbss"]["aligned"] = False
    assert get_software_versions(validated)["greedy"] == version("picsl-greedy")
    validated.config["tbss"]["engine"], validated.tbss.engine_version = "fsl", "6.0.7"
    assert get_software_versions(validated)["FSL"] == "6.0.7"
