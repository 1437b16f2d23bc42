"""Construction of SPM batch jobs and their execution under MATLAB, Octave or standalone SPM.

Every field is set, since defaults differ between SPM versions. Files have fixed names in SPM's
working directory, so user paths never need MATLAB quoting or encoding.
"""

import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from brainvote.imaging.vbm.spm_installation import (
    DARTEL_SOURCE_PATH,
    DARTEL_TEMPLATE_FILENAMES,
    SpmSettings,
    find_spm_executable,
    patch_dartel_for_octave,
    resolve_spm_path,
)
from brainvote.utils.errors import JobError, format_list

# A module maps each field below `matlabbatch{n}.spm` to a MATLAB expression.
BatchModule = dict[str, object]

DARTEL_TEMPLATE_MODULE = "tools.dartel.warp"
_TISSUE_GAUSSIAN_COUNTS = (1, 1, 2, 3, 4, 2)
# For each of DARTEL's six stages: regularization, log2 of the time step count, template smoothing.
_DARTEL_STAGES = ((4, 0, 16), (2, 0, 8), (1, 1, 4), (0.5, 2, 2), (0.25, 4, 1), (0.25, 6, 0.5))

_BATCH_FILENAME = "job.m"
# Paths are passed in environment variables to avoid launcher-specific quoting. The cd is required
# because a startup.m may change the working directory.
_STARTUP_CODE = (
    "cd(getenv('BRAINVOTE_JOB')); addpath(getenv('BRAINVOTE_SPM')); spm('defaults','fmri'); "
    "spm_get_defaults('cmdline',true);"
)
_RUN_BATCH_CODE = f"spm_jobman('initcfg'); spm_jobman('run',fullfile(pwd,'{_BATCH_FILENAME}'));"
# The batch system would call the unpatched file. A direct call resolves to the patched copy in the
# working directory.
_RUN_PATCHED_DARTEL_CODE = (
    f"addpath(fullfile(spm('Dir'),'toolbox','DARTEL')); eval(fileread('{_BATCH_FILENAME}')); "
    f"{DARTEL_SOURCE_PATH.stem}(matlabbatch{{1}}.spm.{DARTEL_TEMPLATE_MODULE});"
)
_RUNNER_OPTIONS = {
    "matlab": ["-singleCompThread", "-batch"],
    "octave": ["--no-gui", "--no-window-system", "--norc", "--quiet", "--eval"],
}
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)
# SPM continues after most of these errors, with defaults or with a partially loaded batch.
_SPM_ERROR_PATTERN = re.compile(
    r"^Item .*: |Load failed: |No batch job found|Can not initialise |(^| - )Failed  '"
)


def build_segmentation_module(t1_filename: str, import_voxel_size: float) -> BatchModule:
    """Build the Segment module.

    It writes the bias-corrected scan (prefix m), three tissue maps (c1 to c3) and the DARTEL
    imports (rc1, rc2).

    Parameters
    ----------
    t1_filename
        Scan in the working directory.
    import_voxel_size
        Voxel size of the DARTEL imports, in mm.
    """
    fields: BatchModule = {
        "channel.vols": _format_file_cell_array(f"{t1_filename},1"),
        "channel.biasreg": 0.001,
        "channel.biasfwhm": 60,
        "channel.write": "[0 1]",
    }
    for number, gaussian_count in enumerate(_TISSUE_GAUSSIAN_COUNTS, 1):
        fields |= {
            f"tissue({number}).tpm": f"{{fullfile(spm('Dir'),'tpm','TPM.nii,{number}')}}",
            f"tissue({number}).ngaus": gaussian_count,
            f"tissue({number}).native": f"[{number <= 3:d} {number <= 2:d}]",
            f"tissue({number}).warped": "[0 0]",
        }
    fields |= {
        "warp.mrf": 1,
        "warp.cleanup": 1,
        "warp.reg": "[0 0.001 0.5 0.05 0.2]",
        "warp.affreg": "'mni'",
        "warp.fwhm": 0,
        "warp.samp": 3,
        "warp.write": "[0 0]",
        "warp.bb": "NaN(2,3)",
        "warp.vox": f"{import_voxel_size:g}",
    }
    return _prefix_fields("spatial.preproc", fields)


