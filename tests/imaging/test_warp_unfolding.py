"""Tests of the removal of folds from displacement fields."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from brainvote.imaging.core.registration import remove_folds


def compute_min_jacobian(field):
    """Return the minimum Jacobian determinant of `field`, by forward differences."""
    gradients = [np.diff(field, axis=axis)[:15, :15, :15] for axis in range(3)]
    return np.linalg.det(np.stack(gradients, axis=-1) + np.eye(3)).min()


def make_random_field(amplitude):
    """Return smooth displacements with a standard deviation of `amplitude` voxels."""
    noise = np.random.default_rng(0).normal(size=(16, 16, 16, 3))
    field = gaussian_filter(noise, (1.5, 1.5, 1.5, 0))
    return (amplitude * field / field.std()).astype(np.float32)


@pytest.mark.parametrize("amplitude", [1, 3, 8])
def test_remove_folds_makes_jacobian_positive(amplitude):
    field = make_random_field(amplitude)
    unfolded, min_jacobian = remove_folds(field)
    assert compute_min_jacobian(field) < 0 < min_jacobian <= compute_min_jacobian(unfolded) + 1e-5


def test_remove_folds_preserves_field_without_folds():
    np.testing.assert_array_equal(remove_folds(make_random_field(0.2))[0], make_random_field(0.2))
