"""What a study keeps between runs: earlier results, stale work files, and the cache directories."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from brains import add_diffusion
from brainvote.pipeline.cleanup import remove_stale_files
from brainvote.pipeline.plan import Plan
from brainvote.pipeline.snakemake_adapter import OutputRecord
from brainvote.pipeline.workflow import STEP_COMMAND, load_plan
from brainvote.utils import cache_home, disk_cache
from brainvote.validation.inputs import check_study

WORK_DIRECTORY = Path("results/work")
UNUSED_BRANCH = "ensemble/HC-vs-AD/paper/iht/predictions/FA/svm.npz"
# Compiles a function whose `__pycache__` cannot be created, and prints where numba caches it.
KERNEL = """
from brainvote.utils.jit import njit

@njit(cache=True)
def increment(value):
    return value + 1

assert increment(1) == 2
print(increment.stats.cache_path)
"""


def create_files(*paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def run_cleanup(names, is_complete=True, planned_names=()):
    """Create recorded work files, clean up for the current study, and return those that remain."""
    plan, records = Plan(check_study()), {}
    for name in names:
        log_path = Path("logs", f"{name}.log")
        create_files(WORK_DIRECTORY / name, log_path)
        records[str(WORK_DIRECTORY / name)] = OutputRecord(STEP_COMMAND, [str(log_path)])
    planned_outputs = {str(WORK_DIRECTORY / name) for name in planned_names}
    planned_outputs.update(plan.list_targets() if is_complete else ())
    remove_stale_files(
        plan,
        SimpleNamespace(
            planned_outputs=planned_outputs, read_record=records.get, delete_record=records.pop
        ),
    )
    remaining_names = [name for name in names if (WORK_DIRECTORY / name).exists()]
    assert [name for name in names if Path("logs", f"{name}.log").exists()] == remaining_names
    assert list(records) == [str(WORK_DIRECTORY / name) for name in remaining_names]
    return remaining_names


def test_refusal_mentions_only_existing_results(study):
    adapter = SimpleNamespace(
        is_cluster_job=False,
        is_module=False,
        config_files=(),
        config_overrides={"exclude": ["nobody"]},
    )
    create_files(Path("results/README.md"))
    with pytest.raises(SystemExit, match="nobody") as exit_info:
        load_plan(adapter, {})
    assert "out of date" not in exit_info.value.code
    create_files(Path("results/report.html"))
    with pytest.raises(SystemExit, match=r"results/ is out of date: results/report\.html is from"):
        load_plan(adapter, {})
    assert Path("results/report.html").exists()


def test_files_of_removed_groups_contrasts_and_scans_are_deleted(study):
    add_diffusion(study)
    current_names = [
        *("features/FA.npz", "tbss/projected/RD.npz", "tbss/rows/FA/sub-01.npy"),
        *("tbss/scans/sub-01_warp.nii.gz", "tbss/tensors/sub-01_L1.nii.gz", UNUSED_BRANCH),
        "ensemble/HC-vs-AD/nested/none/predictions/concatenation/svm.npz",
    ]
    stale_names = [
        *("features/MD.npz", "tbss/projected/MD.npz", "tbss/rows/FA/sub-1.npy"),
        *("tbss/scans/sub-01_b_warp.npz", "vbm/scans/sub-99_spm", "vbm/review.npz"),
        *("ensemble/HC-vs-MCI/everyone/splits.npz", "ensemble/HC-vs-AD/everyone/grams/MD.npy"),
    ]
    user_paths = [
        WORK_DIRECTORY / "features/mine.npz",
        WORK_DIRECTORY / "tbss/scans/notes_FA.nii.gz",
    ]
    create_files(*user_paths)
    assert run_cleanup(current_names + stale_names, is_complete=False) == current_names
    assert all(map(Path.exists, user_paths))
    assert not (WORK_DIRECTORY / "ensemble/HC-vs-MCI").exists()


def test_unused_branch_is_kept_until_a_scan_is_removed(study):
    names = ["features/FA.npz", "tbss/scans/sub-01_FA.nii.gz", "vbm/priors.npz", UNUSED_BRANCH]
    run_cleanup([])
    assert run_cleanup(names, planned_names=names[:1]) == names
    study.config["exclude"] = ["sub-02"]
    study.write()
    assert run_cleanup(names, is_complete=False) == names
    assert run_cleanup(names, planned_names=names[:1]) == names[:-1]


def test_cached_voxels_of_a_removed_scan_are_deleted(study, monkeypatch):
    study.add_maps()
    for excluded_ids in ([], ["sub-02"]):
        # Each run is a new process.
        monkeypatch.setattr(disk_cache, "_used_entry_paths", set())
        study.config["exclude"] = excluded_ids
        study.write()
        run_cleanup([])
        entries = list(Path(".snakemake/brainvote").glob("_MaskedValues-*"))
        assert len(entries) == 24 - len(excluded_ids)


def test_substitute_cache_home_is_private(tmp_path, monkeypatch):
    # Root may write anywhere, but cannot create a directory below a file.
    (tmp_path / "home").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    directory = cache_home.get_cache_home()
    assert (directory.parent, directory.stat().st_mode & 0o777) == (tmp_path, 0o700)
    assert cache_home.get_cache_home() == directory
    directory.chmod(0o777)
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
    assert cache_home.get_cache_home() != directory


def test_jobs_inherit_cache_directories_without_a_home(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": os.devnull + "/home"})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    cache_home.export_cache_home()
    for name in ("XDG_CACHE_HOME", "MPLCONFIGDIR"):
        assert Path(os.environ[name]).is_relative_to(tmp_path)


@pytest.mark.slow
def test_numba_cache_needs_no_writable_package_or_home_and_differs_by_cpu(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    create_files(tmp_path / "__pycache__", tmp_path / "home")
    variables = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}
    variables |= {"XDG_CACHE_HOME": "", "NUMBA_CACHE_DIR": ""}
    directories = set()
    for cpu_variables in ({}, {"NUMBA_CPU_NAME": "generic"}):
        environment = os.environ | variables | cpu_variables
        output = subprocess.check_output(
            [sys.executable, tmp_path / "kernel.py"], env=environment, text=True
        )
        directories.add(Path(output.strip()))
    assert len(directories) == 2
    for directory in directories:
        assert directory.is_relative_to(tmp_path)
        assert len(list(directory.glob("*.nbc"))) == 1
