"""The t-test that selects regions in maps at 1.5 mm, on every fold, without reading or smoothing.

Beyond 32 scans, maps repeat. SciPy is timed on one fold and a sample of the voxels, and
extrapolated.
"""

from collections.abc import Iterator

import numpy as np
from scipy.stats import ttest_ind

from brainvote.features.ttest import select_regions_by_ttest
from cohort import make_splits
from timing.harness import BenchmarkContext, Comparison, measure_function, time_fastest_call

SCAN_COUNT, VOXEL_COUNT, REGION_COUNT, DISTINCT_MAP_COUNT = 602, 558_000, 116, 32


def run_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    """Time the region selection of all training sets."""
    rng, scan_count = context.make_rng(), SCAN_COUNT * context.scale
    maps = rng.random((DISTINCT_MAP_COUNT, VOXEL_COUNT), np.float32)
    map_indices, labels = rng.choice(DISTINCT_MAP_COUNT, scan_count), rng.choice(2, scan_count)
    splits = make_splits(labels, 10, 5 if context.scale == 1 else 1, context.seed)
    region_labels = 1 + np.arange(VOXEL_COUNT) * REGION_COUNT // VOXEL_COUNT

    def select_regions() -> None:
        select_regions_by_ttest(
            lambda scan_index: maps[map_indices[scan_index]],
            splits.subject_indices,
            labels,
            splits.training_masks,
            region_labels,
            REGION_COUNT,
        )

    def time_scipy() -> float:
        stride, mask = 10 * context.scale, splits.training_masks[0]
        samples = [maps[map_indices[mask & (labels == label)], ::stride] for label in (0, 1)]
        return time_fastest_call(lambda: ttest_ind(*samples)) * stride * len(splits.training_masks)

    size_label = f"{scan_count:,} × {VOXEL_COUNT:,}, {len(splits.repeat_fold_pairs)} folds"
    usage = measure_function(select_regions)
    yield Comparison("t-test", "Python", size_label, usage, {"SciPy†": time_scipy})
