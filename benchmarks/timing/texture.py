"""The 303 texture features of one volume, against scikit-image and mahotas.

The baselines get their fastest input: cropped to the mask, with all slices stacked into one 2D
image, so that no Python loop runs over slices. Neither library has all the features, so both use
brainvote's formulas, which are faster than theirs. Their results are checked against brainvote's.
"""

from collections.abc import Callable, Iterator

import nibabel
import numpy as np
from nilearn import datasets
from scipy import ndimage

from brainvote.features.texture import (
    compute_ggcm_features,
    compute_glcm_features,
    compute_texture_features,
)
from brainvote.features.texture_names import GLCM_DISTANCES
from brainvote.imaging.core.volume import VoxelGrid
from brainvote.utils.typing import BoolArray, FloatArray, IntArray
from timing.harness import BenchmarkContext, Comparison, measure_function, time_fastest_call

LEVEL_COUNT = 32
# Level 0 marks the pixels outside the mask.
_MATRIX_SIZE = LEVEL_COUNT + 1
# SPM's field of view.
VOXEL_SIZE, GRID_SHAPE = 1.5, (121, 145, 121)

# Takes a quantized 2D image, and returns its co-occurrence matrix for each distance and angle.
GlcmFunction = Callable[[IntArray], IntArray]


def compute_skimage_glcms(image: IntArray) -> IntArray:
    """The `GlcmFunction` of scikit-image."""
    from skimage.feature import graycomatrix

    # It rounds distance × sine, so diagonal distances are scaled by √2. Its rows run downwards.
    axial = graycomatrix(image, GLCM_DISTANCES, [0, np.pi / 2], _MATRIX_SIZE, symmetric=True)
    distances, angles = np.sqrt(2) * np.array(GLCM_DISTANCES), [3 * np.pi / 4, np.pi / 4]
    diagonal = graycomatrix(image, distances, angles, _MATRIX_SIZE, symmetric=True)
    counts = np.stack([axial, diagonal], axis=-1).reshape(_MATRIX_SIZE, _MATRIX_SIZE, -1)
    return counts.transpose(2, 0, 1)


def compute_mahotas_glcms(image: IntArray) -> IntArray:
    """The `GlcmFunction` of mahotas."""
    from mahotas.features.texture import cooccurence

    counts = np.empty((len(GLCM_DISTANCES), 4, _MATRIX_SIZE, _MATRIX_SIZE), np.int32)
    for distance, matrices in zip(GLCM_DISTANCES, counts, strict=True):
        for direction, matrix in zip((0, 3, 2, 1), matrices, strict=True):
            cooccurence(image, direction, matrix, distance=distance)
    return counts.reshape(-1, _MATRIX_SIZE, _MATRIX_SIZE)


def quantize_values(values: FloatArray, low: float, high: float) -> IntArray:
    """Map [`low`, `high`] to the levels 1 to `LEVEL_COUNT`, clipping values outside it."""
    bins = LEVEL_COUNT * (values - low) / (high - low)
    return np.clip(bins, 0, LEVEL_COUNT - 1).astype(np.uint8) + 1


def compute_baseline_features(
    volume: FloatArray, mask: BoolArray, compute_glcms: GlcmFunction
) -> FloatArray:
    """Compute the texture features of a `volume` in LAS orientation with `compute_glcms`."""
    volume, mask = volume.T[:, ::-1, ::-1], mask.T[:, ::-1, ::-1]
    extents = (np.flatnonzero(mask.any(axis=axes)) for axes in ((1, 2), (0, 2), (0, 1)))
    bounding_box = tuple(slice(max(extent[0] - 1, 0), extent[-1] + 2) for extent in extents)
    volume, mask = (
        np.ascontiguousarray(volume[bounding_box]),
        np.ascontiguousarray(mask[bounding_box]),
    )
    x_gradients, y_gradients = (
        ndimage.correlate1d(
            ndimage.correlate1d(volume, [-1, 0, 1], derivative_axis), [1, 2, 1], smoothing_axis
        )[mask]
        for derivative_axis, smoothing_axis in ((2, 1), (1, 2))
    )
    values, gradients = volume[mask], np.sqrt(x_gradients**2 + y_gradients**2)
    grey_levels = quantize_values(values, *np.percentile(values, [1, 99]))
    gradient_levels = quantize_values(gradients, 0, np.percentile(gradients, 99))
    flat_indices = (grey_levels - 1).astype(np.intp) * LEVEL_COUNT + gradient_levels - 1
    ggcm = np.bincount(flat_indices, minlength=LEVEL_COUNT**2).reshape(LEVEL_COUNT, LEVEL_COUNT)
    # Rows of padding prevent pairs that span two slices.
    slices = np.zeros(np.add(mask.shape, (0, max(GLCM_DISTANCES), 0)), np.uint8)
    slices[:, : mask.shape[1]][mask] = grey_levels
    glcms = compute_glcms(slices.reshape(-1, mask.shape[2]))[:, 1:, 1:]
    return np.append(compute_glcm_features(glcms), compute_ggcm_features(ggcm))


def resample_image(image: nibabel.Nifti1Image, grid: VoxelGrid, spline_order: int) -> FloatArray:
    """Resample `image` to `grid`, in Fortran order like an array read from a NIfTI file."""
    matrix = np.linalg.inv(image.affine) @ grid.affine
    values = image.get_fdata(dtype=np.float32)
    resampled = ndimage.affine_transform(values, matrix, 0, grid.shape, order=spline_order)
    return np.asfortranarray(resampled)


def simulate_grey_matter_map(rng: np.random.Generator) -> nibabel.Nifti1Image:
    """Return the MNI152 grey-matter template with smooth multiplicative noise."""
    template = datasets.load_mni152_gm_template()
    noise = ndimage.gaussian_filter(rng.standard_normal(template.shape), 1.5)
    return nibabel.Nifti1Image(template.get_fdata() * np.exp(3 * noise), template.affine)


def run_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    """Time the features of one grey-matter map."""
    affine = np.diag([-VOXEL_SIZE, VOXEL_SIZE, VOXEL_SIZE, 1])
    affine[:3, 3] = 90, -126, -72
    grid = VoxelGrid(GRID_SHAPE, affine)
    volume = resample_image(simulate_grey_matter_map(context.make_rng()), grid, 1)
    mask = resample_image(datasets.load_mni152_brain_mask(), grid, 0) > 0

    def compute_features() -> FloatArray:
        return compute_texture_features(volume, grid, mask, "the map", LEVEL_COUNT)

    def time_baseline(compute_glcms: GlcmFunction) -> float:
        # The baselines' float32 gradient moves a few voxels into an adjacent bin.
        baseline_features = compute_baseline_features(volume, mask, compute_glcms)
        np.testing.assert_allclose(baseline_features, compute_features(), rtol=1e-3, atol=1e-5)
        return time_fastest_call(lambda: compute_baseline_features(volume, mask, compute_glcms))

    baselines = {
        "scikit-image": lambda: time_baseline(compute_skimage_glcms),
        "mahotas": lambda: time_baseline(compute_mahotas_glcms),
    }
    usage = measure_function(compute_features)
    yield Comparison("texture", "Python", f"1 map at {VOXEL_SIZE} mm", usage, baselines)
