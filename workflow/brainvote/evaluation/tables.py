"""The result tables of one branch: one study, contrast, protocol and balancing.

Throughout, `predictions` has shape (configuration_count, repeat_count, scan_count, output_count)
and `scores` has shape (metric_count, configuration_count, split_count).
"""

from collections.abc import Mapping, Sequence
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd

from brainvote.evaluation import statistics
from brainvote.evaluation.bias_correction import (
    compute_bootstrap_intervals,
    count_subjects_per_class,
    estimate_bias_corrected_scores,
    widen_interval,
)
from brainvote.evaluation.scoring import Scoring
from brainvote.experiment.definition import Configuration
from brainvote.splits import NO_INNER_FOLD, InnerSplits, OuterSplits
from brainvote.tasks.base import Metric, find_first_minimum
from brainvote.utils.io import write_atomically
from brainvote.utils.typing import FloatArray

_BRANCH_COLUMNS = ["study", "contrast", "protocol", "balancing"]


def write_result_tables(
    tables: Mapping[str, pd.DataFrame], branch: Mapping[str, str], paths: Sequence[Path]
) -> None:
    """Write the table that each path's stem names, with `branch` in its first columns."""
    for path in paths:
        table = tables[path.stem]
        with write_atomically(path) as temporary_path:
            table.assign(**branch)[[*_BRANCH_COLUMNS, *table]].to_csv(
                temporary_path, sep="\t", index=False, lineterminator="\n"
            )


def build_predictions_table(
    predictions: FloatArray,
    labels: Sequence[str],
    splits: OuterSplits,
    class_names: Sequence[str],
    is_balanced: bool,
) -> pd.DataFrame:
    """Return a row for each configuration in `labels` and each test scan of each split.

    If the `predictions` assume equal classes (`is_balanced`), the `calibrated_` columns convert
    them to the prevalence among the split's training scans. Otherwise they repeat them.
    """
    split_indices, scan_indices = np.nonzero(splits.test_masks)
    tests = (
        _build_repeat_fold_table(splits)
        .iloc[split_indices]
        .assign(
            id=splits.subject_ids[scan_indices],
            visit=splits.visits[scan_indices],
            label=np.array(class_names)[splits.labels[scan_indices]],
        )
    )
    values = predictions[:, tests["repeat"] - 1, scan_indices]
    calibrated = values.copy()
    for split_index, training_mask in enumerate(splits.training_masks[:-1] if is_balanced else []):
        rows = np.s_[:, split_indices == split_index]
        calibrated[rows] = splits.task.undo_balancing(values[rows], splits.labels[training_mask])
    columns = {
        prefix + name: column
        for prefix, array in (("", values), ("calibrated_", calibrated))
        for name, column in splits.task.build_prediction_columns(array, class_names).items()
    }
    return _build_cross_product(configuration=labels, tests=tests).assign(**columns)


def build_score_tables(
    predictions: FloatArray, configurations: Sequence[Configuration], scoring: Scoring, seed: int
) -> dict[str, pd.DataFrame]:
    """Build the tables `scores`, `summary`, `comparisons` and `winners`."""
    splits, metrics = scoring.splits, scoring.metrics
    labels = [configuration.label for configuration in configurations]
    scores = statistics.compute_fold_scores(predictions, splits, metrics)
    compared_scores, intervals = scores.copy(), {}
    if adjusted := scoring.adjusted_metric:
        pseudo_values = statistics.compute_pseudo_values(predictions, splits, adjusted)
        compared_scores[scoring.get_metric_index(adjusted)] = pseudo_values
        intervals[adjusted.name] = compute_bootstrap_intervals(predictions, splits, adjusted, seed)
    competing = [index for index, item in enumerate(configurations) if item.is_competing]
    return {
        "scores": build_scores_table(scores, labels, splits, metrics),
        "summary": build_summary_table(scores, configurations, splits, metrics, intervals),
        "comparisons": build_comparisons_table(compared_scores, labels, metrics, splits.fold_count),
        "winners": build_winners_table(
            predictions[competing],
            scores[:, competing],
            [configurations[index] for index in competing],
            scoring,
            seed,
        ),
    }