def build_template_module(gm_filenames: Sequence[str], wm_filenames: Sequence[str]) -> BatchModule:
    """Build the module that writes DARTEL templates and u_<GM stem>_Template.nii for each scan.

    Parameters
    ----------
    gm_filenames, wm_filenames
        DARTEL imports of the scans, in the same order.
    """
    fields = _build_dartel_fields(gm_filenames, wm_filenames) | {"settings.template": "'Template'"}
    for stage, (_, _, smoothing) in enumerate(_DARTEL_STAGES, 1):
        fields[f"settings.param({stage}).slam"] = smoothing
    return _prefix_fields(DARTEL_TEMPLATE_MODULE, fields)


def build_registration_module(gm_filename: str, wm_filename: str) -> BatchModule:
    """Build the module that writes u_<gm_filename>, the flow field to existing templates.

    Parameters
    ----------
    gm_filename, wm_filename
        DARTEL imports of the scan.
    """
    fields = _build_dartel_fields([gm_filename], [wm_filename])
    for stage, template_filename in enumerate(DARTEL_TEMPLATE_FILENAMES, 1):
        fields[f"settings.param({stage}).template"] = _format_file_cell_array(template_filename)
    return _prefix_fields("tools.dartel.warp1", fields)


def build_modulation_module(
    flow_field_filename: str, image_filenames: Sequence[str], voxel_size: float
) -> BatchModule:
    """Build the module that writes modulated, unsmoothed images in MNI space (prefix mw).

    Parameters
    ----------
    flow_field_filename
        DARTEL flow field of the scan.
    image_filenames
        Images to warp.
    voxel_size
        Output voxel size, in mm.
    """
    fields: BatchModule = {
        "template": _format_file_cell_array(DARTEL_TEMPLATE_FILENAMES[-1]),
        "data.subj.flowfield": _format_file_cell_array(flow_field_filename),
        "data.subj.images": _format_file_cell_array(*image_filenames),
        "vox": f"{voxel_size:g}*[1 1 1]",
        "bb": "NaN(2,3)",
        "preserve": 1,
        "fwhm": "[0 0 0]",
    }
    return _prefix_fields("tools.dartel.mni_norm", fields)


def build_interpolation_module(
    flow_field_filename: str, image_filenames: Sequence[str], reference_image: str | None = None
) -> BatchModule:
    """Build the module that writes unmodulated images in MNI space (prefix w).

    The module of `build_modulation_module` can also write unmodulated images, but its forward
    mapping (push) leaves streaks and holes.

    Parameters
    ----------
    flow_field_filename
        DARTEL flow field of the scan.
    image_filenames
        Images to warp.
    reference_image
        Image that defines the output grid; by default, the template.
    """
    fields: BatchModule = {
        "comp{1}.dartel.flowfield": _format_file_cell_array(flow_field_filename),
        "comp{1}.dartel.times": "[1 0]",
        "comp{1}.dartel.K": 6,
        "comp{1}.dartel.template": _format_file_cell_array(DARTEL_TEMPLATE_FILENAMES[-1]),
    }
    if reference_image:
        fields["comp{2}.id.space"] = _format_file_cell_array(reference_image)
    fields |= {
        "out{1}.pull.fnames": _format_file_cell_array(*image_filenames),
        "out{1}.pull.savedir.savesrc": 1,
        "out{1}.pull.interp": 1,
        "out{1}.pull.mask": 0,
        "out{1}.pull.fwhm": "[0 0 0]",
        "out{1}.pull.prefix": "'w'",
    }
    return _prefix_fields("util.defs", fields)


def format_batch_script(modules: Sequence[BatchModule]) -> str:
    """Format `modules` as the MATLAB script that defines `matlabbatch`."""
    return "".join(
        f"matlabbatch{{{number}}}.spm.{field} = {value};\n"
        for number, module in enumerate(modules, 1)
        for field, value in module.items()
    )


