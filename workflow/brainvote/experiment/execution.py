"""Cross-validate a pipeline, or fit it on all scans.

The rules, the permutations, the final models and the leak tests all fit through this module.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

import numpy as np

from brainvote.experiment.definition import TRANSFORMER_CLASS_PATHS, Experiment, Pipeline
from brainvote.model_selection.search import (
    Predictions,
    TuningResult,
    run_grid_search,
    tune_hyperparameters,
)
from brainvote.models.registry import MODELS, ModelFamily
from brainvote.preprocessing.confound_regression import ConfoundRegressor
from brainvote.preprocessing.features import FittedSteps, PreprocessedFeatures, StoredGramProvider
from brainvote.preprocessing.gram import save_gram_matrices
from brainvote.selection.pool import FeaturePool, FeatureSubsets, TuningColumns
from brainvote.selection.registry import SELECTORS
from brainvote.splits import InnerSplits, OuterSplits
from brainvote.tasks.base import Calibrator
from brainvote.utils.typing import FloatArray, IntArray


@dataclass(frozen=True)
class FittedClassifier:
    """A pipeline fitted on all scans.

    Attributes
    ----------
    column_indices
        The columns of the concatenated groups that it uses, or `None` for all.
    steps_by_pair
        The steps of each of the task's subproblems.
    """

    group_names: list[str]
    column_indices: IntArray | None
    model_name: str
    parameters: dict[str, Any]
    steps_by_pair: list[FittedSteps]
    calibrator: Calibrator

    def predict(
        self, groups: Mapping[str, FloatArray], confounds: FloatArray, site_indices: IntArray
    ) -> FloatArray:
        """Predict new scans.

        Parameters
        ----------
        groups : each of shape (scan_count, feature_count)
        confounds, site_indices
            As in `OuterSplits`.

        Returns
        -------
        FloatArray of shape (scan_count, output_count)
        """
        features, outputs = np.hstack([groups[name] for name in self.group_names]), []
        for steps in self.steps_by_pair:
            values = (
                features if self.column_indices is None else features.take(self.column_indices, 1)
            )
            for step in steps:
                covariates = (
                    (confounds, site_indices) if isinstance(step, ConfoundRegressor) else ()
                )
                values = step.apply(values, *covariates)
            outputs.append(values)
        return self.calibrator.predict(np.array(outputs))


def cross_validate_pipeline(
    pipeline: Pipeline,
    features: FeaturePool | StoredGramProvider,
    splits: OuterSplits,
    inner_splits: InnerSplits,
    subsets: FeatureSubsets | None = None,
) -> dict[str, Predictions]:
    """Select, tune, refit and predict on every outer split.

    Parameters
    ----------
    features
        The pipeline's groups; as Gram matrices only if `pipeline.can_use_stored_gram_matrices`.
    subsets
        The result of the pipeline's selector, if another job has computed it.

    Returns
    -------
    dict of Predictions
        By `Pipeline.get_key`: those of the pipeline, then those of each variant.
    """
    if isinstance(features, StoredGramProvider) or not pipeline.has_column_subsets:
        provider = (
            _preprocess_features(pipeline, features, None, splits)
            if isinstance(features, FeaturePool)
            else features
        )
        family = MODELS[pipeline.model_name].load_class()(provider)
        return {
            pipeline.key: run_grid_search(lambda _: family, pipeline.grid, splits, inner_splits)
        }

    def search_subsets(columns: Sequence[TuningColumns]) -> Predictions:
        return _search_column_subsets(pipeline, features, columns, splits, inner_splits)

    if pipeline.selector_name is None:
        columns = [
            features.get_columns(inner_splits, index) for index in range(inner_splits.tuning_count)
        ]
        return {pipeline.key: search_subsets(columns)}
    subsets = subsets or select_pipeline_features(pipeline, features, splits, inner_splits)
    return _search_selector_candidates(pipeline, subsets, search_subsets, splits, inner_splits)


def cross_validate_experiment(
    experiment: Experiment, pool: FeaturePool, splits: OuterSplits, inner_splits: InnerSplits
) -> dict[str, Predictions]:
    """Cross-validate all pipelines in this process, with the same results as separate jobs."""
    predictions: dict[str, Predictions] = {}
    gram_paths: dict[str, Path] = {}
    with TemporaryDirectory() as directory:
        for pipeline in experiment.pipelines:
            features: FeaturePool | StoredGramProvider
            if pipeline.can_use_stored_gram_matrices:
                for name in set(pipeline.group_names) - gram_paths.keys():
                    gram_paths[name] = Path(directory, f"{len(gram_paths)}.npy")
                    values = pool.select_groups([name]).values
                    save_gram_matrices(values, splits.training_masks, gram_paths[name])
                paths = [gram_paths[name] for name in pipeline.group_names]
                features = StoredGramProvider(paths, splits)
            else:
                features = pool.select_groups(pipeline.group_names)
            predictions |= cross_validate_pipeline(pipeline, features, splits, inner_splits)
    return predictions


def fit_final_pipeline(
    pipeline: Pipeline, pool: FeaturePool, splits: OuterSplits, inner_splits: InnerSplits
) -> tuple[FittedClassifier, TuningResult]:
    """Select, tune and fit on all scans, as for one more outer split.

    Parameters
    ----------
    pool
        The pipeline's groups.
    inner_splits
        Must have a single tuning set: the full-data split.
    """
    split_index, selected = splits.full_data_split_index, None
    if pipeline.selector_name is not None:
        subsets = select_pipeline_features(pipeline, pool, splits, inner_splits)
        selected = subsets.get_columns(0, subsets.best_candidate_indices[0])
    elif pipeline.is_screened:
        selected = pool.get_columns(inner_splits, 0)
    columns = np.sort(selected.whole) if selected else None
    features = _preprocess_features(pipeline, pool, columns, splits)
    family_class = MODELS[pipeline.model_name].load_class()
    family = family_class(features)
    fold_families = [
        family_class(_preprocess_features(pipeline, pool, indices, splits))
        for indices in (selected.by_fold if selected else [])
    ]
    result = tune_hyperparameters(family, pipeline.grid, splits, inner_splits, 0, fold_families)
    requests = splits.task.decompose(inner_splits.make_refit_request(splits, split_index))
    classifier = FittedClassifier(
        list(pipeline.group_names),
        columns,
        pipeline.method,
        dict(result.parameters),
        [family.fit_final(features, result.parameters, request) for request in requests],
        result.calibrator,
    )
    return classifier, result


def select_pipeline_features(
    pipeline: Pipeline, pool: FeaturePool, splits: OuterSplits, inner_splits: InnerSplits
) -> FeatureSubsets:
    """Run the selector of `pipeline`, which must have one, on every tuning set."""
    return FeatureSubsets.from_pool(
        pool, str(pipeline.selector_name), pipeline.selector_candidates, splits, inner_splits
    )


def _preprocess_features(
    pipeline: Pipeline, pool: FeaturePool, columns: IntArray | None, splits: OuterSplits
) -> PreprocessedFeatures:
    """Return the model's input from `columns` of `pool`, or from all of them if `None`."""
    features = (
        PreprocessedFeatures(pool.values, splits)
        if columns is None
        else pool.preprocess_columns(np.sort(columns), splits)
    )
    if pipeline.transformer_name is None:
        return features
    return resolve_name(TRANSFORMER_CLASS_PATHS[pipeline.transformer_name])(features)


