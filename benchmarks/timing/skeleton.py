"""From aligned maps at 1 mm to four skeletonised 4D images: the built-in jobs against FSL.

Both read one compressed file per scan and measure, and write the same results. The scans are
randomly translated and scaled copies of the template; beyond 10 scans, files repeat. FSL is timed
on 1 and on 4 scans, and extrapolated linearly.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from brainvote.imaging.core.resampling import resample_volume
from brainvote.imaging.core.volume import Volume, save_volume
from cohort import GROUP_NAMES as MEASURES
from cohort import SCAN_COUNT
from processes import ResourceUsage, combine_usages, measure_step
from timing.fsl import time_fsl_commands
from timing.harness import BenchmarkContext, Comparison

DISTINCT_SCAN_COUNT, FSL_SCAN_COUNT = 10, 4

# The result of `fit_fsl_time_model`, which is measured once for all scales.
_fsl_time_model: list[float] = []


def write_aligned_maps(template_path: Path, directory: Path, rng: np.random.Generator) -> None:
    """Write every measure of `DISTINCT_SCAN_COUNT` scans."""
    template = Volume.read(template_path)
    for scan_index in range(DISTINCT_SCAN_COUNT):
        translation = np.eye(4)
        translation[:3, 3] = rng.normal(0, 1, 3)
        translated = resample_volume(template, template.grid, translation)
        fa = translated.values * 0.85 / template.values.max()
        fa *= rng.normal(1, 0.03, fa.shape)
        for index, measure in enumerate(MEASURES):
            values = (fa > 0) * (1 - fa / index) / 1000 if index else fa
            save_volume(directory / f"{scan_index}_{measure}.nii.gz", template.with_values(values))


def measure_builtin_engine(directory: Path, scan_count: int) -> ResourceUsage:
    """Run the jobs from the mean FA to the 4D images, on the maps in `directory`."""

    def list_scans(measure: str) -> list[dict[str, Any]]:
        return [
            {
                "id": str(index),
                "visit": "",
                "files": {measure: directory / f"{index % DISTINCT_SCAN_COUNT}_{measure}.nii.gz"},
            }
            for index in range(scan_count)
        ]

    output_directory = directory / "builtin"
    mean_path, mask_path = output_directory / "mean.nii.gz", output_directory / "mask.nii.gz"
    usages = [
        measure_step(
            "references.compute_mean_fa",
            {"scans": list_scans("FA")},
            template=None,
            diagnostics=[],
            mean=mean_path,
            mask=mask_path,
            quality=output_directory / "quality.npz",
        ),
        measure_step(
            "references.compute_skeleton",
            {"engine": "builtin", "threshold": 0.2, "references": {}},
            mean=mean_path,
            mask=mask_path,
            directory=output_directory,
        ),
    ]
    projection_paths = [output_directory / f"{measure}.npz" for measure in MEASURES]
    for measure, projection_path in zip(MEASURES, projection_paths, strict=True):
        settings = {"threshold": 0.2, "scans": list_scans(measure)}
        if measure != "FA":
            settings |= {"measure": measure, "warps": []}
        usages.append(
            measure_step(
                "tbss.project_fa" if measure == "FA" else "tbss.project_measure",
                settings,
                directory=output_directory,
                positions=output_directory / "positions.npy",
                projection=projection_path,
            )
        )
    usages.append(
        measure_step(
            "tbss.export_skeleton_images",
            projections=projection_paths,
            images=[
                output_directory / f"all_{measure}_skeletonised.nii.gz" for measure in MEASURES
            ],
            scan_order=output_directory / "scans.tsv",
        )
    )
    return combine_usages(usages)


def fit_fsl_time_model(context: BenchmarkContext, directory: Path) -> tuple[float, float]:
    """Return FSL's CPU seconds for the first scan, and for each additional scan."""

    def time_commands(commands: list[str]) -> float:
        return sum(time_fsl_commands(context, directory, commands))

    averaging_seconds = time_commands(_list_averaging_commands(FSL_SCAN_COUNT))
    skeleton_seconds = time_commands(
        [
            "tbss_skeleton -i mean_FA -o skeleton",
            "fslmaths skeleton -thr 0.2 -bin skeleton_mask",
            "fslmaths mask -mul -1 -add 1 -add skeleton_mask dst",
            "distancemap -i dst -o dst",
        ]
    )
    projection_seconds = time_commands(_list_projection_commands(FSL_SCAN_COUNT))
    single_scan_seconds = time_commands(_list_averaging_commands(1) + _list_projection_commands(1))
    slope = (averaging_seconds + projection_seconds - single_scan_seconds) / (FSL_SCAN_COUNT - 1)
    return skeleton_seconds + single_scan_seconds, slope


def run_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    """Time the skeleton and the projection of a cohort derived from `--template`."""
    directory, scan_count = context.create_directory("skeleton"), SCAN_COUNT * context.scale
    write_aligned_maps(context.get_path("template"), directory, context.make_rng())
    measure_builtin_engine(directory, 1)  # Warm-up: Numba compiles once per installation.

    def estimate_fsl_seconds() -> float:
        if not _fsl_time_model:
            _fsl_time_model.extend(fit_fsl_time_model(context, directory))
        first_scan_seconds, seconds_per_scan = _fsl_time_model
        return first_scan_seconds + (scan_count - 1) * seconds_per_scan

    yield Comparison(
        "TBSS skeleton and projection",
        "its jobs",
        f"{scan_count} × {len(MEASURES)} maps",
        measure_builtin_engine(directory, scan_count),
        {"FSL†": estimate_fsl_seconds},
    )


def _format_merge_command(measure: str, scan_count: int) -> str:
    """Return the command that concatenates the maps of `measure` into a 4D image."""
    inputs = " ".join(f"{index}_{measure}" for index in range(scan_count))
    return f"fslmerge -t all_{measure} {inputs}"


def _list_averaging_commands(scan_count: int) -> list[str]:
    """Return the commands of tbss_3_postreg."""
    return [
        _format_merge_command("FA", scan_count),
        "fslmaths all_FA -max 0 -Tmin -bin mask -odt char",
        "fslmaths all_FA -mas mask all_FA",
        "fslmaths all_FA -Tmean mean_FA",
    ]


def _list_projection_commands(scan_count: int) -> list[str]:
    """Return the commands of tbss_4_prestats and tbss_non_FA."""
    prefix = "tbss_skeleton -i mean_FA -p 0.2 dst builtin/tube_mask all_FA"
    commands = [f"{prefix} all_FA_skeletonised"]
    for measure in MEASURES[1:]:
        commands += [
            _format_merge_command(measure, scan_count),
            f"fslmaths all_{measure} -mas mask all_{measure}",
            f"{prefix} all_{measure}_skeletonised -a all_{measure}",
        ]
    return commands