def run_spm_batch(
    modules: Sequence[BatchModule],
    working_directory: Path,
    settings: SpmSettings,
    expected_filenames: Iterable[str],
) -> None:
    """Run a batch in SPM, forwarding its output to the job's log.

    The exit status is unreliable, so `JobError` is also raised if SPM prints an error or an
    expected file is missing.

    Parameters
    ----------
    modules
        Batch modules, in execution order.
    working_directory
        Contains the input files and receives the output files.
    settings
        The `vbm.spm` section of the config.
    expected_filenames
        Files that must exist in `working_directory` afterwards.
    """
    (working_directory / _BATCH_FILENAME).write_text(format_batch_script(modules), encoding="ascii")
    matlab_code = _RUN_BATCH_CODE
    if settings["runner"] == "octave" and f"{DARTEL_TEMPLATE_MODULE}.images" in modules[0]:
        (working_directory / DARTEL_SOURCE_PATH.name).write_bytes(
            patch_dartel_for_octave(resolve_spm_path(settings, "path"))
        )
        matlab_code = _RUN_PATCHED_DARTEL_CODE
    exit_status, lines = _launch_spm(matlab_code, working_directory, settings)
    for index, line in enumerate(lines):
        if _SPM_ERROR_PATTERN.search(line):
            # SPM prints the field name or the error message on the next line.
            message = " ".join(lines[index : index + 2])
            raise JobError(f"SPM reported an error: {message}\nSee its output above.")
    if exit_status:
        termination = (
            f"was terminated by signal {-exit_status}"
            if exit_status < 0
            else f"exited with status {exit_status}"
        )
        raise JobError(f"SPM {termination}. See its output above.")
    if missing_filenames := [
        filename for filename in expected_filenames if not (working_directory / filename).is_file()
    ]:
        raise JobError(f"SPM did not write {format_list(missing_filenames)}. See its output above.")


def _build_dartel_fields(gm_filenames: Sequence[str], wm_filenames: Sequence[str]) -> BatchModule:
    """Build the fields that template creation and registration have in common."""
    gm_cell = _format_file_cell_array(*gm_filenames)
    wm_cell = _format_file_cell_array(*wm_filenames)
    fields: BatchModule = {
        "images": f"{{{gm_cell},{wm_cell}}}",
        "settings.rform": 0,
        "settings.optim.lmreg": 0.01,
        "settings.optim.cyc": 3,
        "settings.optim.its": 3,
    }
    for stage, (regularization, log2_step_count, _) in enumerate(_DARTEL_STAGES, 1):
        fields |= {
            f"settings.param({stage}).its": 3,
            f"settings.param({stage}).rparam": f"[{regularization:g} {regularization / 2:g} 1e-6]",
            f"settings.param({stage}).K": log2_step_count,
        }
    return fields


def _format_file_cell_array(*filenames: str) -> str:
    """Format a MATLAB cell array of the paths of `filenames` in the working directory."""
    return "{" + ";".join(f"fullfile(pwd,'{filename}')" for filename in filenames) + "}"


def _prefix_fields(module_name: str, fields: BatchModule) -> BatchModule:
    """Qualify each key of `fields` with `module_name`."""
    return {f"{module_name}.{field}": value for field, value in fields.items()}


def _launch_spm(
    matlab_code: str, working_directory: Path, settings: SpmSettings
) -> tuple[int, list[str]]:
    """Run the SPM process, and return its exit status and output lines."""
    runner = settings["runner"]
    executable = find_spm_executable(settings)
    if not executable:
        raise JobError(
            f"Cannot find the {runner} executable that `vbm.spm` specifies on this machine."
        )
    command = [str(executable)] + (
        [str(resolve_spm_path(settings, "runtime")), "batch", _BATCH_FILENAME]
        if runner == "standalone"
        else [*_RUNNER_OPTIONS[runner], f"{_STARTUP_CODE} {matlab_code}"]
    )
    print(*command, flush=True)
    path_variables = {
        "BRAINVOTE_JOB": working_directory.absolute(),
        "BRAINVOTE_SPM": resolve_spm_path(settings, "path"),
    }
    lines = []
    with subprocess.Popen(
        command,
        cwd=working_directory,
        env=os.environ
        | _SINGLE_THREAD_ENVIRONMENT
        | {name: str(path) for name, path in path_variables.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line.strip())
    return process.returncode, lines