def _search_column_subsets(
    pipeline: Pipeline,
    pool: FeaturePool,
    columns: Sequence[TuningColumns],
    splits: OuterSplits,
    inner_splits: InnerSplits,
) -> Predictions:
    """Run and time the grid search, with the features `columns[i]` for tuning set i."""
    family_class = MODELS[pipeline.model_name].load_class()

    def make_family(indices: IntArray) -> ModelFamily:
        return family_class(_preprocess_features(pipeline, pool, indices, splits))

    # A warm-up fit keeps the loading of compiled code out of the reported time.
    requests = splits.task.decompose(inner_splits.make_refit_request(splits, 0))
    candidates = family_class.list_candidates(pipeline.grid)
    make_family(columns[0].whole[:2]).predict_candidates(0, candidates[:1], requests[:1])
    start = process_time()
    predictions = run_grid_search(
        lambda index: make_family(columns[index].whole),
        pipeline.grid,
        splits,
        inner_splits,
        lambda index: list(map(make_family, columns[index].by_fold)),
    )
    return replace(predictions, cpu_seconds=np.array(process_time() - start))


def _search_selector_candidates(
    pipeline: Pipeline,
    subsets: FeatureSubsets,
    search_subsets: Callable[[Sequence[TuningColumns]], Predictions],
    splits: OuterSplits,
    inner_splits: InnerSplits,
) -> dict[str, Predictions]:
    """Search each candidate's subsets. Each result is timed as if it had run by itself."""
    shared_seconds, *candidate_seconds = subsets.cpu_seconds
    variants = [
        search_subsets(
            [
                subsets.get_columns(tuning_index, index)
                for tuning_index in range(inner_splits.tuning_count)
            ]
        )
        for index in range(len(candidate_seconds))
    ]
    parameter_name = SELECTORS[str(pipeline.selector_name)].parameter_name
    for index, value in enumerate(pipeline.selector_candidates):
        parameters = [
            json.dumps(json.loads(text) | {parameter_name: value, "features": int(size)})
            for text, size in zip(
                variants[index].parameters, subsets.subset_sizes[:, index], strict=True
            )
        ]
        variants[index] = replace(variants[index], parameters=np.array(parameters))
    best = Predictions.gather(variants, subsets.best_candidate_indices, splits, inner_splits)
    results = [(pipeline.method, best, sum(candidate_seconds))]
    results += zip(pipeline.variant_labels, variants, candidate_seconds, strict=False)
    return {
        pipeline.get_key(label): replace(
            item, cpu_seconds=item.cpu_seconds + shared_seconds + seconds
        )
        for label, item, seconds in results
    }
