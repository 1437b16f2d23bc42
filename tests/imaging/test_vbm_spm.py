"""Tests of the SPM engine with a fake SPM. Expected batches and messages are from real runs."""

import shlex
import subprocess
import sys
from pathlib import Path
from shutil import copytree
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from nibabel import affines

from brainvote.imaging.core.volume import Volume
from brainvote.imaging.vbm import spm_batch
from brainvote.imaging.vbm.spm import (
    compute_tissue_correlation,
    create_dartel_template,
    detect_misorientation,
    detect_warped_skull_stripping,
    load_template_tissues,
    normalize_with_spm,
    segment_with_spm,
)
from brainvote.imaging.vbm.spm_batch import run_spm_batch
from brainvote.imaging.vbm.spm_installation import (
    DARTEL_SOURCE_PATH,
    DARTEL_TEMPLATE_FILENAMES,
    check_spm_installation,
)
from brainvote.utils.errors import InputError, JobError
from spm_standin import install_fake_spm, read_spm_calls

SPECIAL_CHARACTER_NAME = 'Zoë\'s "study", 100% $HOME'
VOXEL_SIZE_MM = 6
STARTUP_CODE = (
    "cd(getenv('BRAINVOTE_JOB')); addpath(getenv('BRAINVOTE_SPM')); spm('defaults','fmri'); "
    "spm_get_defaults('cmdline',true); "
)
RUN_BATCH_CODE = STARTUP_CODE + "spm_jobman('initcfg'); spm_jobman('run',fullfile(pwd,'job.m'));"
OCTAVE_OPTIONS = ["--no-gui", "--no-window-system", "--norc", "--quiet", "--eval"]


def simulate_head(scale, origin=(0, 0, 0)):
    """Simulate a head: grey matter around anterior superior white matter, and a bright scalp."""
    shape = np.array([36, 42, 36])
    axes = np.diag([-VOXEL_SIZE_MM, VOXEL_SIZE_MM, VOXEL_SIZE_MM])
    coordinates = ((np.indices(shape).T - (shape - 1) / 2) @ axes).T / scale
    radius = np.linalg.norm(coordinates.T / [70, 85, 65], axis=-1).T
    wm_mask = (radius < 0.8) & (coordinates[1] > -35) & (coordinates[2] > -20)
    values = 60 * (radius < 1) + 40 * wm_mask + 120 * (abs(radius - 1.3) < 0.12)
    return Volume(values, affines.from_matvec(axes, origin))


def read_directory_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*")}


def parse_module_fields(batch, module_name, module_number=1):
    prefix = f"matlabbatch{{{module_number}}}.spm.{module_name}."
    lines = [line.removeprefix(prefix) for line in batch.splitlines() if line.startswith(prefix)]
    return dict(line.removesuffix(";").split(" = ") for line in lines)


def format_file_cell_array(*filenames):
    return "{" + ";".join(f"fullfile(pwd,'{filename}')" for filename in filenames) + "}"


def build_stage_fields(**values_by_field):
    return {
        f"settings.param({stage}).{field}": str(value)
        for field, values in values_by_field.items()
        for stage, value in enumerate(values, 1)
    }


