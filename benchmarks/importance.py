"""Measure how well feature importance separates a true effect from suppressors, and its cost."""

import argparse
from time import process_time

import numpy as np
import pandas as pd
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from brainvote.config.schema import coerce_to_schema
from brainvote.evaluation.importance import (
    FirmImportance,
    compute_fold_agreement,
    compute_top_frequencies,
)
from brainvote.experiment.definition import Pipeline
from brainvote.experiment.execution import cross_validate_pipeline
from brainvote.selection.pool import FeaturePool
from brainvote.splits import InnerSplits, OuterSplits
from brainvote.utils.typing import FloatArray
from brainvote.validation.inputs import load_config_schema
from cohort import SCAN_COUNT, VOXEL_COUNT, make_feature_pool, make_splits

MODEL_NAMES = ("svm", "forest", "mlp")
DEFAULT_GRIDS = coerce_to_schema({}, load_config_schema())["models"]
LABELS = np.arange(SCAN_COUNT) % 2
FEATURE_COUNT, REGION_SIZE = 500, 20


def compute_inner_predictions(
    model_name: str, pool: FeaturePool, splits: OuterSplits
) -> FloatArray:
    """Cross-validate one family on the group `A`, and return `Predictions.inner_predictions`."""
    pipeline = Pipeline("A", model_name, ("A",), model_name, DEFAULT_GRIDS[model_name])
    inner_splits = InnerSplits.from_outer_splits(splits, "nested", "none", 5, 0)
    predictions = cross_validate_pipeline(pipeline, pool, splits, inner_splits)
    return predictions[pipeline.key].inner_predictions


def simulate_features(seed: int, effect_type: str) -> FloatArray:
    """Return features whose first region differs between classes by a `shift` or in `variance`.

    With a shift, the second region holds suppressors: they share the noise and have no effect.
    """
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((SCAN_COUNT, FEATURE_COUNT), np.float32)
    if effect_type == "variance":
        values[LABELS == 1, :REGION_SIZE] *= 2.5
    else:
        values[:, : 2 * REGION_SIZE] *= 0.5
        values[:, : 2 * REGION_SIZE] += rng.standard_normal((SCAN_COUNT, 1))
        values[:, :REGION_SIZE] += 1.5 * LABELS[:, None]
    return values


def compute_importance(model_name: str, values: FloatArray, splits: OuterSplits) -> FloatArray:
    """Return the absolute FIRM of a family or, for any other name, a linear SVM's weights."""
    if model_name not in MODEL_NAMES:
        return np.abs(SVC(kernel="linear").fit(values, LABELS).coef_[0])
    pool = make_feature_pool({"A": values}, splits)
    inner_predictions = compute_inner_predictions(model_name, pool, splits)
    return np.abs(FirmImportance.compute(values, inner_predictions, splits).signed_importance)


def print_accuracy(seed_count: int) -> None:
    """Print how well each model's importance localizes the effect, averaged over the seeds."""
    splits, rows = make_splits(LABELS, fold_count=5, repeat_count=1), []
    scenarios = [("shift", name) for name in (*MODEL_NAMES, "raw linear weights")]
    for effect_type, model_name in [*scenarios, ("variance", "forest")]:
        for seed in range(seed_count):
            importance = compute_importance(
                model_name, simulate_features(seed, effect_type), splits
            )
            informative, suppressors, noise = np.split(importance, [REGION_SIZE, 2 * REGION_SIZE])
            top_indices = np.argsort(-importance)[:REGION_SIZE]
            rows.append(
                {
                    "effect": effect_type,
                    "model": model_name,
                    "peak is informative": informative.max() == importance.max(),
                    f"informative among top {REGION_SIZE}": np.mean(top_indices < REGION_SIZE),
                    "second region / informative": suppressors.mean() / informative.mean(),
                    "noise / informative": noise.mean() / informative.mean(),
                }
            )
    print(pd.DataFrame(rows).groupby(["effect", "model"], sort=False).mean().round(2).to_string())


def print_cpu_time(voxel_count: int, repeat_count: int) -> None:
    """Print the CPU time of one group's importance, relative to its three grid searches."""
    values = np.random.default_rng(0).standard_normal((SCAN_COUNT, voxel_count), np.float32)
    splits = make_splits(LABELS, 10, repeat_count)
    pool = make_feature_pool({"A": values}, splits)
    search_start = process_time()
    for model_name in MODEL_NAMES:
        inner_predictions = compute_inner_predictions(model_name, pool, splits)
    search_end = process_time()
    magnitudes = FirmImportance.compute(values, inner_predictions, splits).magnitudes
    compute_top_frequencies(magnitudes)
    compute_fold_agreement(magnitudes)
    search_seconds, importance_seconds = search_end - search_start, process_time() - search_end
    print(
        f"searches {search_seconds:.1f} s, importance {importance_seconds:.2f} s: "
        f"{importance_seconds / search_seconds:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--voxels", type=int, default=VOXEL_COUNT)
    parser.add_argument("--repeats", type=int, default=10)
    options = parser.parse_args()
    with threadpool_limits(1):
        print_accuracy(options.seeds)
        print_cpu_time(options.voxels, options.repeats)


if __name__ == "__main__":
    main()
