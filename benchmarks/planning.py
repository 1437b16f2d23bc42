"""Measure the workflow's own CPU time: to plan large studies, and to run the paper's study."""

import argparse
import ast
import inspect
import multiprocessing
import pkgutil
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path
from subprocess import DEVNULL
from tempfile import TemporaryDirectory

import nibabel
import numpy as np
import yaml
from nibabel.affines import from_matvec

from brainvote.bundle import PROFILE_DIRECTORY, SNAKEFILE
from brainvote.models.registry import MODELS
from brainvote.pipeline import runner, steps
from brainvote.pipeline.step import STEPS
from cohort import SCAN_COUNT, VOXEL_COUNT, write_tbss_study
from processes import measure_command

# Runs Snakemake, and at exit writes its CPU time, without its jobs', to the first argument.
_TIMED_SNAKEMAKE_SCRIPT = (
    "import atexit, pathlib, runpy, sys, time; path = pathlib.Path(sys.argv.pop(1));"
    "atexit.register(lambda: path.write_text(str(time.process_time())));"
    "runpy.run_module('snakemake', run_name='__main__')"
)


def write_imaging_study(study_directory: Path, scan_count: int) -> None:
    """Write a TBSS and VBM study whose scans are coarse spheres of noise that pass validation."""
    rng = np.random.default_rng(0)
    sphere = np.linalg.norm(np.indices((28, 28, 28)) - 13.5, axis=0) < 11
    affine = from_matvec(6 * np.eye(3), [-81] * 3)

    def save_image(name: str, values: np.ndarray) -> None:
        image = nibabel.Nifti1Image((sphere * values).astype(np.float32), affine)
        image.to_filename(study_directory / f"{name}.nii")

    max_values = {"FA": 0.6, "MD": 1e-3, "RD": 1e-3, "LD": 1e-3, "T1": 500}
    save_image("template", 0.1 + 0.7 * rng.random(sphere.shape) ** 4)
    save_image("atlas", 1 + np.indices(sphere.shape)[0] // 4)
    for index in range(scan_count):
        for name, max_value in max_values.items():
            save_image(f"s{index}_{name}", max_value * rng.uniform(0.5, 1, sphere.shape))
    rows = [f"s{index}\t{('HC', 'AD')[index % 2]}" for index in range(scan_count)]
    sheet = "\n".join(["participant_id\tdiagnosis", *rows])
    (study_directory / "participants.tsv").write_text(sheet)
    maps = {name: f"{{participant_id}}_{name}.nii" for name in max_values}
    config = {
        "samples": "participants.tsv",
        "contrasts": [["HC", "AD"]],
        "vbm": {"t1": maps.pop("T1")},
        "tbss": {"maps": maps, "template": "template.nii"},
        "groups": {name: {"tbss": name} for name in maps}
        | {"volumes": {"regions": "GM", "atlas": "atlas.nii"}, "texture": {"texture": "GM"}},
        "ensemble": {"groups": list(maps)},
        "selection": {"groups": ["volumes", "texture"]},
    }
    (study_directory / "config.yaml").write_text(yaml.safe_dump(config))


def time_snakemake(study_directory: Path, *flags: str) -> tuple[float, float]:
    """Run the workflow, and return its CPU seconds with and without its jobs."""
    seconds_path = study_directory / "snakemake_seconds"
    usage = measure_command(
        *(sys.executable, "-c", _TIMED_SNAKEMAKE_SCRIPT, seconds_path),
        f"--snakefile={SNAKEFILE}",
        f"--directory={study_directory}",
        f"--profile={PROFILE_DIRECTORY}/local",
        *flags,
        stdout=DEVNULL,
    )
    return usage.cpu_seconds, float(seconds_path.read_text())


def time_dry_runs(study_directory: Path) -> tuple[float, float]:
    """Return the CPU seconds of a first dry run, which reads every image, and of a second one."""
    cold_seconds, warm_seconds = (time_snakemake(study_directory, "--dry-run")[0] for _ in range(2))
    return cold_seconds, warm_seconds


def print_dry_run_times(scan_counts: list[int]) -> None:
    """Print the CPU time of planning an imaging study of each size."""
    print("| scans | first dry run, which reads every image | later dry runs | ms per added scan |")
    print("| --- | --- | --- | --- |")
    previous_count, previous_seconds = 0, 0.0
    for scan_count in scan_counts:
        with TemporaryDirectory() as directory:
            write_imaging_study(Path(directory), scan_count)
            cold_seconds, warm_seconds = time_dry_runs(Path(directory))
        slope = 1000 * (warm_seconds - previous_seconds) / (scan_count - previous_count)
        cells = [
            f"{cold_seconds:.1f}",
            f"{warm_seconds:.1f}",
            f"{slope:.1f}" if previous_count else "",
        ]
        print(f"| {scan_count:,} | {' | '.join(cells)} |", flush=True)
        previous_count, previous_seconds = scan_count, warm_seconds


def print_overhead(core_count: int) -> None:
    """Run the ensemble study, and print the CPU time of Snakemake and of its jobs' start-up."""
    with TemporaryDirectory() as directory:
        study_directory = Path(directory)
        with multiprocessing.Pool(1) as pool:
            pool.apply(write_tbss_study, (study_directory, SCAN_COUNT, VOXEL_COUNT, 0))
        # The input check reads the maps for the jobs, which counts as work and not as overhead.
        cold_seconds, warm_seconds = time_dry_runs(study_directory)
        reading_seconds = cold_seconds - warm_seconds
        run_seconds, snakemake_seconds = time_snakemake(study_directory, f"--cores={core_count}")
        log_directory = study_directory / "logs"
        log_paths = [path.relative_to(log_directory) for path in log_directory.rglob("*.log")]
    for module in pkgutil.iter_modules(steps.__path__):
        import_module(f"{steps.__name__}.{module.name}")  # Fills `STEPS`.
    job_counts = Counter(map(build_import_script, log_paths))
    startup_seconds = sum(
        count * measure_command(sys.executable, "-P", "-c", script).cpu_seconds
        for script, count in job_counts.items()
    )
    total_seconds = reading_seconds + run_seconds
    print(f"The paper's size: {total_seconds:.0f} CPU s in {job_counts.total()} jobs")
    print(f"reading the maps: {reading_seconds:.1f} s")
    for name, seconds in {
        "Snakemake, with planning and checking": snakemake_seconds,
        "starting Python, with imports": startup_seconds,
        "total overhead": snakemake_seconds + startup_seconds,
    }.items():
        print(f"{name}: {seconds:.1f} s, {seconds / total_seconds:.1%}")


def build_import_script(log_path: Path) -> str:
    """Return the import statements of the job whose log is `log_path`, relative to logs/.

    The path starts with the name of the step. If the job fits a model family, it ends with that.
    """
    function = STEPS[log_path.parts[0].removesuffix(".log")].function
    statements = [f"import {runner.__name__}, {function.__module__}"]
    statements += [
        ast.unparse(node)
        for node in ast.walk(ast.parse(inspect.getsource(function)))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    if model := MODELS.get(log_path.stem.rpartition("-")[2]):
        statements.append(f"import {model.class_path.partition(':')[0]}")
    return "\n".join(statements)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=("dry-run", "overhead"))
    parser.add_argument("--scans", type=int, nargs="+", default=[250, 500, 1000])
    parser.add_argument("--cores", type=int, default=2)
    options = parser.parse_args()
    if options.benchmark == "dry-run":
        print_dry_run_times(options.scans)
    else:
        print_overhead(options.cores)


if __name__ == "__main__":
    main()
