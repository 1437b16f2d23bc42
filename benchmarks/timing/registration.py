"""Registration of an FA map: the built-in job against FSL and ANTs.

The built-in job's time includes starting Python, reading, eroding, resampling and writing. The
baselines receive the eroded map, and only their registration is timed.
"""

from collections.abc import Iterator
from pathlib import Path

from brainvote.imaging.core.volume import Volume, save_volume
from brainvote.imaging.tbss.diffusion import erode_fa, read_measure
from processes import ResourceUsage, measure_command, measure_step
from timing.fsl import time_fsl_commands
from timing.harness import BenchmarkContext, Comparison

_ANTS_SYN_SCRIPT = """
import ants, time
fixed, moving = ants.image_read("target.nii.gz"), ants.image_read("FA.nii.gz")
start = time.process_time()
ants.registration(fixed, moving, "SyN", outprefix="ants")
print(time.process_time() - start)
"""


def measure_builtin_engine(directory: Path, fa_path: Path) -> ResourceUsage:
    """Register `fa_path` to the target in `directory`."""
    return measure_step(
        "tbss.register_scan",
        {"engine": "builtin", "files": {"FA": fa_path}},
        template=directory / "target.nii.gz",
        aligned=directory / "aligned.nii.gz",
        warp=directory / "warp.npz",
        diagnostics=directory / "diagnostics.npz",
    )


def time_fsl(context: BenchmarkContext, directory: Path) -> float:
    """Return the CPU seconds of `flirt` and `fnirt`."""
    commands = [
        "fslmaths FA -bin weight",
        "fslmaths weight -dilD -dilD -sub 1 -abs -add weight weight -odt char",
        "flirt -ref target -in FA -inweight weight -omat FA.mat",
        "fnirt --in=FA --aff=FA.mat --cout=warp --config=FA_2_FMRIB58_1mm --ref=target",
    ]
    return sum(time_fsl_commands(context, directory, commands)[-2:])


def time_ants(directory: Path, python_path: Path) -> float:
    """Return the CPU seconds of SyN, run by the interpreter `python_path`."""
    seconds_path = directory / "seconds"
    with seconds_path.open("w") as file:
        measure_command(python_path, "-c", _ANTS_SYN_SCRIPT, cwd=directory, stdout=file)
    return float(seconds_path.read_text())


def run_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    """Time the registration of `--fa` to `--template`."""
    directory, fa_path = context.create_directory("registration"), context.get_path("fa")
    fa = read_measure("FA", {"FA": str(fa_path)})
    save_volume(directory / "target.nii.gz", Volume.read(context.get_path("template")))
    save_volume(directory / "FA.nii.gz", fa.with_values(erode_fa(fa.values)))
    measure_builtin_engine(directory, fa_path)  # Warm-up: Numba compiles once per installation.
    baselines = {
        "FSL": lambda: time_fsl(context, directory),
        "ANTs SyN": lambda: time_ants(directory, context.get_path("ants")),
    }
    usage = measure_builtin_engine(directory, fa_path)
    yield Comparison("TBSS registration", "its job", "1 scan", usage, baselines)
