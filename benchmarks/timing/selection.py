"""The nested selection study with its five methods, from a table to the report.

A baseline's time covers only the forests of RF-AUC-Cor's search, and counts a subset that several
values of K share once. It is timed on an even sample of the first fold's subsets, and extrapolated.
"""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from sklearn.metrics import roc_auc_score

from brainvote.experiment.presets import RF_AUC_COR_LABEL
from brainvote.pipeline import paths
from brainvote.selection.pool import FeatureSubsets
from brainvote.selection.rf_auc_cor import SELECTOR_TREE_COUNT
from brainvote.splits import OuterSplits
from brainvote.utils.typing import FloatArray, IntArray
from cohort import format_work_path, write_sample_sheet
from processes import ResourceUsage, combine_usages, measure_snakemake
from timing.harness import BenchmarkContext, Comparison, sample_evenly, time_call
from timing.libraries import ClassLoader, make_library_baselines

SCAN_COUNT, PATIENT_COUNT, FEATURE_COUNT = 382, 152, 312
_CORRELATED_BLOCK_SIZE, _SAMPLED_SUBSET_COUNT = 24, 8


def list_k_values(context: BenchmarkContext) -> list[int]:
    """Return RF-AUC-Cor's candidates for K: six at scale 1, and otherwise one."""
    return list(range(6)) if context.scale == 1 else [1]


def simulate_table(context: BenchmarkContext) -> tuple[FloatArray, IntArray]:
    """Return features and labels.

    The features form correlated blocks, as a texture measure does over distances and angles.
    """
    rng, scan_count = context.make_rng(), SCAN_COUNT * context.scale
    labels = (rng.permutation(scan_count) < PATIENT_COUNT * context.scale).astype(int)
    factors = rng.standard_normal((scan_count, FEATURE_COUNT // _CORRELATED_BLOCK_SIZE))
    factors[:, :4] += 0.7 * labels[:, None]
    noise = 0.5 * rng.standard_normal((scan_count, FEATURE_COUNT))
    return (factors.repeat(_CORRELATED_BLOCK_SIZE, axis=1) + noise).astype(np.float32), labels


@cache
def prepare_study(context: BenchmarkContext) -> tuple[Path, ResourceUsage]:
    """Write the study and read its table. Return its directory and the usage of reading."""
    directory, (values, labels) = context.create_directory("selection"), simulate_table(context)
    subject_ids = [f"sub-{index:04}" for index in range(len(values))]
    write_sample_sheet(directory, subject_ids, labels == 1, context.make_rng())
    table = pd.DataFrame(values, subject_ids, [f"f{index:03}" for index in range(FEATURE_COUNT)])
    table.to_csv(directory / "table.csv", index_label="participant_id")
    config: dict[str, object] = {
        "samples": "participants.tsv",
        "contrasts": [["HC", "AD"]],
        "groups": {"table": {"table": "table.csv"}},
        "selection": {"k": list_k_values(context), "balancing": ["none"]},
        "evaluation": {"protocols": ["nested"]},
    }
    if context.scale > 1:
        config["models"] = {"forest": {"trees": [100]}}
        config["evaluation"] = {"protocols": ["nested"], "repeats": 1, "folds": 3, "inner_folds": 2}
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    return directory, measure_snakemake(directory, paths.FEATURES.format(group="table"))


def time_selector_forests(
    values: FloatArray, labels: IntArray, feature_orders: IntArray, load_class: ClassLoader
) -> float:
    """Estimate the CPU seconds of a forest on each feature and on each distinct prefix.

    `feature_orders` has shape (candidate_count, feature_count).
    """
    forest_class = load_class("ensemble.RandomForestClassifier")
    forest = forest_class(SELECTOR_TREE_COUNT, oob_score=True, n_jobs=1)

    def score_subset(subset: tuple[int, ...]) -> float:
        forest.fit(values.take(subset, axis=1), labels)
        return roc_auc_score(labels, forest.oob_decision_function_[:, 1])

    subsets: set[tuple[int, ...]] = {(index,) for index in range(values.shape[1])}
    subsets |= {
        tuple(sorted(order[: index + 1])) for order in feature_orders for index in range(len(order))
    }
    sample = sample_evenly(sorted(subsets, key=len), _SAMPLED_SUBSET_COUNT)
    score_subset(sample[0])  # Warm-up.
    durations = [time_call(partial(score_subset, subset)) for subset in sample]
    return float(np.mean(durations)) * len(subsets)


def run_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    """Time the whole study."""
    directory, reading_usage = prepare_study(context)
    usage = combine_usages([reading_usage, measure_snakemake(directory)])
    get_path = partial(format_work_path, directory, study_name="selection")
    splits = OuterSplits.load(get_path(paths.FULL_COHORT_SPLITS))
    subsets_path = get_path(paths.SUBSETS, group="table", model=RF_AUC_COR_LABEL)
    orders = FeatureSubsets.load(subsets_path).feature_orders[0]
    (values, labels), mask = simulate_table(context), splits.training_masks[0]
    time_fold = partial(time_selector_forests, values[mask], labels[mask], orders)
    split_count = len(splits.repeat_fold_pairs)
    baselines = make_library_baselines(lambda load_class: split_count * time_fold(load_class), "†")
    size_label = f"{len(labels):,} × {FEATURE_COUNT}, {split_count} folds"
    yield Comparison("selection study", "`snakemake`", size_label, usage, baselines)
