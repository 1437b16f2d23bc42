"""Principal component analysis on a Gram matrix."""

import numpy as np
from scipy.linalg.lapack import dpstrf

from brainvote.preprocessing.features import FittedSteps, PreprocessedFeatures
from brainvote.preprocessing.gram import choose_gram_dtype
from brainvote.utils.typing import FloatArray, IntArray

EXPLAINED_VARIANCE_RATIO = 0.95


class PrincipalComponents(PreprocessedFeatures):
    """Provides the principal components of `source`, fitted on each fit's training scans."""

    def __init__(self, source: PreprocessedFeatures) -> None:
        super().__init__(source.values, source.outer_splits)
        self._source = source

    @property
    def is_fit_dependent(self) -> bool:
        return True

    def transform(self, split_index: int, training_indices: IntArray) -> FloatArray:
        gram = self._source.get_gram_matrix(split_index, training_indices)
        return compute_principal_components(gram, training_indices)

    def prepare_tree_input(self, split_index: int, training_indices: IntArray) -> FloatArray:
        return self.transform(split_index, training_indices)

    def get_gram_matrix(self, split_index: int, training_indices: IntArray) -> FloatArray:
        values = self.transform(split_index, training_indices)
        values = values.astype(choose_gram_dtype(values), copy=False)
        return (values @ values.T).astype(np.float64) / values.shape[1]

    def export_steps(self, training_indices: IntArray) -> FittedSteps:
        split_index = self.outer_splits.full_data_split_index
        gram = self._source.get_gram_matrix(split_index, training_indices)
        projection = fit_pca_projection(gram[np.ix_(training_indices, training_indices)])
        return self._source.export_linear_steps(training_indices, *projection)

    def export_tree_steps(self, training_indices: IntArray) -> FittedSteps:
        return self.export_steps(training_indices)


def compute_principal_components(gram: FloatArray, training_indices: IntArray) -> FloatArray:
    """Project all scans on the fewest components that explain 95% of the training variance.

    Parameters
    ----------
    gram : shape (scan_count, scan_count)
    training_indices : shape (training_count,)

    Returns
    -------
    FloatArray of shape (scan_count, component_count)
    """
    directions, offset = fit_pca_projection(gram[np.ix_(training_indices, training_indices)])
    return (gram.take(training_indices, axis=1) @ directions + offset).astype(np.float32)


def fit_pca_projection(gram: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Fit the affine map from inner products with the training scans to component scores.

    Parameters
    ----------
    gram : shape (training_count, training_count)

    Returns
    -------
    directions : shape (training_count, component_count)
    offset : shape (component_count,)
    """
    means = gram.mean(axis=0)
    # A pivoted Cholesky factor keeps the cost below cubic in scans where features are few.
    factor, pivots, rank, _ = dpstrf(gram - means - means[:, None] + means.mean(), lower=True)
    if not rank:
        return np.zeros((len(gram), 1)), np.zeros(1)
    factor = np.tril(factor[:, :rank])[pivots.argsort()]
    variances, rotation = np.linalg.eigh(factor.T @ factor)
    variances, rotation = variances[::-1], rotation[:, ::-1]
    count = np.argmax(variances.cumsum() > EXPLAINED_VARIANCE_RATIO * variances.sum()) + 1
    directions = factor @ rotation[:, :count] / np.sqrt(variances[:count])
    directions -= directions.mean(axis=0)
    # The sign of an eigenvector depends on rounding, so it is fixed by the skewness.
    directions *= np.sign(np.sum(directions**3, axis=0) + 1e-9) / np.sqrt(variances[:count])
    return directions, -means @ directions
