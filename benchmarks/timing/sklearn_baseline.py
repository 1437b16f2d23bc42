"""The CPU time of the ensemble study in scikit-learn, extrapolated from a sample of its fits.

The sample is up to five evenly spaced points of each grid, on one inner fold. The estimate favors
scikit-learn. Features are scaled once per outer fold, and all votes share each group's classifier.
The SVM and the MLP are timed on one group, and the concatenation counts as four more groups,
although its cache locality is worse. Reading, calibration, voting, statistical tests and the report
are not counted.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import ParameterGrid, cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from brainvote.config.loading import resolve_config
from brainvote.features.group import load_feature_matrix
from brainvote.pipeline import paths
from brainvote.splits import InnerSplits, OuterSplits
from brainvote.utils.typing import FloatArray
from brainvote.validation.inputs import load_config_schema
from cohort import GROUP_NAMES, format_work_path
from timing.harness import sample_evenly, time_call
from timing.libraries import ClassLoader

_SAMPLED_CANDIDATE_COUNT = 5


class SklearnBaseline:
    """Times scikit-learn on the first outer fold of a completed ensemble study.

    Attributes
    ----------
    training_mask : shape (scan_count,)
        The training scans of that fold.
    group_values : shape (training_count, feature_count)
        Their standardized features in the first group.
    """

    def __init__(self, study_directory: Path) -> None:
        config_path = study_directory / "config.yaml"
        self.config = resolve_config([config_path], {}, [], load_config_schema())
        get_path = partial(format_work_path, study_directory, study_name="ensemble")
        self.splits = splits = OuterSplits.load(get_path(paths.FULL_COHORT_SPLITS))
        inner_splits = InnerSplits.load(get_path(paths.INNER_SPLITS))
        self.training_mask = mask = inner_splits.get_tuning_mask(0)
        self._labels, inner_folds = splits.labels[mask], inner_splits.inner_fold_indices[0, mask]
        self._inner_cv = [(np.flatnonzero(inner_folds > 0), np.flatnonzero(inner_folds == 0))]
        group_paths = [get_path(paths.FEATURES, group=name) for name in GROUP_NAMES]
        values = load_feature_matrix(group_paths, splits.subject_ids, splits.visits)[mask]
        self._scaling_seconds = time_call(lambda: StandardScaler(copy=False).fit_transform(values))
        self._concatenated_values = values
        self.group_values = values[:, : values.shape[1] // len(GROUP_NAMES)].copy()
        self._seconds_by_class: dict[type, float] = {}

    def estimate_fold_seconds(self, load_class: ClassLoader) -> float:
        """Return the CPU seconds of one outer fold, with the estimators of one library."""
        families = {
            "svm": (self._time_svms, load_class("svm.SVC")),
            "forest": (self._time_forests, load_class("ensemble.RandomForestClassifier")),
            "mlp": (self._time_mlps, MLPClassifier),
        }
        seconds = self._scaling_seconds
        for model_name in self.config["ensemble"]["models"]:
            time_family, estimator_class = families[model_name]
            if estimator_class not in self._seconds_by_class:
                grid = self.config["models"][model_name]
                self._seconds_by_class[estimator_class] = time_family(estimator_class, grid)
            seconds += self._seconds_by_class[estimator_class]
        return seconds

    def _time_svms(self, estimator_class: type, grid: Any) -> float:
        """Estimate the CPU seconds of the SVM searches of all groups and their concatenation."""
        feature_count = self.group_values.shape[1]
        kernels = [
            {
                "kernel": ["poly"],
                "degree": grid["degree"],
                "gamma": [1 / feature_count],
                "coef0": [1],
            },
            {"kernel": ["rbf"], "gamma": [gamma / feature_count for gamma in grid["gamma"]]},
        ]
        sklearn_grid = [{**kernel, "C": grid["C"]} for kernel in kernels]
        seconds = self._time_grid_search(estimator_class(), sklearn_grid, self.group_values)
        return 2 * len(GROUP_NAMES) * seconds

    def _time_mlps(self, estimator_class: type, grid: Any) -> float:
        """Estimate the CPU seconds of the MLP searches of all groups and their concatenation."""
        layer_sizes = [(units,) * layers for layers in grid["layers"] for units in grid["units"]]
        sklearn_grid = {"activation": grid["activation"], "hidden_layer_sizes": layer_sizes}
        seconds = self._time_grid_search(estimator_class(), sklearn_grid, self.group_values)
        return 2 * len(GROUP_NAMES) * seconds

    def _time_forests(self, estimator_class: type, grid: Any) -> float:
        """Estimate the CPU seconds of the forest searches of all groups and their concatenation."""
        sklearn_grid = {"n_estimators": grid["trees"]}
        time_search = partial(self._time_grid_search, estimator_class(n_jobs=1), sklearn_grid)
        group_seconds = time_search(self.group_values)
        return len(GROUP_NAMES) * group_seconds + time_search(self._concatenated_values)

    def _time_grid_search(self, estimator: Any, grid: Any, values: FloatArray) -> float:
        """Estimate the CPU seconds of `GridSearchCV`, including its refit."""
        candidates = list(ParameterGrid(grid))
        models = [
            clone(estimator).set_params(**candidate)
            for candidate in sample_evenly(candidates, _SAMPLED_CANDIDATE_COUNT)
        ]
        score_model = partial(
            cross_val_score,
            y=self._labels,
            scoring="roc_auc",
            cv=self._inner_cv,
            error_score="raise",
        )
        durations = [time_call(partial(score_model, model, values)) for model in models]
        fit_count = len(candidates) * self.config["evaluation"]["inner_folds"] + 1
        return fit_count * float(np.mean(durations))
