"""Time 1,000 permutations of the SVM-only study at the paper's size, and ten in scikit-learn."""

import argparse
import secrets
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from threadpoolctl import threadpool_limits

from cohort import SCAN_COUNT, VOXEL_COUNT, update_config, write_tbss_study
from processes import measure_snakemake
from timing.libraries import load_estimator_class
from timing.sklearn_baseline import SklearnBaseline

BASELINE_PERMUTATION_COUNT = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--permutations", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    options = parser.parse_args()
    with TemporaryDirectory() as temporary_directory:
        study_directory = Path(temporary_directory)
        write_tbss_study(study_directory, SCAN_COUNT, VOXEL_COUNT, options.seed)
        update_config(
            study_directory,
            evaluation={
                "permutations": options.permutations,
                "repeats": 1,
                "protocols": ["nested"],
            },
            ensemble={"models": ["svm"], "balancing": ["none"]},
        )
        usage = measure_snakemake(study_directory)
        print(
            f"Seed {options.seed}. The study, its report and {options.permutations:,} permutations:"
        )
        print(f"brainvote: {usage.cpu_seconds:,.0f} CPU s, {usage.peak_gb:.2f} GB", flush=True)
        baseline = SklearnBaseline(study_directory)
    fold_seconds = baseline.estimate_fold_seconds(partial(load_estimator_class, "sklearn"))
    seconds = len(baseline.splits.repeat_fold_pairs) * fold_seconds
    print(f"scikit-learn, extrapolated from five fits: {seconds:,.0f} CPU s for one permutation,")
    print(f"and {BASELINE_PERMUTATION_COUNT * seconds:,.0f} for {BASELINE_PERMUTATION_COUNT}.")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
