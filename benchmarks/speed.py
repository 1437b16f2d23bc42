"""Time each feature and its baselines on one core, and print one table.

A baseline marked † is timed on a sample of its work and extrapolated, as its module in timing/
describes.
"""

import argparse
import secrets
import traceback
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

from threadpoolctl import threadpool_limits

from timing import (
    commands,
    ensemble,
    estimators,
    reading,
    registration,
    selection,
    skeleton,
    texture,
    ttest,
    vbm,
)
from timing.harness import TABLE_HEADER, BenchmarkContext, MissingOptionError

# The order matters: `adjusted` modifies the study that the preceding benchmarks share.
BENCHMARKS = {
    "ensemble": ensemble.run_benchmark,
    "reading": reading.run_benchmark,
    "startup": commands.run_startup_benchmark,
    "report": commands.run_report_benchmark,
    "predict": commands.run_predict_benchmark,
    "adjusted": ensemble.run_adjustment_benchmark,
    "selection": selection.run_benchmark,
    "estimators": estimators.run_benchmark,
    "ttest": ttest.run_benchmark,
    "texture": texture.run_benchmark,
    "registration": registration.run_benchmark,
    "skeleton": skeleton.run_benchmark,
    "vbm": vbm.run_benchmark,
}
# These process a single scan, so they run only at scale 1.
SINGLE_SCAN_BENCHMARKS = ("texture", "registration", "vbm")
PATH_OPTIONS = {
    "template": "an FA template at 1 mm",
    "fa": "a native FA map",
    "t1": "a whole-head T1 scan",
    "fsl": "FSL's directory",
    "ants": "a Python interpreter with antspyx installed",
    "spm": "SPM12's directory, compiled for Octave",
    "dartel": "a directory with DARTEL's Template_1.nii to Template_6.nii, at 2 mm",
}


def parse_options() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS, help="the benchmarks to run"
    )
    parser.add_argument(
        "--scales",
        nargs="+",
        type=int,
        default=[1, 10],
        help="multiples of the papers' scan counts",
    )
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    for name, description in PATH_OPTIONS.items():
        parser.add_argument(f"--{name}", type=Path, help=description)
    return parser.parse_args()


def print_results(name: str, context: BenchmarkContext) -> bool:
    """Run one benchmark and print its rows. On failure, print the traceback and return False."""
    try:
        for comparison in BENCHMARKS[name](context):
            print(comparison.measure_and_format_row(), flush=True)
    except MissingOptionError as error:
        print(f"| {name} | skipped: {error} |" + " – |" * 6, flush=True)
    except Exception:  # One failure must not abort the rest of a long run.
        traceback.print_exc()
        return False
    return True


def main() -> None:
    options = parse_options()
    print(f"Seed {options.seed}.\n\n{TABLE_HEADER}\n" + "| --- " * 8 + "|", flush=True)
    failed_names = []
    for scale in options.scales:
        with TemporaryDirectory() as directory:
            context = BenchmarkContext(scale, options.seed, Path(directory), vars(options))
            for name in BENCHMARKS:
                if name not in options.only or (scale != 1 and name in SINGLE_SCAN_BENCHMARKS):
                    continue
                if not print_results(name, context):
                    failed_names.append(name)
    if failed_names:
        raise SystemExit(f"These benchmarks failed: {', '.join(failed_names)}.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        main()
