"""The protocol of a prediction task, and the types that tasks share with model families."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from brainvote.utils.typing import FloatArray, IntArray

SIGNIFICANCE_LEVEL = 0.05
_TIE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class FitRequest:
    """One model to train and apply.

    It holds the labels of its training scans only, so a model family cannot read a test label.

    Attributes
    ----------
    training_indices, labels, weights : shape (training_count,)
        Index of each training scan in the contrast, its label and its sample weight.
    test_indices : shape (test_count,)
        Indices of the scans to predict.
    seed
        Seeds all randomness of the fit.
    """

    training_indices: IntArray
    labels: IntArray
    weights: FloatArray
    test_indices: IntArray
    seed: int


@dataclass(frozen=True)
class Metric:
    """A score of held-out predictions.

    Attributes
    ----------
    name, display_name
        The spelling in the result tables, and in the report's sentences.
    compute
        Takes `predictions` of shape (configuration_count, repeat_count, scan_count, output_count),
        `labels` of shape (scan_count,) and `weights` of shape (resample_count, scan_count), or
        `None` for one resample of unit weights. Returns shape (configuration_count,
        resample_count), combined over the repeats.
    compute_interval
        Takes a score and the number of subjects in each stratum. Returns the closed-form 95%
        interval, to which a resampled interval is widened.
    get_chance_level
        Takes the number of subjects in each stratum. Returns the best expected score of
        uninformative predictions, or NaN if that depends on the decision threshold.
    bounds
        The lowest and the highest possible score.
    direction
        1 if a higher score is better, or -1.
    """

    name: str
    display_name: str
    compute: Callable[[FloatArray, IntArray, FloatArray | None], FloatArray]
    compute_interval: Callable[[float, IntArray], tuple[float, float]]
    get_chance_level: Callable[[IntArray], float]
    bounds: tuple[float, float] = (0, 1)
    direction: int = 1


@dataclass(frozen=True, kw_only=True)
class AdjustedMetric(Metric):
    """A metric that is adjusted for the covariates of one set of scans, and scores only those.

    It pools the test folds of a repeat, since a weighted score of one small fold is biased.

    Attributes
    ----------
    weights : shape (scan_count,)
        The weight of each scan, by which `compute` multiplies those of a resample.
    effective_sizes : shape (stratum_count,)
        The number of equally weighted clusters that each stratum is worth.
    """

    weights: FloatArray
    effective_sizes: FloatArray


class Calibrator(Protocol):
    """Maps the raw outputs of one fitted model to predictions."""

    def predict(self, outputs: FloatArray) -> FloatArray:
        """Map shape (subproblem_count, scan_count) to shape (scan_count, output_count)."""


class Task(Protocol):
    """Everything that depends on the kind of prediction target.

    Attributes
    ----------
    metrics
        The metrics, in the order of the result tables.
    primary_metric
        The metric that selects the best configuration, unless there are covariates.
    output_count
        The length of one scan's prediction.
    """

    metrics: ClassVar[Sequence[Metric]]
    primary_metric: ClassVar[Metric]
    output_count: int

    def __init__(self, labels: IntArray) -> None:
        """Describe the target whose values over all scans are `labels`."""

    @staticmethod
    def read_targets(cells: Sequence[str], class_names: Sequence[str]) -> IntArray:
        """Encode each scan's cell of the sample sheet as a label."""

    def get_strata(self, subject_indices: IntArray, labels: IntArray) -> IntArray:
        """Return each scan's stratum for splits and bootstraps; constant within a subject."""

    @staticmethod
    def make_adjusted_metric(
        terms: FloatArray, labels: IntArray, cluster_indices: IntArray
    ) -> AdjustedMetric:
        """Adjust the primary metric for `terms`, of shape (scan_count, term_count)."""

    def decompose(self, request: FitRequest) -> list[FitRequest]:
        """Split `request` into the subproblems that a model family solves."""

    def calibrate(
        self, outputs: FloatArray, labels: IntArray, weights: FloatArray
    ) -> tuple[FloatArray, Sequence[Calibrator]]:
        """Fit a calibrator to each candidate's held-out outputs.

        Parameters
        ----------
        outputs : shape (subproblem_count, candidate_count, scan_count)
        labels, weights : shape (scan_count,)

        Returns
        -------
        predictions : shape (candidate_count, scan_count, output_count)
        calibrators : one for each candidate
        """

    def compute_loss(
        self, predictions: FloatArray, labels: IntArray, weights: FloatArray
    ) -> FloatArray:
        """Return the tuning loss of shape (...,) for shape (..., scan_count, output_count)."""

    def undo_balancing(self, predictions: FloatArray, training_labels: IntArray) -> FloatArray:
        """Convert predictions for balanced targets to the distribution of `training_labels`.

        `predictions` and the result have shape (..., output_count).
        """

    @staticmethod
    def build_prediction_columns(
        predictions: FloatArray, class_names: Sequence[str]
    ) -> dict[str, FloatArray]:
        """Flatten `predictions` of shape (..., output_count) into named table columns."""


def find_first_minimum(losses: FloatArray) -> IntArray:
    """Return the index of the minimum along axis 0; values within rounding error are tied."""
    return np.argmax(losses <= losses.min(axis=0) + _TIE_TOLERANCE, axis=0)
