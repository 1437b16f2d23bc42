"""Texture features, against published values and a reference implementation."""

import re
from itertools import permutations, product

import nibabel
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from brainvote.features.texture import (
    compute_cooccurrence_matrices,
    compute_ggcm_features,
    compute_glcm_features,
    compute_texture_features,
)
from brainvote.features.texture_names import (
    GGCM_FEATURE_NAMES,
    GLCM_FEATURE_NAMES,
    TEXTURE_FEATURE_NAMES,
)
from brainvote.imaging.core.volume import VoxelGrid
from brainvote.utils.errors import InputError
from studies import require_shared_data

# An axial slice as displayed: anterior is up, and the subject's right is on the right.
EXAMPLE = np.array([[1, 1, 2, 3], [1, 2, 2, 4], [2, 3, 4, 4], [1, 3, 3, 4]])
IBSI_TAGS = (
    "energy joint_var inv_diff_mom sum_avg sum_var contrast joint_entr corr diff_avg sum_entr "
    "diff_entr diff_var"
)


def compute_example_matrices():
    volume = EXAMPLE[::-1].T[:, :, None].astype(np.float32)
    return compute_cooccurrence_matrices(
        volume, VoxelGrid(volume.shape, np.eye(4)), volume > 0, "the example", 4
    )


def make_masked_map(shape=(23, 27, 5), margin=0, seed=0):
    """Return a smooth map with a constant background, and an irregular mask."""
    rng = np.random.default_rng(seed)
    volume, field = ndimage.gaussian_filter(rng.normal(size=(2, *shape)), (0, 1, 1.5, 1))
    mask = np.pad(
        field[margin : -margin or None, margin : -margin or None] > -0.1, [(margin,)] * 2 + [(0,)]
    )
    return np.maximum(volume, -0.05).astype(np.float32), mask


def compute_features(volume, mask, spacing=(1, 1, 1), levels=32):
    return compute_texture_features(
        volume, VoxelGrid(volume.shape, np.diag([*spacing, 1.0])), mask, "s1", levels
    )


def compute_reference_matrices(volume, mask, levels=32):
    """Compute the matrices of a volume in RAS order directly from their definition."""
    slices, slice_masks = (array.T[:, ::-1].astype(float) for array in (volume, mask))
    voxel_mask = slice_masks > 0
    gradients = np.array(
        [np.hypot(*(ndimage.sobel(p, axis, mode="nearest") for axis in (0, 1))) for p in slices]
    )

    def quantize_values(values, low, high):
        return np.clip(np.floor(levels * (values - low) / (high - low)), 0, levels - 1).astype(int)

    grey_levels = quantize_values(slices, *np.percentile(slices[voxel_mask], [1, 99]))
    gradient_levels = quantize_values(gradients, 0, np.percentile(gradients[voxel_mask], 99))
    ggcm, glcms = np.zeros((levels, levels), int), np.zeros((24, levels, levels), int)
    np.add.at(ggcm, (grey_levels[voxel_mask], gradient_levels[voxel_mask]), 1)
    voxels = np.argwhere(voxel_mask)
    offsets = product(range(1, 7), [(0, 0, 1), (0, -1, 1), (0, -1, 0), (0, -1, -1)])
    for glcm, (distance, step) in zip(glcms, offsets, strict=True):
        neighbours = voxels + distance * np.array(step)
        has_neighbour = np.pad(voxel_mask, 6)[tuple(neighbours.T + 6)]
        np.add.at(
            glcm,
            (
                grey_levels[tuple(voxels[has_neighbour].T)],
                grey_levels[tuple(neighbours[has_neighbour].T)],
            ),
            1,
        )
    return glcms + glcms.mT, ggcm