def build_scores_table(
    scores: FloatArray, labels: Sequence[str], splits: OuterSplits, metrics: Sequence[Metric]
) -> pd.DataFrame:
    """Return a row for each configuration in `labels`, split and metric."""
    table = _build_cross_product(
        configuration=labels, splits=_build_repeat_fold_table(splits), metric=_list_names(metrics)
    )
    return table.assign(value=np.moveaxis(scores, 0, -1).ravel())


def build_summary_table(
    scores: FloatArray,
    configurations: Sequence[Configuration],
    splits: OuterSplits,
    metrics: Sequence[Metric] = (),
    intervals_by_metric: Mapping[str, FloatArray] | None = None,
) -> pd.DataFrame:
    """Return the mean, SD and 95% interval of each configuration's fold scores, by metric.

    Parameters
    ----------
    metrics
        By default, those of the task.
    intervals_by_metric : each of shape (configuration_count, 2)
        Replace the corrected t intervals of the metrics that they name.
    """
    metrics, sizes = list(metrics or splits.task.metrics), count_subjects_per_class(splits)
    names, scores = _list_names(metrics), scores.swapaxes(0, 1)
    intervals = np.stack(statistics.compute_corrected_interval(scores, splits.fold_count), axis=-1)
    for name, values in (intervals_by_metric or {}).items():
        intervals[:, names.index(name)] = values
    scores, intervals = scores.reshape(-1, scores.shape[-1]), intervals.reshape(-1, 2)
    rows = zip(metrics * len(configurations), scores.mean(axis=1), intervals, strict=True)
    mean, low, high = np.transpose([widen_interval(*row, sizes) for row in rows])
    table = _build_cross_product(
        configurations=_build_configuration_table(configurations), metric=names
    )
    return table.assign(
        mean=mean,
        sd=scores.std(axis=1, ddof=1),
        ci_low=low,
        ci_high=high,
        rule=np.repeat([configuration.rule for configuration in configurations], len(metrics)),
    )


def build_comparisons_table(
    scores: FloatArray, labels: Sequence[str], metrics: Sequence[Metric], fold_count: int
) -> pd.DataFrame:
    """Test every ordered pair of configurations, by each metric and each of two tests."""
    better, worse = np.array(list(permutations(range(len(labels)), 2)), int).reshape(-1, 2).T
    tables = []
    for metric, values in zip(metrics, scores, strict=True):
        first, second = metric.direction * values[better], metric.direction * values[worse]
        p_values_by_test = {
            "corrected-t": statistics.run_corrected_t_test(first, second, fold_count),
            "mann-whitney": statistics.run_mann_whitney_test(first, second),
        }
        means = values.mean(axis=1)
        tables += [
            pd.DataFrame(
                {
                    "metric": metric.name,
                    "test": test,
                    "better": np.array(labels)[better],
                    "worse": np.array(labels)[worse],
                    "difference": means[better] - means[worse],
                    "p": p_values,
                    "q": statistics.adjust_benjamini_hochberg(p_values),
                }
            )
            for test, p_values in p_values_by_test.items()
        ]
    return pd.concat(tables)


def build_winners_table(
    predictions: FloatArray,
    scores: FloatArray,
    configurations: Sequence[Configuration],
    scoring: Scoring,
    seed: int,
) -> pd.DataFrame:
    """Return the best configuration by the selection metric, with its bias-corrected scores."""
    splits, metrics, selection_metric = scoring.splits, scoring.metrics, scoring.selection_metric
    means = scores.mean(axis=2)
    selection_scores = means[scoring.get_metric_index(selection_metric)]
    best = int(find_first_minimum(-selection_metric.direction * selection_scores))
    estimates = estimate_bias_corrected_scores(predictions, splits, seed, metrics, selection_metric)
    rows = list(estimates.values())
    if len(configurations) == 1:
        # Without a selection there is no bias, and the bootstrap differs only by pooling the folds.
        sizes = count_subjects_per_class(splits)
        rows = [
            widen_interval(metric, mean, np.array(interval), sizes)
            for metric, mean, (_, *interval) in zip(metrics, means[:, best], rows, strict=True)
        ]
    corrected, low, high = np.transpose(rows)
    table = _build_cross_product(
        best=_build_configuration_table([configurations[best]]), metric=_list_names(metrics)
    )
    return table.assign(mean=means[:, best], corrected=corrected, ci_low=low, ci_high=high)


