"""From a T1 scan to modulated maps: the built-in engine's job against SPM's under Octave.

Each time covers whole jobs, including start-up, reading and writing. Jobs that run once per cohort
are excluded for both: preparing ICBM152, and registering DARTEL's template to MNI space. SPM uses
DARTEL's fastest mode, which registers each scan to existing templates.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from processes import ResourceUsage, combine_usages, measure_step
from timing.harness import BenchmarkContext, Comparison

MAP_NAMES = ("GM", "WM", "CSF", "T1")
VOXEL_SIZE = 2


def get_output_paths(directory: Path) -> dict[str, Any]:
    """Return the outputs of either engine's normalization step, by parameter name."""
    map_paths = [directory / f"{name}.nii.gz" for name in MAP_NAMES]
    return {"maps": map_paths, "metrics": directory / "metrics.npz"}


def measure_builtin_engine(directory: Path, t1_path: Path) -> ResourceUsage:
    """Segment and normalize `t1_path`, with the priors in `directory`."""
    paths = {"t1": t1_path, "priors": directory / "priors.npz", **get_output_paths(directory)}
    return measure_step("vbm.normalize_scan", {"voxel_size": VOXEL_SIZE}, **paths)


def time_spm(context: BenchmarkContext, directory: Path, t1_path: Path) -> float:
    """Return the CPU seconds of SPM's segmentation and normalization of `t1_path`."""
    spm_settings = {
        "runner": "octave",
        "path": context.get_path("spm"),
        "templates": context.get_path("dartel"),
    }
    templates, segmentation = directory / "dartel", directory / "segmentation"
    measure_step(
        "vbm.create_dartel_template",
        {"spm_settings": spm_settings},
        segmentations=[],
        templates=templates,
    )
    settings = {"spm_settings": spm_settings, "voxel_size": VOXEL_SIZE}
    usages = [
        measure_step("vbm.segment_with_spm", settings, t1=t1_path, segmentation=segmentation),
        measure_step(
            "vbm.normalize_with_spm",
            settings | {"scan_index": None},
            segmentation=segmentation,
            templates=templates,
            **get_output_paths(directory),
        ),
    ]
    return combine_usages(usages).cpu_seconds


def run_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    """Time the preprocessing of `--t1`."""
    directory, t1_path = context.create_directory("vbm"), context.get_path("t1")
    measure_step("vbm.prepare_priors", priors=directory / "priors.npz")
    measure_builtin_engine(directory, t1_path)  # Warm-up: Numba compiles once per installation.
    usage = measure_builtin_engine(directory, t1_path)
    baselines = {"SPM": lambda: time_spm(context, directory, t1_path)}
    yield Comparison("VBM, T1 to modulated maps", "its job", "1 scan", usage, baselines)
