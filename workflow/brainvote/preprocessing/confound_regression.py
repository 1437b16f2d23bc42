"""Removal of confounds and site effects from features, fitted on training scans without labels."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from brainvote.dataset.stratification import NO_SITE
from brainvote.preprocessing.scaling import list_column_blocks
from brainvote.utils.typing import FloatArray, IntArray

# In a standardized feature, a smaller residual variance is rounding error, from which a forest
# could still recover the confound.
_MIN_RESIDUAL_VARIANCE = 1e-8


@dataclass(frozen=True)
class ConfoundRegressor:
    """Computes (x − (confounds − `confound_means`) · `slopes` − `shifts`) × `scales`.

    Attributes
    ----------
    confound_means : shape (term_count,)
    slopes : shape (term_count, feature_count)
    harmonized_sites : shape (site_count,)
        The indices of the sites whose means are removed, in ascending order.
    shifts, scales : shape (site_count + 1, feature_count)
        A row for each of `harmonized_sites`, and a last row for all other scans. `fit` sets a
        scale to 1, or to 0 for a feature without residual variance; a model file may hold others.
    """

    confound_means: FloatArray
    slopes: FloatArray
    harmonized_sites: IntArray
    shifts: FloatArray
    scales: FloatArray

    @classmethod
    def fit(cls, values: FloatArray, confounds: FloatArray, site_indices: IntArray) -> Self:
        """Fit one least-squares model of the confounds and the site means.

        Each site's mean is removed in full, however few scans it has. Any part that remained, as
        after shrinkage, would correlate a held-out scan with the training scans of its site.

        Parameters
        ----------
        values : shape (scan_count, feature_count)
        confounds : shape (scan_count, term_count)
        site_indices : shape (scan_count,)
        """
        sites, confound_means, design, solver = _build_least_squares_model(
            confounds, site_indices, np.arange(len(values))
        )
        design, solver = design.astype(values.dtype), solver.astype(values.dtype)
        coefficients = np.empty((len(solver), values.shape[1]), values.dtype)
        is_varying = np.empty(values.shape[1], bool)
        for columns in list_column_blocks(values):
            coefficients[:, columns] = solver @ values[:, columns]
            residuals = design @ coefficients[:, columns]
            residuals -= values[:, columns]
            variances = np.einsum("ij,ij->j", residuals, residuals) / len(values)
            is_varying[columns] = variances > _MIN_RESIDUAL_VARIANCE
        site_means, slopes = np.split(coefficients, [len(sites)])
        grand_means = design[:, : len(sites)].mean(axis=0) @ site_means
        shifts = np.vstack([site_means[sites != NO_SITE], grand_means])
        scales = np.zeros_like(shifts) + is_varying
        return cls(confound_means, slopes, sites[sites != NO_SITE], shifts, scales)

    def apply(
        self, values: FloatArray, confounds: FloatArray, site_indices: IntArray
    ) -> FloatArray:
        """Return an adjusted copy of `values`; the shapes are those of `fit`."""
        rows = _get_site_indices(self.harmonized_sites, site_indices)
        adjusted = (self.confound_means - confounds).astype(values.dtype) @ self.slopes
        for scan, input_values, row in zip(adjusted, values, rows, strict=True):
            scan += input_values
            scan -= self.shifts[row]
            scan *= self.scales[row]
        return adjusted


def residualize_gram_matrix(
    gram: FloatArray, confounds: FloatArray, site_indices: IntArray, training_indices: IntArray
) -> FloatArray:
    """Return the Gram matrix of the output of a `ConfoundRegressor`.

    This is much faster than computing it again from the adjusted features.

    Parameters
    ----------
    gram : shape (scan_count, scan_count)
    confounds : shape (scan_count, term_count)
    site_indices : shape (scan_count,)
    training_indices : shape (training_count,)
        The scans on which the regression is fitted.
    """
    _, _, design, solver = _build_least_squares_model(confounds, site_indices, training_indices)
    row_residuals = gram - design @ (solver @ gram[training_indices])
    return row_residuals - row_residuals[:, training_indices] @ solver.T @ design.T


@dataclass(frozen=True)
class Quantizer:
    """Rounds discrete features, such as test scores, to their original step size.

    An adjustment separates tied values by an amount that reveals the confound, and a tree can
    split on an arbitrarily small difference.

    Attributes
    ----------
    column_indices, origins, step_sizes : shape (discrete_feature_count,)
    """

    column_indices: IntArray
    origins: FloatArray
    step_sizes: FloatArray

    @classmethod
    def fit(cls, training_values: FloatArray) -> Self:
        """Find the discrete columns of unadjusted values of shape (scan_count, feature_count)."""
        step_sizes = np.concatenate(
            [
                _compute_step_sizes(training_values[:, block])
                for block in list_column_blocks(training_values)
            ]
        )
        columns = np.flatnonzero(np.isfinite(step_sizes))
        return cls(columns, training_values[0, columns], step_sizes[columns])

    def apply(self, values: FloatArray) -> FloatArray:
        """Replace the discrete columns of `values` by step counts, in place, and return it."""
        values[:, self.column_indices] = np.round(
            (values[:, self.column_indices] - self.origins) / self.step_sizes
        )
        return values


def _compute_step_sizes(training_values: FloatArray) -> FloatArray:
    """Return each feature's least nonzero difference; infinity if it is constant or continuous."""
    differences = np.diff(np.sort(np.ascontiguousarray(training_values.T)))
    is_discrete = 2 * np.count_nonzero(differences, axis=1) < len(training_values)
    step_sizes = np.full(len(differences), np.inf, differences.dtype)
    step_sizes[is_discrete] = np.where(
        differences[is_discrete] > 0, differences[is_discrete], np.inf
    ).min(axis=1, initial=np.inf)
    return step_sizes


def _get_site_indices(harmonized_sites: IntArray, site_indices: IntArray) -> IntArray:
    """Return each scan's row of `shifts` and `scales`."""
    return np.where(
        np.isin(site_indices, harmonized_sites),
        harmonized_sites.searchsorted(site_indices),
        len(harmonized_sites),
    )


def _build_least_squares_model(
    confounds: FloatArray, site_indices: IntArray, training_indices: IntArray
) -> tuple[IntArray, FloatArray, FloatArray, FloatArray]:
    """Return the training sites, the confound means, the design and its training pseudoinverse.

    The design has a row for every scan, and a column for each training site, then for each
    confound. A scan of another site gets the training proportions, and so the grand mean.
    """
    sites = np.unique(site_indices[training_indices])
    indicators = (site_indices[:, None] == sites).astype(np.float64)
    indicators[~indicators.any(axis=1)] = indicators[training_indices].mean(axis=0)
    confound_means = confounds[training_indices].mean(axis=0)
    is_varying = np.ptp(confounds[training_indices], axis=0) > 0
    design = np.hstack([indicators, (confounds - confound_means) * is_varying])
    norms = np.linalg.norm(design[training_indices], axis=0)
    norms[norms == 0] = 1
    solver = np.linalg.pinv(design[training_indices] / norms, 1e-6) / norms[:, None]
    return sites, confound_means, design, solver
