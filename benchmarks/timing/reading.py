"""Reading the user's files into feature groups.

brainvote's time includes Snakemake and the input check; a baseline's includes its imports. The
baselines for images are timed on a few maps, and extrapolated.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import nibabel
import numpy as np
from nilearn.maskers import NiftiMasker

from processes import measure_command
from timing import ensemble, selection
from timing.harness import Baselines, BenchmarkContext, Comparison, sample_evenly, time_call

_SAMPLED_MAP_COUNT = 12


def make_image_baselines(study_directory: Path) -> Baselines:
    """Return baselines that read and mask the maps in `study_directory`."""
    paths = sorted(study_directory.glob("sub-*.nii.gz"))
    sampled_paths = sample_evenly(paths, _SAMPLED_MAP_COUNT)
    mask_path = study_directory / "mask.nii.gz"

    def estimate_seconds(module_name: str, read_sample: Callable[[], object]) -> float:
        import_seconds = measure_command(sys.executable, "-c", f"import {module_name}").cpu_seconds
        return import_seconds + time_call(read_sample) * len(paths) / len(sampled_paths)

    def read_image(path: Path) -> np.ndarray:
        return np.asarray(nibabel.load(path).dataobj)

    def time_nibabel() -> float:
        indices = np.nonzero(read_image(mask_path))
        return estimate_seconds(
            "nibabel", lambda: [read_image(path)[indices] for path in sampled_paths]
        )

    def time_nilearn() -> float:
        masker = NiftiMasker(mask_path, reports=False).fit()
        return estimate_seconds("nilearn.maskers", lambda: masker.transform(sampled_paths))

    return {"nilearn†": time_nilearn, "nibabel†": time_nibabel}


def run_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    """Time reading the ensemble study's maps and the selection study's table."""
    study = ensemble.prepare_study(context)
    baselines = make_image_baselines(study.directory)
    yield Comparison(
        "reading images", "`snakemake`", study.size_label, study.reading_usage, baselines
    )

    directory, usage = selection.prepare_study(context)
    command = [sys.executable, "-c", "import pandas; pandas.read_csv('table.csv', index_col=0)"]
    baselines = {"pandas": lambda: measure_command(*command, cwd=directory).cpu_seconds}
    size_label = f"{selection.SCAN_COUNT * context.scale:,} × {selection.FEATURE_COUNT}"
    yield Comparison("reading a table", "`snakemake`", size_label, usage, baselines)
