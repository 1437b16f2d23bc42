"""Tests of Gaussian smoothing against SPM's output and the analytical kernel width."""

import nibabel
import numpy as np
import pytest

from brainvote.imaging.core.smoothing import smooth_gaussian
from brainvote.imaging.core.volume import VoxelGrid
from studies import require_shared_data


@pytest.mark.parametrize("scan", ["chris_t1", "1119_SS"])
def test_smoothing_matches_spm_away_from_boundaries(scan):
    directory = require_shared_data(f"../reference/spm/{scan}")
    unsmoothed, expected = (
        nibabel.load(directory / f"{name}.nii.gz") for name in ("mwc1", "smwc1")
    )
    actual = smooth_gaussian(
        unsmoothed.get_fdata(), VoxelGrid(unsmoothed.shape, unsmoothed.affine), 8
    )
    # Both files are rounded to 0.001.
    assert np.abs(actual - expected.get_fdata())[8:-8, 8:-8, 8:-8].max() < 1e-3


def test_fwhm_is_in_mm_along_each_axis():
    grid = VoxelGrid(
        (41, 31, 21), np.array([[0, 1.5, 0, 0], [0, 0, -3, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
    )
    impulse = np.zeros(grid.shape)
    impulse[20, 15, 10] = 1
    response = smooth_gaussian(impulse, grid, 6)
    assert response.sum() == pytest.approx(1)
    for indices, spacing in zip(np.indices(grid.shape), (1, 1.5, 3), strict=True):
        variance = np.sum(response * ((indices - indices.mean()) * spacing) ** 2)
        assert variance == pytest.approx(6**2 / (8 * np.log(2)) + spacing**2 / 6, rel=1e-4)


@pytest.mark.parametrize("fwhm", [0, 0.01])
def test_negligible_fwhm_only_replaces_nan(fwhm):
    volume = np.random.default_rng(0).random((3, 4, 5), np.float32)
    volume[0] = np.nan
    actual = smooth_gaussian(volume, VoxelGrid(volume.shape, np.eye(4)), fwhm)
    np.testing.assert_array_equal(actual, np.nan_to_num(volume))
