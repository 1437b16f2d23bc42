"""An adapter that makes a `ModelFamily` of a scikit-learn classifier."""

from collections.abc import Sequence
from itertools import product
from typing import Any, ClassVar

import numpy as np
from sklearn.base import clone

from brainvote.models.registry import Hyperparameters, ParameterGrid
from brainvote.preprocessing.features import FittedSteps, PreprocessedFeatures
from brainvote.preprocessing.scaling import AffineTransformer
from brainvote.tasks.base import FitRequest
from brainvote.utils.typing import FloatArray


class SklearnFamily:
    """A `ModelFamily` whose subclass sets `estimator`. The grid's keys are its parameters.

    Every candidate is fitted separately, so this is slower than a batched family. The model file
    holds no pickle, so a non-linear estimator must override `export_estimator`.
    """

    estimator: ClassVar[Any]

    def __init__(self, features: PreprocessedFeatures) -> None:
        self._features = features

    @staticmethod
    def list_candidates(grid: ParameterGrid) -> list[Hyperparameters]:
        return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]

    def predict_candidates(
        self,
        split_index: int,
        candidates: Sequence[Hyperparameters],
        requests: Sequence[FitRequest],
    ) -> list[FloatArray]:
        outputs = []
        for request in requests:
            values = self._features.transform(split_index, request.training_indices)
            estimators = (self._fit(values, candidate, request) for candidate in candidates)
            test_values = values[request.test_indices]
            outputs.append(
                np.array([_compute_output(fitted, test_values) for fitted in estimators])
            )
        return outputs

    def fit_final(
        self, features: PreprocessedFeatures, parameters: Hyperparameters, request: FitRequest
    ) -> FittedSteps:
        indices = request.training_indices
        values = features.transform(features.outer_splits.full_data_split_index, indices)
        fitted = self._fit(values, parameters, request)
        return [*features.export_steps(indices), *self.export_estimator(fitted)]

    def export_estimator(self, fitted: Any) -> FittedSteps:
        """Return storable steps that reproduce the output of the `fitted` estimator."""
        if not hasattr(fitted, "coef_"):
            raise TypeError(
                f"{type(fitted).__name__} has no coef_. Override export_estimator in "
                f"{type(self).__name__} to store it in a model file."
            )
        return [AffineTransformer(np.ravel(fitted.coef_), np.array(np.ravel(fitted.intercept_)[0]))]

    def _fit(self, values: FloatArray, parameters: Hyperparameters, request: FitRequest) -> Any:
        estimator = clone(self.estimator).set_params(**parameters)
        if "random_state" in estimator.get_params():
            estimator.set_params(random_state=request.seed)
        # Not every estimator accepts sample weights, so unit weights are not passed.
        options = {} if (request.weights == 1).all() else {"sample_weight": request.weights}
        return estimator.fit(values[request.training_indices], request.labels, **options)


def _compute_output(fitted: Any, values: FloatArray) -> FloatArray:
    """Return decision values, or else probabilities rescaled to [−1, 1]."""
    if hasattr(fitted, "decision_function"):
        return fitted.decision_function(values).astype(np.float64)
    return 2 * fitted.predict_proba(values)[:, 1].astype(np.float64) - 1