def build_scans_table(scoring: Scoring, class_names: Sequence[str]) -> pd.DataFrame:
    """Return the cluster of every scan, and its weight in the adjusted metric if there is one."""
    splits, adjusted = scoring.splits, scoring.adjusted_metric
    return pd.DataFrame(
        {
            "id": splits.subject_ids,
            "visit": splits.visits,
            "label": np.array(class_names)[splits.labels],
            "cluster": splits.subject_indices + 1,
            "overlap_weight": adjusted.weights if adjusted else np.nan,
        }
    )


def build_folds_table(splits: OuterSplits, inner_splits: InnerSplits) -> pd.DataFrame:
    """Return the role and the inner fold of every scan in every split."""
    scans = pd.DataFrame({"id": splits.subject_ids, "visit": splits.visits})
    tuning_indices = inner_splits.tuning_index_by_split
    roles = np.where(inner_splits.fit_mask[tuning_indices], "train", "undersampled")
    folds = inner_splits.inner_fold_indices[tuning_indices].ravel()
    return _build_cross_product(splits=_build_repeat_fold_table(splits), scans=scans).assign(
        role=np.where(splits.test_masks, "test", roles).ravel(),
        inner_fold=pd.Series(folds + 1, dtype="Int64").mask(folds == NO_INNER_FOLD),
    )


def build_permutations_table(
    summary: pd.DataFrame, labels: Sequence[str], null: FloatArray, metrics: Sequence[Metric]
) -> pd.DataFrame:
    """Compare the mean scores of `summary` with their null distribution.

    `null` has shape (permutation_count, metric_count, configuration_count), in the order of
    `metrics` and `labels`.
    """
    table = _build_cross_product(configuration=labels, metric=_list_names(metrics))
    table = table.merge(summary[["configuration", "metric", "mean"]], how="left")
    directions = np.array([[metric.direction] for metric in metrics])
    observed = table["mean"].to_numpy().reshape(-1, len(metrics)).T
    p_values, corrected = statistics.compute_permutation_p_values(
        directions * observed, directions * null
    )
    thresholds = directions[:, 0] * np.quantile((directions * null).max(axis=2), 0.95, axis=0)
    return table.assign(
        permutations=len(null),
        null_mean=null.mean(axis=0).T.ravel(),
        null_high=np.tile(thresholds, len(labels)),
        p=p_values.T.ravel(),
        p_corrected=corrected.T.ravel(),
    )


def _list_names(metrics: Sequence[Metric]) -> list[str]:
    return [metric.name for metric in metrics]


def _build_cross_product(**axes: pd.DataFrame | Sequence[object]) -> pd.DataFrame:
    """Return every combination of `axes`, in row-major order."""
    table = pd.DataFrame(index=[0])
    for name, axis in axes.items():
        table = table.merge(
            axis if isinstance(axis, pd.DataFrame) else pd.DataFrame({name: axis}), how="cross"
        )
    return table


def _build_repeat_fold_table(splits: OuterSplits) -> pd.DataFrame:
    return pd.DataFrame(np.array(splits.repeat_fold_pairs) + 1, columns=["repeat", "fold"])


def _build_configuration_table(configurations: Sequence[Configuration]) -> pd.DataFrame:
    rows = [
        (configuration.label, "+".join(configuration.members)) for configuration in configurations
    ]
    return pd.DataFrame(rows, columns=["configuration", "members"])
