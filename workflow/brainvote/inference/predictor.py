"""The final models of one study and contrast: their training, and their predictions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from brainvote.experiment.combiners import Combiner, fit_combiner
from brainvote.experiment.definition import Experiment
from brainvote.experiment.execution import FittedClassifier, fit_final_pipeline
from brainvote.preprocessing.confound_regression import ConfoundRegressor
from brainvote.preprocessing.scaling import (
    Standardizer,
    compute_column_medians,
    impute_missing_values,
)
from brainvote.selection.pool import FeaturePool
from brainvote.splits import InnerSplits, OuterSplits
from brainvote.tasks.base import find_first_minimum
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

# Without this cap, one nearly constant voxel would dominate the distance.
_MAX_SQUARED_Z_SCORE = 10.0**2
# Five standard deviations of a normal distribution, in median absolute deviations.
_OUTLIER_MAD_MULTIPLIER = 5 * 1.4826


@dataclass(frozen=True)
class OutlierDetector:
    """Measures a scan's distance from one group's training scans: the RMS of its z-scores."""

    standardizer: Standardizer
    distance_threshold: float

    @classmethod
    def fit(cls, values: FloatArray) -> Self:
        """Set the threshold 5 robust SDs above the median distance of the training scans.

        `values` has shape (scan_count, feature_count).
        """
        standardizer = Standardizer.fit(
            impute_missing_values(values, compute_column_medians(values))
        )
        squares, scan_count = np.square(standardizer.apply(values)), len(values)
        # Leave-one-out z-scores, since a new scan does not contribute to the mean and SD.
        distances = _compute_rms_distances(
            scan_count * squares / np.maximum(scan_count - 1 - squares, 1e-6)
        )
        median = np.median(distances)
        margin = _OUTLIER_MAD_MULTIPLIER * np.median(np.abs(distances - median))
        return cls(standardizer, float(max(median + margin, np.quantile(distances, 0.99), 1)))

    def compute_outlier_scores(self, values: FloatArray) -> FloatArray:
        """Return each row's distance divided by the threshold: above 1 for an outlier."""
        with np.errstate(over="ignore"):
            squares = np.square(self.standardizer.apply(values))
        return _compute_rms_distances(squares) / self.distance_threshold

    def get_missing_mask(self, values: FloatArray) -> BoolArray:
        """Mark missing values among the features that varied in training; no model uses others."""
        return np.isnan(values[:, self.standardizer.inverse_scale > 0])


@dataclass(frozen=True)
class Ensemble:
    """A fitted configuration: the names of its classifiers, and their combiner."""

    members: list[str]
    combiner: Combiner


@dataclass(frozen=True)
class Predictor:
    """A fitted experiment. `ensembles` is keyed by configuration, `outlier_detectors` by group."""

    classifiers: dict[str, FittedClassifier]
    ensembles: dict[str, Ensemble]
    outlier_detectors: dict[str, OutlierDetector]

    @classmethod
    def fit(
        cls,
        experiment: Experiment,
        pool: FeaturePool,
        splits: OuterSplits,
        inner_splits: InnerSplits,
    ) -> Self:
        """Fit every competing configuration of `experiment` on all scans.

        `inner_splits` must have a single tuning set: the full-data split.
        """
        pipelines = {pipeline.key: pipeline for pipeline in experiment.pipelines}
        configurations = [item for item in experiment.configurations if item.is_competing]
        used_names = {name for item in configurations for name in item.classifier_names}
        classifiers, inner_predictions = {}, {}
        for choice in experiment.choices:
            if choice.name not in used_names:
                continue
            fits = [
                fit_final_pipeline(
                    pipeline, pool.select_groups(pipeline.group_names), splits, inner_splits
                )
                for pipeline in map(pipelines.__getitem__, choice.keys)
            ]
            losses = np.array([result.inner_loss for _, result in fits])
            classifiers[choice.name], result = fits[find_first_minimum(losses)]
            inner_predictions[choice.name] = result.inner_predictions
        ensembles = {}
        for configuration in configurations:
            members = [inner_predictions[name] for name in configuration.classifier_names]
            combiner = fit_combiner(configuration, members, splits.labels, inner_splits, 0)
            ensembles[configuration.label] = Ensemble(
                list(configuration.classifier_names), combiner
            )
        detectors = {
            name: OutlierDetector.fit(pool.select_groups([name]).values)
            for name in dict.fromkeys(pool.group_names.tolist())
        }
        return cls(classifiers, ensembles, detectors)

    def compute_confound_correction(self, confounds: FloatArray) -> float:
        """Return the largest RMS by which a classifier shifts a scan's standardized features.

        `confounds`, of shape (term_count,), are those of the scan.
        """
        corrections = (
            (confounds - step.confound_means) @ step.slopes
            for classifier in self.classifiers.values()
            for steps in classifier.steps_by_pair
            for step in steps
            if isinstance(step, ConfoundRegressor)
        )
        return max((float(np.sqrt(np.mean(shift**2))) for shift in corrections), default=0)

    def predict(
        self, groups: Mapping[str, FloatArray], confounds: FloatArray, site_indices: IntArray
    ) -> dict[str, FloatArray]:
        """Predict new scans one at a time, so that not even rounding depends on the batch.

        The parameters are those of `FittedClassifier.predict`.

        Returns
        -------
        dict of FloatArray of shape (scan_count, output_count)
            By configuration label.
        """
        rows: dict[str, list[FloatArray]] = {label: [] for label in self.ensembles}
        for index in range(len(site_indices)):
            features = {name: values[[index]] for name, values in groups.items()}
            predictions = {
                name: classifier.predict(features, confounds[[index]], site_indices[[index]])
                for name, classifier in self.classifiers.items()
            }
            for label, ensemble in self.ensembles.items():
                members = np.array([predictions[name] for name in ensemble.members])
                rows[label].append(ensemble.combiner.apply(members))
        return {label: np.vstack(blocks) for label, blocks in rows.items()}


def _compute_rms_distances(squares: FloatArray) -> FloatArray:
    return np.sqrt(np.nanmean(np.minimum(squares, _MAX_SQUARED_Z_SCORE), axis=1, dtype=np.float64))
