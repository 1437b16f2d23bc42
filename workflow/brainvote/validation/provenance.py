"""The provenance of each run: its config, command, software versions and input checksums."""

import hashlib
import json
import platform
import shlex
import sys
from datetime import UTC, datetime
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any

from brainvote.bundle import PACKAGE_DIRECTORY, RULE_DIRECTORY, SCHEMA_DIRECTORY, SNAKEFILE
from brainvote.imaging.vbm.spm_installation import DARTEL_TEMPLATE_FILENAMES, resolve_spm_path
from brainvote.utils.disk_cache import compute_file_checksum
from brainvote.utils.environment import get_library_versions, read_conda_dependencies
from brainvote.utils.io import list_image_files, write_atomically
from brainvote.validation.inputs import Study

RUN_RECORD_DIRECTORY = Path("results/provenance")
PROVENANCE_PATH = Path("results/provenance.json")


class RunRecord:
    """The provenance of one run, written as a JSON file in `RUN_RECORD_DIRECTORY`.

    The record of a complete run is also at `PROVENANCE_PATH`, until the next run starts.

    Parameters
    ----------
    study
        The study that is run.
    conda
        Whether jobs run in conda environments, whose dependencies are then recorded.
    """

    def __init__(self, study: Study, conda: bool = False) -> None:
        self._study = study
        self._uses_conda = conda

    def start(self) -> None:
        """Write the record with the status `started`, and remove `PROVENANCE_PATH`."""
        PROVENANCE_PATH.unlink(missing_ok=True)
        now = datetime.now(UTC)
        self._path = RUN_RECORD_DIRECTORY / f"{now:%Y-%m-%dT%H%M%S.%f}Z.json"
        packages = {package.name: package.version for package in distributions()}
        self._metadata: dict[str, Any] = {
            "status": "started",
            "started": now.isoformat(timespec="seconds"),
            "ended": None,
            "command": shlex.join(sys.orig_argv),
            "platform": platform.platform(),
            "code_sha256": compute_code_checksum(),
            "versions": get_software_versions(self._study),
            "config": self._study.config,
            "inputs": {
                str(path): compute_file_checksum(path) for path in list_input_files(self._study)
            },
            "packages": dict(sorted(packages.items())),
            "conda": read_conda_dependencies() if self._uses_conda else None,
        }
        self._write(self._path)

    def record_success(self, is_complete: bool) -> None:
        """Record the end of a run. `is_complete` is false if it built only some targets."""
        self._finalize("finished" if is_complete else "partial")
        if is_complete:
            self._write(PROVENANCE_PATH)

    def record_failure(self) -> None:
        """Record the end of a failed run."""
        self._finalize("failed")

    def _finalize(self, status: str) -> None:
        """Rewrite the record with `status` and the end time."""
        self._metadata |= {
            "status": status,
            "ended": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        self._write(self._path)

    def _write(self, path: Path) -> None:
        """Write the record to `path`."""
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(self._metadata, indent=2) + "\n")


def get_software_versions(study: Study) -> dict[str, str]:
    """Return the versions of Python, the main libraries and the imaging tools that `study` runs."""
    versions = get_library_versions()
    tbss, vbm = study.config["tbss"], study.config["vbm"]
    if study.list_measures("tbss"):
        if "dwi" in tbss:
            versions["DIPY"] = version("dipy")
        if tbss["engine"] == "fsl":
            versions["FSL"] = study.tbss.engine_version
        elif not tbss["aligned"]:
            versions["greedy"] = study.tbss.engine_version
    if study.vbm.engine_version:
        versions["SPM" if vbm["engine"] == "spm" else "greedy"] = study.vbm.engine_version
    return versions


def list_input_files(study: Study) -> list[Path]:
    """Return the sorted input files, with DARTEL templates and all files of Analyze images."""
    files, vbm = study.list_input_paths(), study.config["vbm"]
    if study.vbm.engine_version and vbm["engine"] == "spm" and vbm["spm"].get("templates"):
        files += [
            resolve_spm_path(vbm["spm"], "templates") / name for name in DARTEL_TEMPLATE_FILENAMES
        ]
    return sorted({*files, *(path for file in files for path in list_image_files(file))})


def compute_code_checksum() -> str:
    """Return the SHA-256 of the package, rules and schemas; equal for a checkout and its wheel."""
    patterns = [
        (RULE_DIRECTORY, "*.smk"),
        (SCHEMA_DIRECTORY, "*.yaml"),
        (PACKAGE_DIRECTORY, "*.py"),
        (PACKAGE_DIRECTORY, "*.html"),
    ]
    files = [path for directory, pattern in patterns for path in sorted(directory.rglob(pattern))]
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, [SNAKEFILE, *files]))).hexdigest()
