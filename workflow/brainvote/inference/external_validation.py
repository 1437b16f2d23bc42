"""External validation: the scores of the final models on new subjects with known labels."""

import numpy as np
import pandas as pd

from brainvote.evaluation.bias_correction import (
    INTERVAL_QUANTILES,
    draw_bootstrap_weights,
    has_all_classes,
    widen_interval,
)
from brainvote.inference.model_file import TrainedModel
from brainvote.splits import OuterSplits
from brainvote.utils.typing import FloatArray, IntArray, StrArray

_COLUMNS = [
    *("study", "contrast", "configuration", "metric", "value", "ci_low", "ci_high"),
    *("expected", "expected_low", "expected_high"),
]


def build_validation_table(
    model: TrainedModel, predictions: dict[str, FloatArray], subject_ids: StrArray, labels: IntArray
) -> pd.DataFrame:
    """Score each configuration by each metric, beside its cross-validated estimate.

    Parameters
    ----------
    predictions : each of shape (scan_count, output_count)
        By configuration label.
    subject_ids, labels : shape (scan_count,)
        Every class must have a scan.
    """
    scans = OuterSplits.from_scans(subject_ids, np.zeros(len(subject_ids), str), labels)
    weights = draw_bootstrap_weights(scans, np.random.default_rng(0))
    # A subject who converts is resampled within one class, so a resample can lack the other.
    weights = weights[has_all_classes(weights, scans)]
    sizes = np.array([len(set(subject_ids[labels == label])) for label in range(scans.class_count)])
    rows = []
    for label, values in predictions.items():
        for metric in scans.task.metrics:
            score = metric.compute(values[None, None], labels, None).item()
            interval = np.quantile(
                metric.compute(values[None, None], labels, weights), INTERVAL_QUANTILES
            )
            # A model saved before a metric was added has no estimate of it.
            expected = model.expected_scores[label].get(metric.name, [np.nan] * 3)
            estimate = widen_interval(metric, score, interval, sizes)
            rows.append((model.study, model.contrast, label, metric.name, *estimate, *expected))
    table = pd.DataFrame(rows, columns=_COLUMNS)
    return table.assign(
        protocol=model.protocol,
        best=table["configuration"] == model.best_configuration,
        people=len(set(subject_ids)),
        scans=len(subject_ids),
    )
