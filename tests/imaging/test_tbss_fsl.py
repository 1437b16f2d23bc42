"""Tests of the FSL engine's commands, with a mock FSL that logs them and copies images."""

from collections import Counter

import pytest

from brains import add_diffusion
from brainvote.imaging.core.volume import Volume
from brainvote.imaging.tbss import fsl
from brainvote.utils.errors import JobError
from studies import run_snakemake

# Copies each program's first input to its output. $FAILING_PROGRAM exits with $EXIT_STATUS instead.
MOCK_PROGRAM = """#!/bin/sh
name=$(basename "$0")
echo "$name $*" >> "$FSLDIR/calls"
[ "$name" = "$FAILING_PROGRAM" ] && exit "$EXIT_STATUS"
case "$name" in
  fslmaths) for word; do [ "$word" = -odt ] && break; last=$word; done; from=$1 to=$last ;;
  flirt) exec touch "$8" ;;
  fnirt) from=S_FA to=warp ;;
  tbss_skeleton) if [ "$3" = -p ]; then from=$7 to=$8; else from=$2 to=$4; fi ;;
  *) from=$2 to=$4 ;;
esac
[ "$from" = "$to" ] || cp "$from.nii.gz" "$to.nii.gz"
"""
PROGRAMS = ("fslmaths", "flirt", "fnirt", "applywarp", "tbss_skeleton", "distancemap")


@pytest.fixture
def fsl_directory(study, monkeypatch):
    """Install the mock FSL, and configure `study` to use it."""
    directory = study.directory / "my fsl"
    for subdirectory in ("bin", "etc", "data/standard"):
        (directory / subdirectory).mkdir(parents=True)
    for name in PROGRAMS:
        (directory / "bin" / name).write_text(MOCK_PROGRAM)
        (directory / "bin" / name).chmod(0o755)
    (directory / "etc/fslversion").write_text("6.0.7:abc\n")
    add_diffusion(study)
    (directory / "data/standard/LowerCingulum_1mm.nii.gz").symlink_to(
        study.directory / "dti/sub-00_FA.nii.gz"
    )
    monkeypatch.setenv("FSLDIR", str(directory))
    study.config["tbss"]["engine"] = "fsl"
    return directory


def read_calls(directory):
    return (directory / "calls").read_text().splitlines()


def test_registration_runs_same_commands_as_tbss_scripts(fsl_directory, tmp_path):
    fa = Volume.read(tmp_path / "dti/sub-00_FA.nii.gz")
    fsl.register_fa(fa, fa, None, tmp_path / "warp.nii.gz")
    assert read_calls(fsl_directory) == [
        "fslmaths S -min 1 -ero -roi 1 28 1 32 1 26 0 1 S_FA",
        "fslmaths S_FA -bin S_FA_mask",
        "fslmaths S_FA_mask -dilD -dilD -sub 1 -abs -add S_FA_mask S_FA_mask -odt char",
        "flirt -ref target -in S_FA -inweight S_FA_mask -omat S.mat",
        "fnirt --in=S_FA --aff=S.mat --cout=warp --config=FA_2_FMRIB58_1mm --ref=target",
        "applywarp -i S_FA -o aligned -r target -w warp --rel",
    ]


def test_non_fa_measure_is_warped_and_projected_onto_custom_skeleton(fsl_directory, tmp_path):
    names = ("mean_FA", "brain", "skeleton", "dst", "tube", "FA", "other", "warp")
    fsl.project_onto_skeleton(
        dict.fromkeys(names, tmp_path / "dti/sub-00_FA.nii.gz"), 0.2, use_custom_skeleton=True
    )
    assert read_calls(fsl_directory)[1:] == [
        "applywarp -i other -o aligned -r mean_FA -w warp",
        "fslmaths aligned -mas brain other_masked",
        "tbss_skeleton -i mean_FA -p 0.2 dst tube FA_masked projected -a other_masked -s skeleton",
    ]


@pytest.mark.parametrize(("exit_status", "expected"), [("3", "status 3"), ("0", "wrote no output")])
def test_nonzero_exit_status_or_missing_output_raises_job_error(
    fsl_directory, tmp_path, monkeypatch, exit_status, expected
):
    monkeypatch.setenv("FAILING_PROGRAM", "fnirt")
    monkeypatch.setenv("EXIT_STATUS", exit_status)
    fa = Volume.read(tmp_path / "dti/sub-00_FA.nii.gz")
    with pytest.raises(JobError, match=f"fnirt .*{expected}"):
        fsl.register_fa(fa, fa, None, tmp_path / "warp.nii.gz")
    assert not (tmp_path / "warp.nii.gz").exists()


def test_input_check_reports_missing_program_and_missing_template(fsl_directory, study):
    study.config["tbss"]["aligned"] = False
    assert "FMRIB58_FA_1mm.nii.gz does not exist" in study.write().get_validation_error()
    (fsl_directory / "bin/fnirt").unlink()
    assert "has no fnirt" in study.get_validation_error()


@pytest.mark.slow
def test_workflow_runs_one_projection_job_per_scan(fsl_directory, study):
    study.config["exclude"] = study.subject_ids[4:-4]
    study.config["evaluation"] = {"folds": 2, "inner_folds": 2}
    run_snakemake(study.write().directory, "results/work/features/RD.npz")
    assert Counter(read_calls(fsl_directory)) == {
        "tbss_skeleton -i mean_FA -o skeleton": 1,
        "fslmaths skeleton -thr 0.2 -bin mask": 1,
        "fslmaths brain -mul -1 -add 1 -add mask seeds": 1,
        "distancemap -i seeds -o dst": 1,
        "fslmaths FA -mas brain FA_masked": 8,
        "fslmaths other -mas brain other_masked": 8,
        "tbss_skeleton -i mean_FA -p 0.2 dst tube FA_masked projected -a other_masked": 8,
    }
    assert len(list(study.directory.glob("logs/project_scan/RD/*.log"))) == 8