DARTEL_FIELDS = {
    "settings.rform": "0",
    "settings.optim.lmreg": "0.01",
    "settings.optim.cyc": "3",
    "settings.optim.its": "3",
} | build_stage_fields(
    its=[3] * 6,
    rparam=[
        f"[{weights} 1e-6]" for weights in ("4 2", "2 1", "1 0.5", "0.5 0.25", *["0.25 0.125"] * 2)
    ],
    K=[0, 0, 1, 2, 4, 6],
)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Run all three steps on two scans, in a directory whose name has special characters."""
    root = tmp_path_factory.mktemp("spm") / SPECIAL_CHARACTER_NAME
    settings, template_directory = install_fake_spm(root), root / "template"
    scans, directories = (
        [simulate_head(1), simulate_head(0.9, origin=(250, -40, 90))],
        [root / "a", root / "b"],
    )
    for scan, directory in zip(scans, directories, strict=True):
        segment_with_spm(scan, directory, settings, VOXEL_SIZE_MM)
    initial_contents = [read_directory_contents(directory) for directory in directories]
    create_dartel_template(directories, template_directory, settings)
    initial_contents.append(read_directory_contents(template_directory))
    result = normalize_with_spm(directories[1], template_directory, 1, settings, VOXEL_SIZE_MM)
    return SimpleNamespace(
        root=root,
        settings=settings,
        scan=scans[1],
        directories=[*directories, template_directory],
        initial_contents=initial_contents,
        result=result,
        calls=read_spm_calls(root),
    )


@pytest.fixture
def install_spm_script(tmp_path):
    """A factory of settings whose executable runs a shell script instead of the fake SPM."""

    def install_script(script, runner="octave"):
        settings = install_fake_spm(tmp_path / SPECIAL_CHARACTER_NAME, runner)
        Path(settings.get("program", settings["path"])).write_text(f"#!/bin/sh\n{script}\n")
        return settings

    return install_script


def test_segmentation_batch_sets_expected_fields(cohort):
    expected = {
        "channel.vols": format_file_cell_array("T1.nii,1"),
        "channel.biasreg": "0.001",
        "channel.biasfwhm": "60",
        "channel.write": "[0 1]",
        "warp.mrf": "1",
        "warp.cleanup": "1",
        "warp.reg": "[0 0.001 0.5 0.05 0.2]",
        "warp.affreg": "'mni'",
        "warp.fwhm": "0",
        "warp.samp": "3",
        "warp.write": "[0 0]",
        "warp.bb": "NaN(2,3)",
        "warp.vox": "6",
    }
    native_flags = ["[1 1]", "[1 1]", "[1 0]", "[0 0]", "[0 0]", "[0 0]"]
    for number, (gaussian_count, flags) in enumerate(zip("112342", native_flags, strict=True), 1):
        expected |= {
            f"tissue({number}).tpm": f"{{fullfile(spm('Dir'),'tpm','TPM.nii,{number}')}}",
            f"tissue({number}).ngaus": gaussian_count,
            f"tissue({number}).native": flags,
            f"tissue({number}).warped": "[0 0]",
        }
    assert parse_module_fields(cohort.calls[0]["batch"], "spatial.preproc") == expected


def test_template_batch_sets_expected_fields(cohort):
    gm_cell, wm_cell = (
        format_file_cell_array(f"0_rc{number}T1.nii", f"1_rc{number}T1.nii") for number in (1, 2)
    )
    assert parse_module_fields(
        cohort.calls[2]["batch"], "tools.dartel.warp"
    ) == DARTEL_FIELDS | build_stage_fields(slam=[16, 8, 4, 2, 1, 0.5]) | {
        "images": f"{{{gm_cell},{wm_cell}}}",
        "settings.template": "'Template'",
    }


def test_normalization_batch_modulates_tissues_and_interpolates_t1(cohort):
    batch = cohort.calls[4]["batch"]
    assert parse_module_fields(batch, "tools.dartel.mni_norm") == {
        "template": format_file_cell_array("Template_6.nii"),
        "data.subj.flowfield": format_file_cell_array("u_rc1T1.nii"),
        "data.subj.images": format_file_cell_array("c1T1.nii", "c2T1.nii", "c3T1.nii"),
        "vox": "6*[1 1 1]",
        "bb": "NaN(2,3)",
        "preserve": "1",
        "fwhm": "[0 0 0]",
    }
    assert parse_module_fields(batch, "util.defs", 2) == {
        "comp{1}.dartel.flowfield": format_file_cell_array("u_rc1T1.nii"),
        "comp{1}.dartel.times": "[1 0]",
        "comp{1}.dartel.K": "6",
        "comp{1}.dartel.template": format_file_cell_array("Template_6.nii"),
        "comp{2}.id.space": format_file_cell_array("mwc1T1.nii"),
        "out{1}.pull.fnames": format_file_cell_array("mT1.nii", "c1T1.nii", "c2T1.nii"),
        "out{1}.pull.savedir.savesrc": "1",
        "out{1}.pull.interp": "1",
        "out{1}.pull.mask": "0",
        "out{1}.pull.fwhm": "[0 0 0]",
        "out{1}.pull.prefix": "'w'",
    }


def test_octave_creates_templates_with_patched_copy(cohort):
    template_call = cohort.calls[2]
    expected_source = "NU = {fields.each};\ndisp(NU{i}.name);\n"
    assert template_call["scripts"] == {"spm_dartel_template.m": expected_source}
    assert template_call["command"][-1] == STARTUP_CODE + (
        "addpath(fullfile(spm('Dir'),'toolbox','DARTEL')); eval(fileread('job.m')); "
        "spm_dartel_template(matlabbatch{1}.spm.tools.dartel.warp);"
    )
    assert "cat(2" in Path(cohort.settings["path"], DARTEL_SOURCE_PATH).read_text()


def test_paths_are_passed_only_in_environment_variables(cohort):
    for call in cohort.calls:
        assert "study" not in call["batch"] + " ".join(call["command"][1:])
        assert call["environment"]["BRAINVOTE_SPM"] == cohort.settings["path"]


def test_steps_keep_only_required_files_and_do_not_modify_inputs(cohort):
    assert [
        read_directory_contents(directory) for directory in cohort.directories
    ] == cohort.initial_contents
    scan_filenames, _, template_filenames = (
        {path.name for path in file_contents} for file_contents in cohort.initial_contents
    )
    image_filenames = {f"{prefix}T1.nii.gz" for prefix in ("m", "c1", "c2", "c3", "rc1", "rc2")}
    assert scan_filenames == {*image_filenames, "centre.npy"}
    flow_field_filenames = {"u_0_rc1T1_Template.nii", "u_1_rc1T1_Template.nii"}
    assert template_filenames == {
        *DARTEL_TEMPLATE_FILENAMES,
        *flow_field_filenames,
        "Template_6_2mni.mat",
        "wTemplate_6.nii",
    }


def test_spm_input_is_recentered_and_result_has_original_grid(cohort):
    assert np.abs(Volume.read(cohort.directories[1] / "c1T1.nii.gz").compute_centroid()).max() < 10
    for volume in (cohort.result.corrected_t1, *cohort.result.native_maps.values()):
        assert volume.grid.describe_mismatch(cohort.scan.grid) is None


def test_normalize_with_spm_returns_expected_maps_and_metrics(cohort):
    result = cohort.result
    assert list(result.normalized_maps) == ["GM", "WM", "CSF", "T1"]
    for tissue in ("GM", "WM"):
        native_sum = result.native_maps[tissue].values.sum()
        assert result.normalized_maps[tissue].values.sum() == pytest.approx(native_sum, rel=0.02)
    assert np.median(
        result.normalized_maps["T1"].values[result.normalized_maps["WM"].values > 0.6]
    ) == pytest.approx(1)
    # The correlation would be lower if the other scan's flow field had been applied.
    assert result.template_correlation > 0.9
    assert (result.is_skull_stripped, result.is_misoriented) == (False, False)
    assert np.isnan(result.min_jacobian)


def test_existing_templates_are_copied_and_define_import_grid(cohort, tmp_path):
    template_directory = cohort.directories[2]
    settings = install_fake_spm(tmp_path / SPECIAL_CHARACTER_NAME, "standalone") | {
        "templates": str(template_directory)
    }
    segment_with_spm(cohort.scan, tmp_path / "scan", settings, 9)
    create_dartel_template([], tmp_path / "template", settings)
    result = normalize_with_spm(tmp_path / "scan", tmp_path / "template", None, settings, 9)
    segmentation_batch, _, normalization_batch = (
        call["batch"] for call in read_spm_calls(tmp_path / SPECIAL_CHARACTER_NAME)
    )
    assert parse_module_fields(segmentation_batch, "spatial.preproc")["warp.vox"] == "6"
    assert parse_module_fields(
        normalization_batch, "tools.dartel.warp1"
    ) == DARTEL_FIELDS | build_stage_fields(
        template=[format_file_cell_array(name) for name in DARTEL_TEMPLATE_FILENAMES]
    ) | {
        "images": f"{{{format_file_cell_array('rc1T1.nii')},{format_file_cell_array('rc2T1.nii')}}}"
    }
    assert result.normalized_maps["GM"].grid.spacing.tolist() == [9, 9, 9]
    assert result.template_correlation > 0.8
    assert read_directory_contents(template_directory) == cohort.initial_contents[2]


@pytest.mark.parametrize(
    ("template_slice", "message"),
    [(np.s_[2:], "not on the grid of SPM's DARTEL imports"), (np.s_[..., :1], "two volumes")],
)
def test_segment_with_spm_rejects_incompatible_templates(cohort, tmp_path, template_slice, message):
    template_directory = copytree(cohort.directories[2], tmp_path / "templates")
    final_template = nibabel.load(cohort.directories[2] / DARTEL_TEMPLATE_FILENAMES[-1])
    final_template.slicer[template_slice].to_filename(
        template_directory / DARTEL_TEMPLATE_FILENAMES[-1]
    )
    with pytest.raises(JobError, match=message):
        segment_with_spm(
            cohort.scan,
            tmp_path / "scan",
            install_fake_spm(tmp_path) | {"templates": template_directory},
            VOXEL_SIZE_MM,
        )


def test_quality_metrics_detect_misorientation_and_skull_stripping(cohort):
    template, result = load_template_tissues(cohort.directories[2]), cohort.result
    rotated = {
        name: volume.with_values(volume.values[:, ::-1, ::-1]) for name, volume in template.items()
    }
    assert compute_tissue_correlation(rotated, template) < 0.7
    assert detect_misorientation(rotated, template)
    brain_mask = result.normalized_maps["GM"].values + result.normalized_maps["WM"].values > 0
    assert detect_warped_skull_stripping(
        result.normalized_maps["T1"].with_values(result.normalized_maps["T1"].values * brain_mask),
        template,
    )


@pytest.mark.parametrize("is_readable", [True, False])
def test_standalone_version_is_unchanged_by_first_launch(tmp_path, monkeypatch, is_readable):
    monkeypatch.chdir(tmp_path)
    settings = install_fake_spm(tmp_path, "standalone")
    if not is_readable:
        Path("spm12.ctf").write_text("abc")
    # The fallback is the start of the SHA-256 of "abc" in FIPS 180.
    expected = "SPM12 r7771" if is_readable else "SPM12 standalone (SHA-256 ba7816bf8f01)"
    assert check_spm_installation(settings) == expected
    Path("spm12_mcr/spm12").mkdir(parents=True)
    Path("spm12_mcr/spm12/Contents.txt").write_text("% Version 7771 (SPM12) 13-Jan-20\n")
    assert check_spm_installation(settings) == expected


@pytest.mark.parametrize("runner", ["octave", "matlab", "standalone"])
def test_run_spm_batch_builds_command_line_for_runner(
    install_spm_script, tmp_path, monkeypatch, runner
):
    settings = install_spm_script('printf "%s\\n" "$0" "$@" "$OMP_NUM_THREADS" > command', runner)
    root = tmp_path / SPECIAL_CHARACTER_NAME
    expected = {
        "octave": [root / "octave", *OCTAVE_OPTIONS, RUN_BATCH_CODE],
        "matlab": [root / "matlab", "-singleCompThread", "-batch", RUN_BATCH_CODE],
        "standalone": [root / "run_spm12.sh", root / "runtime", "batch", "job.m"],
    }[runner]
    # Config paths are relative to the study directory, but SPM runs in another directory.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    relative_settings = {key: value.removeprefix(f"{tmp_path}/") for key, value in settings.items()}
    # Under Octave, template creation runs the patched source with a different command.
    build_module = (
        spm_batch.build_registration_module
        if runner == "octave"
        else spm_batch.build_template_module
    )
    run_spm_batch(
        [build_module("a", "b")], Path(SPECIAL_CHARACTER_NAME), relative_settings, ["command"]
    )
    assert (root / "command").read_text().splitlines() == [*map(str, expected), "1"]
    assert check_spm_installation(relative_settings) == "SPM12 r7771"


@pytest.mark.parametrize(
    ("spm_output", "final_command", "message"),
    [
        ("Item channel: No field(s) named\nbiasrge", "exit 0", "named biasrge"),
        ("warning: Load failed: 'job.m'", "exit 0", "Load failed"),
        ("Item 'Voxel sizes', field 'val': Size mismatch", "exit 0", "Size mismatch"),
        ("18:46:46 - Failed  'Segment'\nOut of memory", "kill -SEGV $$", "Segment' Out of memory"),
        ("License checkout failed.", "exit 1", "exited with status 1"),
        ("Running 'Segment'", "kill -KILL $$", "terminated by signal 9"),
        ("Done", "rm c2T1.nii", "did not write c2T1.nii"),
    ],
)
def test_spm_failure_raises_job_error(
    install_spm_script, tmp_path, capsys, spm_output, final_command, message
):
    touch_command = "touch mT1.nii c1T1.nii c2T1.nii c3T1.nii rc1T1.nii rc2T1.nii"
    settings = install_spm_script(
        f"{touch_command}; printf '\\377\\n%s\\n' {shlex.quote(spm_output)} >&2; {final_command}"
    )
    with pytest.raises(JobError, match=message):
        segment_with_spm(simulate_head(1), tmp_path / "scan", settings, VOXEL_SIZE_MM)
    assert spm_output in capsys.readouterr().out
    assert not read_directory_contents(tmp_path / "scan")


def test_blank_scan_and_single_scan_cohort_are_rejected(tmp_path):
    settings = install_fake_spm(tmp_path)
    with pytest.raises(JobError, match="blank"):
        segment_with_spm(
            Volume(np.full((9, 9, 9), np.nan), np.eye(4)), tmp_path / "a", settings, VOXEL_SIZE_MM
        )
    with pytest.raises(JobError, match="at least 2 scans"):
        create_dartel_template([tmp_path / "a"], tmp_path / "template", settings)


@pytest.mark.parametrize(
    ("settings", "expected_messages"),
    [
        ({"runner": "matlab"}, ["executable matlab was not found", "`vbm.spm.path` is not set"]),
        ({"runner": "standalone", "path": "."}, ["run_spm12.sh", "`vbm.spm.runtime` (not set)"]),
        (
            {"runner": "octave", "path": "nowhere", "program": "bin/oct", "templates": "none"},
            [
                "executable bin/oct was not found",
                "is missing spm.m, spm_jobman.m, tpm/TPM.nii",
                "Template_6.nii",
            ],
        ),
    ],
)
def test_check_spm_installation_reports_all_errors(
    tmp_path, monkeypatch, settings, expected_messages
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError) as exc_info:
        check_spm_installation(settings)
    for expected, message in zip(expected_messages, exc_info.value.messages, strict=True):
        assert expected in message
        assert "`vbm: {engine: builtin}`" in message


@pytest.mark.parametrize("source", ["NU = {};", "NU = cat(2,a); NU(i).b = numel(NU);"])
def test_only_octave_requires_mex_files_and_patchable_dartel_source(cohort, tmp_path, source):
    settings = install_fake_spm(tmp_path)
    Path(settings["path"], DARTEL_SOURCE_PATH).write_text(source)
    assert check_spm_installation(settings | {"templates": cohort.directories[2]}) == "SPM12 r7771"
    Path(settings["path"], "spm_diffeo.mex").unlink()
    with pytest.raises(InputError, match=r"(?s)not compiled for Octave.*cannot create DARTEL"):
        check_spm_installation(settings)
    assert check_spm_installation(settings | {"runner": "matlab"}) == "SPM12 r7771"


def test_spm_installation_module_does_not_import_numpy():
    code = "import sys, brainvote.imaging.vbm.spm_installation; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
