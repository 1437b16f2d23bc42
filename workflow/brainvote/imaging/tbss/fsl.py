"""The FSL engine, which runs the commands of FSL's tbss_* scripts from the user's installation.

The scripts themselves are not used, because they move their inputs, continue after a failure and
order volumes by file name. Here each step runs on copies with fixed names in a temporary
directory, and a missing output is an error.
"""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from math import nan
from pathlib import Path
from shutil import copyfile
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from brainvote.imaging.core.volume import Volume, save_volume
from brainvote.utils.errors import InputError, JobError, format_list
from brainvote.utils.io import write_atomically

if TYPE_CHECKING:  # The input check imports this module and must not load Numba or SciPy.
    from brainvote.imaging.core.pose import Pose

_COHORT_PROGRAMS = ("fslmaths", "tbss_skeleton", "distancemap")
_REGISTRATION_PROGRAMS = ("flirt", "fnirt", "applywarp")
_BUILTIN_ENGINE_HINT = "or set `tbss: {engine: builtin}`, which does not require FSL"


def get_fsl_program_path(name: str) -> Path:
    """Return the path of the FSL executable `name`."""
    return _get_fsl_directory() / "bin" / name


def get_fsl_standard_image_path(name: str) -> Path:
    """Return the path of the standard-space image with the file stem `name`."""
    return _get_fsl_directory() / "data" / "standard" / f"{name}.nii.gz"


def check_fsl_installation(aligned: bool) -> str:
    """Check that the required FSL programs are installed, and return FSL's version.

    Parameters
    ----------
    aligned
        Whether the scans are already aligned, so that no registration program is required.

    Raises
    ------
    InputError
        If FSLDIR is not set, or a required program is missing.
    """
    if not os.environ.get("FSLDIR"):
        raise InputError(
            "`tbss.engine` is fsl, but FSLDIR is not set. Set it to FSL's installation directory, "
            f"{_BUILTIN_ENGINE_HINT}."
        )
    programs = _COHORT_PROGRAMS + (() if aligned else _REGISTRATION_PROGRAMS)
    if missing := [name for name in programs if not os.access(get_fsl_program_path(name), os.X_OK)]:
        raise InputError(
            f"`tbss.engine` is fsl, but {_get_fsl_directory() / 'bin'} has no "
            f"{format_list(missing)}. Install FSL there or correct FSLDIR, {_BUILTIN_ENGINE_HINT}."
        )
    with suppress(OSError):
        return (_get_fsl_directory() / "etc" / "fslversion").read_text().partition(":")[0].strip()
    return "of unknown version"


def _get_fsl_directory() -> Path:
    """Return FSLDIR as an absolute path."""
    return Path(os.environ["FSLDIR"]).absolute()


def register_fa(
    fa: Volume, template: Volume, pose: "Pose", warp_path: Path
) -> tuple[Volume, float]:
    """Implement `TbssEngine.register_fa`. `pose` is unused, because flirt runs its own search."""
    x_size, y_size, z_size = (size - 2 for size in fa.values.shape)
    with _create_working_directory({"S": fa, "target": template}) as directory:
        _run_fsl_command(
            directory,
            f"fslmaths S -min 1 -ero -roi 1 {x_size} 1 {y_size} 1 {z_size} 0 1 S_FA",
            "S_FA",
        )
        _run_fsl_command(directory, "fslmaths S_FA -bin S_FA_mask", "S_FA_mask")
        _run_fsl_command(
            directory,
            "fslmaths S_FA_mask -dilD -dilD -sub 1 -abs -add S_FA_mask S_FA_mask -odt char",
            "S_FA_mask",
        )
        _run_fsl_command(
            directory, "flirt -ref target -in S_FA -inweight S_FA_mask -omat S.mat", "S.mat"
        )
        coefficients_path = _run_fsl_command(
            directory,
            "fnirt --in=S_FA --aff=S.mat --cout=warp --config=FA_2_FMRIB58_1mm --ref=target",
            "warp",
        )
        aligned_path = _run_fsl_command(
            directory, "applywarp -i S_FA -o aligned -r target -w warp --rel", "aligned"
        )
        with write_atomically(warp_path) as temporary_path:
            copyfile(coefficients_path, temporary_path)
        return Volume.read(aligned_path), nan


