"""The features as each fit receives them: imputed, standardized and adjusted.

Imputation and standardization are fitted per outer split. Confounds and sites are removed per
fit, inner fits included: residuals of one regression would make a held-out scan depend on the
training scans.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from brainvote.preprocessing.confound_regression import (
    ConfoundRegressor,
    Quantizer,
    residualize_gram_matrix,
)
from brainvote.preprocessing.gram import (
    combine_gram_matrices,
    compute_inner_products,
)
from brainvote.preprocessing.scaling import (
    AffineTransformer,
    MedianImputer,
    Standardizer,
    compute_column_medians,
    impute_missing_values,
)
from brainvote.splits import OuterSplits
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

# Fitted objects whose `apply` methods, in turn, map raw features to a model's output.
FittedSteps = list[Any]


class GramProvider(ABC):
    """Provides the inner products between all scans, divided by the feature count."""

    def __init__(self, outer_splits: OuterSplits) -> None:
        self.outer_splits = outer_splits
        self._gram_split_index = -1

    @property
    def is_fit_dependent(self) -> bool:
        """Whether two fits within one outer split receive different values."""
        return self.outer_splits.has_adjustment

    def get_gram_matrix(self, split_index: int, training_indices: IntArray) -> FloatArray:
        """Return shape (scan_count, scan_count) for a fit on `training_indices`."""
        if split_index != self._gram_split_index:
            self._unadjusted_gram = self._compute_gram_matrix(split_index)
            self._gram_split_index = split_index
        if not self.outer_splits.has_adjustment:
            return self._unadjusted_gram
        splits = self.outer_splits
        return residualize_gram_matrix(
            self._unadjusted_gram, splits.confounds, splits.site_indices, training_indices
        )

    @abstractmethod
    def _compute_gram_matrix(self, split_index: int) -> FloatArray: ...


class StoredGramProvider(GramProvider):
    """Reads the Gram matrices of one group, or of a concatenation, from `save_gram_matrices`."""

    def __init__(self, paths: Sequence[Path], outer_splits: OuterSplits) -> None:
        super().__init__(outer_splits)
        self._gram_records = [np.asarray(np.load(path, mmap_mode="r")) for path in paths]

    def _compute_gram_matrix(self, split_index: int) -> FloatArray:
        return combine_gram_matrices(self._gram_records, split_index)


@dataclass(frozen=True)
class StandardizedFeatures:
    """The `values` of all scans, imputed and standardized by those in `training_mask`."""

    training_mask: BoolArray
    standardizer: Standardizer
    values: FloatArray

    @cached_property
    def quantizer(self) -> Quantizer:
        return Quantizer.fit(self.values[self.training_mask])


class PreprocessedFeatures(GramProvider):
    """Provides features and Gram matrices from `values` of shape (scan_count, feature_count).

    NaN marks a missing value. The `export_*` methods return the steps that reproduce the
    full-data split's preprocessing for new scans.
    """

    def __init__(self, values: FloatArray, outer_splits: OuterSplits) -> None:
        super().__init__(outer_splits)
        self.values = values
        self.has_missing = np.isnan(values.min(axis=0))
        self._standardized_split_index = -1

    def impute(self, split_index: int, columns: BoolArray | slice) -> FloatArray:
        """Return `columns` with missing values replaced by the split's training medians."""
        values = np.ascontiguousarray(self.values[:, columns])
        medians = compute_column_medians(values[self.outer_splits.training_masks[split_index]])
        return impute_missing_values(values, medians)

    def standardize(self, split_index: int) -> StandardizedFeatures:
        """Impute and standardize all scans by the split's training scans."""
        if split_index != self._standardized_split_index:
            mask, values = self.outer_splits.training_masks[split_index], self._impute(split_index)
            scaler = Standardizer.fit(values[mask])
            self._standardized = StandardizedFeatures(mask, scaler, scaler.apply(values))
            self._standardized_split_index = split_index
        return self._standardized

    def fit_confound_regressor(
        self, split_index: int, training_indices: IntArray
    ) -> ConfoundRegressor:
        """Fit the removal of confounds and sites on `training_indices`."""
        splits = self.outer_splits
        return ConfoundRegressor.fit(
            self.standardize(split_index).values[training_indices],
            splits.confounds[training_indices],
            splits.site_indices[training_indices],
        )

    def transform(self, split_index: int, training_indices: IntArray) -> FloatArray:
        """Return the fully preprocessed features of all scans, for a fit on `training_indices`."""
        values, splits = self.standardize(split_index).values, self.outer_splits
        if not splits.has_adjustment:
            return values
        regressor = self.fit_confound_regressor(split_index, training_indices)
        return regressor.apply(values, splits.confounds, splits.site_indices)

    def prepare_tree_input(self, split_index: int, training_indices: IntArray) -> FloatArray:
        """As `transform`, for trees: not standardized unless adjusted, and then quantized."""
        if not self.outer_splits.has_adjustment:
            return self._impute(split_index)
        quantizer = self.standardize(split_index).quantizer
        return quantizer.apply(self.transform(split_index, training_indices))

    def export_steps(self, training_indices: IntArray) -> FittedSteps:
        """Return the steps that reproduce `transform`."""
        split_index = self.outer_splits.full_data_split_index
        steps: FittedSteps = [self._fit_imputer(), self.standardize(split_index).standardizer]
        if self.outer_splits.has_adjustment:
            steps.append(self.fit_confound_regressor(split_index, training_indices))
        return steps

    def export_tree_steps(self, training_indices: IntArray) -> FittedSteps:
        """Return the steps that reproduce `prepare_tree_input`."""
        if not self.outer_splits.has_adjustment:
            return [self._fit_imputer()]
        quantizer = self.standardize(self.outer_splits.full_data_split_index).quantizer
        return [*self.export_steps(training_indices), quantizer]

    def export_linear_steps(
        self, training_indices: IntArray, dual_coefficients: FloatArray, offset: FloatArray
    ) -> FittedSteps:
        """Return the steps of `gram[:, training_indices] @ dual_coefficients + offset`.

        The map is converted to primal form, so the steps hold no training scan.
        """
        values = self.transform(self.outer_splits.full_data_split_index, training_indices)
        matrix = values[training_indices].T @ dual_coefficients.astype(np.float64) / values.shape[1]
        return [*self.export_steps(training_indices), AffineTransformer(matrix, offset)]

    def _impute(self, split_index: int) -> FloatArray:
        return self.impute(split_index, slice(None)) if self.has_missing.any() else self.values

    def _fit_imputer(self) -> MedianImputer:
        return MedianImputer(compute_column_medians(self.values))

    def _compute_gram_matrix(self, split_index: int) -> FloatArray:
        masks = self.outer_splits.training_masks[[split_index]]
        return (
            compute_inner_products(self.values, masks, self.has_missing)[0] / self.values.shape[1]
        )