def test_ibsi_phantom_matches_published_values():
    phantom, mask = (
        nibabel.load(require_shared_data(f"ibsi/{name}.nii.gz")) for name in ("phantom", "mask")
    )
    published = pd.read_csv(require_shared_data("ibsi/glcm_reference.csv"), index_col="tag")
    grid = VoxelGrid(phantom.shape, phantom.affine)
    # Six bins over the phantom's range of 1 to 6 leave its levels as they are.
    glcms, _ = compute_cooccurrence_matrices(
        phantom.get_fdata(), grid, mask.get_fdata() > 0, "the phantom", 6
    )
    actual = [float(f"{value:.3g}") for value in compute_glcm_features(glcms[:4]).mean(axis=0)]
    tags = [f"cm_{tag}_2_5D_avg" for tag in IBSI_TAGS.split()]
    assert actual == published.loc[tags, "reference value"].tolist()


def test_worked_example_matches_all_27_features():
    glcms, ggcm = compute_example_matrices()
    assert glcms[0].tolist() == [[2, 2, 1, 0], [2, 2, 2, 1], [1, 2, 2, 2], [0, 1, 2, 2]]
    assert ggcm.tolist() == [[1, 1, 1, 1], [0, 0, 1, 3], [0, 1, 1, 2], [0, 2, 2, 0]]
    expected = [0.0764, 1.0833, 0.6167, 5, 3.1667, 1.1667]
    expected += [3.7516, 0.4615, 0.8333, 2.7516, 1.4591, 0.4722]
    np.testing.assert_allclose(compute_glcm_features(glcms[:1])[0], expected, atol=5e-5)
    expected = [0.1832, 9.875, 0.25, 0.3047, 0.1094, 2.5, 3, 1.118]
    expected += [0.9354, -0.0598, 2, 1.805, 3.3278, 2.5, 0.425]
    np.testing.assert_allclose(compute_ggcm_features(ggcm), expected, atol=5e-5)


def test_diagonals_differ_between_distances_1_and_2():
    contrast = compute_glcm_features(compute_example_matrices()[0][:8])[
        :, GLCM_FEATURE_NAMES.index("contrast")
    ]
    expected = [1.1667, 0.8889, 0.8333, 2.1111, 2.5, 0.5, 1.5, 6.5]
    np.testing.assert_allclose(contrast, expected, atol=5e-5)


@pytest.mark.parametrize(
    ("shape", "margin", "levels"),
    [((23, 27, 5), 0, 32), ((23, 27, 5), 1, 39), ((9, 8, 1), 0, 2), ((150, 90, 9), 8, 32)],
)
def test_counts_match_reference_implementation(shape, margin, levels):
    volume, mask = make_masked_map(shape, margin)
    actual = compute_cooccurrence_matrices(volume, VoxelGrid(shape, np.eye(4)), mask, "s1", levels)
    for counts, expected in zip(
        actual, compute_reference_matrices(volume, mask, levels), strict=True
    ):
        np.testing.assert_array_equal(counts, expected)


def test_counts_above_65535_do_not_overflow():
    volume, mask = np.zeros((120, 120, 12), np.float32), np.ones((120, 120, 12), bool)
    volume[:, :, :2] = make_masked_map((120, 120, 2))[0] + 1
    glcms, _ = compute_cooccurrence_matrices(volume, VoxelGrid(volume.shape, np.eye(4)), mask, "s1")
    assert glcms[:, 0, 0].min() > 2 * 2**16
    np.testing.assert_array_equal(glcms, compute_reference_matrices(volume, mask)[0])


def test_percentiles_are_exact_with_unrepresentative_sample():
    volume, mask = make_masked_map()[0].copy(order="F"), np.ones((23, 27, 5), bool)
    volume.ravel(order="F")[::211] = np.arange(-7, 8)
    glcms, _ = compute_cooccurrence_matrices(volume, VoxelGrid(volume.shape, np.eye(4)), mask, "s1")
    np.testing.assert_array_equal(glcms, compute_reference_matrices(volume, mask)[0])