def compute_skeleton(mean_fa: Volume) -> Volume:
    """Implement `TbssEngine.compute_skeleton`."""
    with _create_working_directory({"mean_FA": mean_fa}) as directory:
        return Volume.read(
            _run_fsl_command(directory, "tbss_skeleton -i mean_FA -o skeleton", "skeleton")
        )


def compute_distance_map(
    skeleton: Volume, brain_mask: Volume, threshold: float
) -> tuple[Volume, Volume]:
    """Implement `TbssEngine.compute_distance_map`."""
    with _create_working_directory({"skeleton": skeleton, "brain": brain_mask}) as directory:
        mask_path = _run_fsl_command(
            directory, f"fslmaths skeleton -thr {threshold} -bin mask", "mask"
        )
        _run_fsl_command(directory, "fslmaths brain -mul -1 -add 1 -add mask seeds", "seeds")
        return Volume.read(mask_path), Volume.read(
            _run_fsl_command(directory, "distancemap -i seeds -o dst", "dst")
        )


def project_onto_skeleton(
    images: Mapping[str, Volume | Path], threshold: float, use_custom_skeleton: bool
) -> Volume:
    """Project one measure of one scan onto the skeleton.

    Parameters
    ----------
    images
        The cohort's "mean_FA", "brain", "skeleton", "dst" and "tube", and the scan's aligned "FA".
        If "other" is present, that measure is projected instead, from the voxels that FA selects;
        if "warp" is present too, it is first applied to "other".
    threshold
        Only skeleton voxels with a mean FA above this receive a value.
    use_custom_skeleton
        Whether to project onto "skeleton" instead of the skeleton of "mean_FA".
    """
    with _create_working_directory(images) as directory:
        _run_fsl_command(directory, "fslmaths FA -mas brain FA_masked", "FA_masked")
        command = f"tbss_skeleton -i mean_FA -p {threshold} dst tube FA_masked projected"
        if "other" in images:
            stem = "other"
            if "warp" in images:
                stem = "aligned"
                _run_fsl_command(
                    directory, "applywarp -i other -o aligned -r mean_FA -w warp", stem
                )
            _run_fsl_command(directory, f"fslmaths {stem} -mas brain other_masked", "other_masked")
            command += " -a other_masked"
        if use_custom_skeleton:
            command += " -s skeleton"
        return Volume.read(_run_fsl_command(directory, command, "projected"))


@contextmanager
def _create_working_directory(images: Mapping[str, Volume | Path]) -> Iterator[Path]:
    """Yield a temporary directory that contains each image as `<key>.nii.gz`."""
    with TemporaryDirectory(prefix="brainvote-") as directory:
        for stem, image in images.items():
            path = Path(directory, f"{stem}.nii.gz")
            if isinstance(image, Path):
                copyfile(image, path)
            else:
                save_volume(path, image)
        yield Path(directory)


def _run_fsl_command(directory: Path, command: str, output_name: str) -> Path:
    """Log `command`, run it in `directory`, and return the path of its output."""
    program, *arguments = command.split()
    # Flushed so that the command precedes FSL's own messages in the job's log.
    print(command, flush=True)
    environment = {**os.environ, "FSLOUTPUTTYPE": "NIFTI_GZ"}
    exit_status = subprocess.run(
        [get_fsl_program_path(program), *arguments], cwd=directory, env=environment
    ).returncode
    output_path = directory / (output_name if "." in output_name else f"{output_name}.nii.gz")
    if exit_status or not output_path.exists():
        reason = f"exited with status {exit_status}" if exit_status else "wrote no output file"
        raise JobError(f"FSL's {program} {reason}. See its messages above.")
    return output_path
