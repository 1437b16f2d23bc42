"""The nested ensemble study from skeletonised maps to the report, with and without adjustment."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import pandas as pd
from sklearn.linear_model import LinearRegression

from brainvote.pipeline import paths
from brainvote.utils.typing import FloatArray
from cohort import GROUP_NAMES, SCAN_COUNT, VOXEL_COUNT, update_config, write_tbss_study
from processes import ResourceUsage, combine_usages, measure_snakemake
from timing.harness import BenchmarkContext, Comparison, time_fastest_call
from timing.libraries import make_library_baselines
from timing.sklearn_baseline import SklearnBaseline

_SINGLE_REPEAT_EVALUATION = {"protocols": ["nested"], "repeats": 1}
_LARGE_SCALE_CONFIG = {
    "evaluation": _SINGLE_REPEAT_EVALUATION | {"folds": 3, "inner_folds": 2},
    "models": {"forest": {"trees": [100]}, "mlp": {"layers": [1], "activation": ["relu"]}},
}


@dataclass(frozen=True)
class Study:
    """A study on disk whose features have been extracted, at the cost of `reading_usage`."""

    directory: Path
    size_label: str
    reading_usage: ResourceUsage

    def measure_run(self) -> ResourceUsage:
        """Run the pending jobs, and return their usage plus `reading_usage`."""
        return combine_usages([self.reading_usage, measure_snakemake(self.directory)])

    @cached_property
    def first_run_usage(self) -> ResourceUsage:
        """The usage of the whole study. The first access runs it."""
        return self.measure_run()

    def ensure_completed(self) -> None:
        """Run the study unless it has run."""
        _ = self.first_run_usage

    @cached_property
    def baseline(self) -> SklearnBaseline:
        """The scikit-learn baseline, with the config and splits of the first run."""
        self.ensure_completed()
        return SklearnBaseline(self.directory)


@cache
def prepare_study(context: BenchmarkContext) -> Study:
    """Write the study that several benchmarks share, and extract its features."""
    directory, scan_count = context.create_directory("ensemble"), SCAN_COUNT * context.scale
    write_tbss_study(directory, scan_count, VOXEL_COUNT, context.seed)
    if context.scale > 1:
        update_config(directory, **_LARGE_SCALE_CONFIG)
    targets = [paths.FEATURES.format(group=name) for name in GROUP_NAMES]
    size_label = f"{scan_count} × {len(GROUP_NAMES)} × {VOXEL_COUNT:,}"
    return Study(directory, size_label, measure_snakemake(directory, *targets))


def run_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    """Time the study without adjustment."""
    study = prepare_study(context)
    split_count = len(study.baseline.splits.repeat_fold_pairs)
    baselines = make_library_baselines(
        lambda load_class: split_count * study.baseline.estimate_fold_seconds(load_class), "†"
    )
    size_label = f"{study.size_label}, {split_count} folds"
    yield Comparison("ensemble study", "`snakemake`", size_label, study.first_run_usage, baselines)


def run_adjustment_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    """Rerun the study from its features with confounds, and then with a site."""
    study = prepare_study(context)
    baseline = study.baseline
    if context.scale == 1:
        update_config(study.directory, evaluation=_SINGLE_REPEAT_EVALUATION)
        update_config(study.directory, confounds=["age", "sex"])
        yield _measure_adjusted_study(study, "with confounds", _time_confound_regression)
    sheet = pd.read_table(study.directory / "participants.tsv")
    sites = pd.get_dummies(sheet["centre"], dtype="float32").to_numpy()[baseline.training_mask]
    update_config(study.directory, columns={"site": "centre"}, confounds=[])
    yield _measure_adjusted_study(
        study, "with a site", lambda values: _time_confound_regression(values, sites)
    )


def _time_confound_regression(values: FloatArray, confounds: FloatArray | None = None) -> float:
    """Return scikit-learn's CPU seconds to regress `confounds`, or two, out of `values`."""
    confounds = values[:, :2].copy() if confounds is None else confounds
    return time_fastest_call(
        lambda: values - LinearRegression().fit(confounds, values).predict(confounds)
    )


def _measure_adjusted_study(
    study: Study, description: str, time_adjustment: Callable[[FloatArray], float]
) -> Comparison:
    """Rerun `study`. A baseline adjusts each group once per training set, for all its grids."""
    usage, baseline = study.measure_run(), study.baseline
    evaluation = baseline.config["evaluation"]
    fold_count, fit_count = evaluation["folds"], evaluation["inner_folds"] + 1

    @cache
    def estimate_adjustment_seconds() -> float:
        return fit_count * len(GROUP_NAMES) * time_adjustment(baseline.group_values)

    baselines = make_library_baselines(
        lambda load_class: (
            fold_count
            * (estimate_adjustment_seconds() + baseline.estimate_fold_seconds(load_class))
        ),
        "†",
    )
    size_label = f"{study.size_label}, {fold_count} folds"
    return Comparison(f"ensemble study {description}", "`snakemake`", size_label, usage, baselines)