def test_named_features_satisfy_identities():
    actual = pd.Series(compute_features(*make_masked_map()), TEXTURE_FEATURE_NAMES)
    assert len(set(TEXTURE_FEATURE_NAMES)) == 303
    assert all(re.fullmatch(r"[a-z0-9_]+", name) for name in TEXTURE_FEATURE_NAMES)
    glcms, _ = compute_reference_matrices(*make_masked_map())
    level_differences = np.subtract.outer(range(32), range(32))
    for glcm, (distance, angle) in zip(glcms, product(range(1, 7), (0, 45, 90, 135)), strict=True):
        features = {
            name: actual[f"glcm_{name}_d{distance}_{angle}deg"] for name in GLCM_FEATURE_NAMES
        }
        assert features["contrast"] == pytest.approx(np.average(level_differences**2, weights=glcm))
        assert features["contrast"] == pytest.approx(
            features["difference_variance"] + features["difference_average"] ** 2
        )
        assert features["sum_variance"] + features["contrast"] == pytest.approx(
            4 * features["variance"]
        )


@pytest.mark.parametrize("spacing", [(1.5, 1.5, 1.5), (1, 1.7, 3), (2, 1, 1)])
def test_features_are_invariant_to_axis_order(spacing):
    volume, mask = make_masked_map()
    expected = compute_features(volume, mask, spacing)
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        image, voxel_mask = (
            nibabel.Nifti1Image(array, np.diag([*spacing, 1.0])).as_reoriented(np.c_[order, signs])
            for array in (volume, mask.astype(np.uint8))
        )
        grid = VoxelGrid(image.shape, image.affine)
        actual = compute_texture_features(
            np.asarray(image.dataobj), grid, voxel_mask.get_fdata() > 0, "s1"
        )
        np.testing.assert_array_equal(actual, expected)


def test_only_in_plane_anisotropy_is_resampled():
    volume, mask = make_masked_map()
    np.testing.assert_array_equal(
        compute_features(volume, mask, (1, 1, 4)), compute_features(volume, mask)
    )
    square = ndimage.zoom(volume, (1, 53 / 27, 1), order=1)
    expected = compute_features(square, mask.repeat(2, axis=1)[:, 1:])
    np.testing.assert_allclose(compute_features(volume, mask, (1, 2, 1)), expected, rtol=1e-9)


def test_nan_outside_the_mask_counts_as_zero():
    volume, mask = make_masked_map()
    np.testing.assert_array_equal(
        compute_features(np.where(mask, volume, np.nan), mask),
        compute_features(volume * mask, mask),
    )


def test_single_level_has_documented_correlation():
    counts = np.zeros((4, 4), int)
    counts[2, 2] = 14
    assert compute_glcm_features(counts[None])[0, GLCM_FEATURE_NAMES.index("correlation")] == 1
    counts[2] = 1, 3, 7, 11
    assert compute_ggcm_features(counts)[GGCM_FEATURE_NAMES.index("correlation")] == 0


def test_degenerate_input_error_names_scan():
    volume, mask = make_masked_map()
    narrow_mask, nonfinite_volume = mask.copy(), volume.copy()
    narrow_mask[5:] = False
    nonfinite_volume[tuple(np.argwhere(mask)[:2].T)] = np.nan, np.inf
    for values, voxel_mask, message in [
        (np.ones_like(volume), mask, "s1 is constant"),
        (volume, mask & False, "no voxel of s1"),
        (volume, narrow_mask, "s1 has no two voxels 5 apart at 0°"),
        (nonfinite_volume, mask, "s1 has 2 NaN or infinite voxels inside"),
        (volume * 1e30, mask, "s1 holds values too large"),
    ]:
        with pytest.raises(InputError, match=message):
            compute_features(values, voxel_mask)
    with pytest.raises(InputError, match="`levels` is 64, but must be from 2 to 39"):
        compute_features(volume, mask, levels=64)
