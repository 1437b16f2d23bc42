"""Imputation, standardization and affine maps, each fitted on training scans only."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from brainvote.utils.typing import FloatArray

_COLUMN_BLOCK_VALUE_COUNT = 2**17
# Narrower blocks make matrix products slower.
_MIN_BLOCK_COLUMN_COUNT = 512


def list_column_blocks(values: FloatArray) -> list[slice]:
    """Split the columns of `values`, of shape (scan_count, feature_count), into slices.

    Processing a wide matrix by blocks keeps it in the CPU cache and avoids a full copy.
    """
    block_size = max(_MIN_BLOCK_COLUMN_COUNT, _COLUMN_BLOCK_VALUE_COUNT // len(values))
    return [slice(start, start + block_size) for start in range(0, values.shape[1], block_size)]


def compute_column_medians(training_values: FloatArray) -> FloatArray:
    """Return the median of each column of shape (scan_count, feature_count), ignoring NaN.

    The median of a column that holds only NaN is 0.
    """
    sorted_values = np.sort(training_values, axis=0)
    known_counts = len(training_values) - np.isnan(training_values).sum(axis=0)
    columns = np.arange(training_values.shape[1])
    return np.nan_to_num(
        (
            sorted_values[(known_counts - 1) // 2, columns]
            + sorted_values[known_counts // 2, columns]
        )
        / 2
    )


def impute_missing_values(values: FloatArray, fill_values: FloatArray) -> FloatArray:
    """Return a copy of `values` in which each NaN is replaced by its column's fill value.

    Parameters
    ----------
    values : shape (scan_count, feature_count)
    fill_values : shape (feature_count,)
    """
    return np.where(np.isnan(values), fill_values, values)


@dataclass(frozen=True)
class Standardizer:
    """Scales features to a mean of 0 and a standard deviation of 1 over the training scans.

    A feature that is constant in training becomes 0 for all scans, since it has no scale.

    Attributes
    ----------
    origin, offset, inverse_scale : shape (feature_count,)
        The result is (x − `origin` − `offset`) × `inverse_scale`.
    """

    origin: FloatArray
    offset: FloatArray
    inverse_scale: FloatArray

    @classmethod
    def fit(cls, training_values: FloatArray) -> Self:
        """Fit on `training_values` of shape (scan_count, feature_count), which holds no NaN."""
        # Subtracting one scan first makes a constant feature exactly 0, even in float32.
        origin = training_values[0].copy()
        offset, deviation = np.empty((2, len(origin)), origin.dtype)
        for columns in list_column_blocks(training_values):
            centered = training_values[:, columns] - origin[columns]
            offset[columns] = centered.mean(axis=0)
            centered -= offset[columns]
            deviation[columns] = np.sqrt(np.einsum("ij,ij->j", centered, centered) / len(centered))
        inverse_scale = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 0)
        return cls(origin, offset, inverse_scale)

    def apply(self, values: FloatArray) -> FloatArray:
        """Return a standardized copy of `values`, of shape (scan_count, feature_count)."""
        scaled = values - self.origin
        scaled -= self.offset
        scaled *= self.inverse_scale
        return scaled


@dataclass(frozen=True)
class MedianImputer:
    """Replaces missing values by the training `medians`, of shape (feature_count,)."""

    medians: FloatArray

    def apply(self, values: FloatArray) -> FloatArray:
        """Return an imputed copy of `values`, of shape (scan_count, feature_count)."""
        return impute_missing_values(values, self.medians)


@dataclass(frozen=True)
class AffineTransformer:
    """An affine map. `matrix` has shape (feature_count, output_count) or (feature_count,)."""

    matrix: FloatArray
    offset: FloatArray

    def apply(self, values: FloatArray) -> FloatArray:
        """Map each row of `values`, which has shape (scan_count, feature_count)."""
        return values @ self.matrix + self.offset
