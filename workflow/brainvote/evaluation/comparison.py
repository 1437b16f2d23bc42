"""Evaluate an experiment's predictions: all tables of a branch, and those of its choices."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
import pandas as pd

from brainvote.evaluation import tables
from brainvote.evaluation.added_value import build_added_value_table
from brainvote.evaluation.scoring import Scoring, build_conclusions_table
from brainvote.experiment.combiners import combine_predictions, find_best_alternatives
from brainvote.experiment.definition import Experiment, Pipeline
from brainvote.model_selection.search import Predictions
from brainvote.selection.pool import FeatureSubsets
from brainvote.splits import CovariateTerms, InnerSplits, OuterSplits
from brainvote.utils.typing import BoolArray

_CHOICES_COLUMNS = ["group", "repeat", "fold", "model", "parameters", "inner_score", "chosen"]
_SELECTED_COLUMNS = ["configuration", "repeat", "fold", "position", "group", "feature", "oob_auc"]
_SUBSETS_COLUMNS = ["configuration", "size", "folds", "oob_auc", "times_chosen"]


def evaluate_experiment(
    experiment: Experiment,
    predictions: Mapping[str, Predictions],
    subsets: Mapping[str, FeatureSubsets],
    class_names: Sequence[str],
    splits: OuterSplits,
    inner_splits: InnerSplits,
    covariates: CovariateTerms | None = None,
    is_replication: bool = False,
) -> dict[str, pd.DataFrame]:
    """Build the result tables of one branch, by name.

    Parameters
    ----------
    predictions
        The merged results of `cross_validate_pipeline` for all pipelines.
    subsets
        The stored result of each selector that has its own job, by `Pipeline.method`.
    covariates
        The covariates of the scans of `splits`.
    is_replication
        Whether the branch follows the `paper` protocol, which adjusts no score for `covariates`.
    """
    scoring = Scoring(splits, None if is_replication else covariates)
    combined = combine_predictions(experiment, predictions, splits, inner_splits)
    labels, values = list(combined), np.array(list(combined.values()))
    seed = int(inner_splits.seed)
    results = tables.build_score_tables(values, experiment.configurations, scoring, seed)
    winners = results["winners"]
    selectors = [
        (pipeline, subsets[pipeline.method])
        for pipeline in experiment.pipelines
        if pipeline.method in subsets
    ]
    return {
        "predictions": tables.build_predictions_table(
            values, labels, splits, class_names, bool(inner_splits.has_score_weights)
        ),
        **results,
        "conclusions": build_conclusions_table(
            winners, results["summary"], scoring, class_names, is_replication
        ),
        "added_value": build_added_value_table(
            experiment, predictions, combined, winners["configuration"][0], scoring, inner_splits
        ),
        "scans": tables.build_scans_table(scoring, class_names),
        "folds": tables.build_folds_table(splits, inner_splits),
        "choices": _build_choices_table(experiment, predictions, splits, inner_splits),
        "selected": _build_selected_table(selectors, splits, inner_splits),
        "subsets": _build_subsets_table(selectors, inner_splits),
        "timings": _build_timings_table(experiment, predictions, splits),
    }


def _build_choices_table(
    experiment: Experiment,
    predictions: Mapping[str, Predictions],
    splits: OuterSplits,
    inner_splits: InnerSplits,
) -> pd.DataFrame:
    """Return the hyperparameters of each pipeline and variant in each split."""
    is_chosen: dict[str, BoolArray] = {}
    for choice in experiment.choices:
        best_indices = find_best_alternatives(choice, predictions)
        is_chosen |= {key: best_indices == index for index, key in enumerate(choice.keys)}
    rows = []
    for group_label, pipelines in groupby(experiment.pipelines, lambda item: item.group_label):
        keys = {}
        for pipeline in pipelines:
            keys[pipeline.method] = pipeline.key
            for label in pipeline.variant_labels:
                key = keys[label] = pipeline.get_key(label)
                # A variant's parameters include its candidate, so they match only if it was chosen.
                is_chosen[key] = predictions[key].parameters == predictions[pipeline.key].parameters
        rows += [
            (
                group_label,
                repeat + 1,
                fold + 1,
                label,
                predictions[key].parameters[index],
                predictions[key].inner_losses[index],
                is_chosen[key][index],
            )
            for (repeat, fold), index in zip(
                splits.repeat_fold_pairs, inner_splits.tuning_index_by_split, strict=True
            )
            for label, key in keys.items()
        ]
    return pd.DataFrame(rows, columns=_CHOICES_COLUMNS)


def _build_selected_table(
    selectors: Sequence[tuple[Pipeline, FeatureSubsets]],
    splits: OuterSplits,
    inner_splits: InnerSplits,
) -> pd.DataFrame:
    """Return the selected features of each configuration in each split."""
    rows = [
        (
            label,
            repeat + 1,
            fold + 1,
            position,
            subsets.group_names[column],
            subsets.feature_names[column],
            subsets.feature_scores[index, column],
        )
        for pipeline, subsets in selectors
        for label, candidate_indices in _get_candidate_indices(pipeline, subsets).items()
        for (repeat, fold), index in zip(
            splits.repeat_fold_pairs, inner_splits.tuning_index_by_split, strict=True
        )
        for position, column in enumerate(
            subsets.get_subset(index, candidate_indices[index]), start=1
        )
    ]
    return pd.DataFrame(rows, columns=_SELECTED_COLUMNS)


def _build_subsets_table(
    selectors: Sequence[tuple[Pipeline, FeatureSubsets]], inner_splits: InnerSplits
) -> pd.DataFrame:
    """Return the score of each prefix size, averaged over the splits with that many features."""
    tuning_indices, rows = inner_splits.tuning_index_by_split, []
    for pipeline, subsets in selectors:
        for label, candidate_indices in _get_candidate_indices(pipeline, subsets).items():
            index = tuning_indices, np.take(candidate_indices, tuning_indices)
            counts = np.bincount(
                subsets.subset_sizes[index], minlength=len(subsets.feature_names) + 1
            )
            for size, scores in enumerate(subsets.prefix_scores[index].T, start=1):
                finite_scores = scores[~np.isnan(scores)]
                if len(finite_scores):
                    rows.append(
                        (label, size, len(finite_scores), finite_scores.mean(), counts[size])
                    )
    return pd.DataFrame(rows, columns=_SUBSETS_COLUMNS)


def _build_timings_table(
    experiment: Experiment, predictions: Mapping[str, Predictions], splits: OuterSplits
) -> pd.DataFrame:
    """Return the CPU time of each classifier."""
    rows = [
        (choice.name, sum(float(predictions[key].cpu_seconds) for key in choice.keys))
        for choice in experiment.choices
    ]
    table = pd.DataFrame(rows, columns=["configuration", "seconds"])
    return table.assign(seconds_per_fold=table["seconds"] / len(splits.repeat_fold_pairs)).round(5)


def _get_candidate_indices(pipeline: Pipeline, subsets: FeatureSubsets) -> dict[str, list[int]]:
    """Return the selector candidate of each tuning set, for the pipeline and each variant."""
    best_indices = subsets.best_candidate_indices.tolist()
    fixed = {
        label: [index] * len(best_indices) for index, label in enumerate(pipeline.variant_labels)
    }
    return {pipeline.method: best_indices, **fixed}
