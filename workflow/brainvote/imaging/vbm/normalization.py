"""Spatial normalization of T1 scans by the built-in VBM engine.

`normalize_t1` locates the brain, aligns it to ICBM152, extracts it, estimates a deformation,
segments the scan and modulates the tissue maps. `align_grid_to_mni152` relates a cohort's template
space to MNI152, in which atlases are defined.
"""

from dataclasses import replace
from itertools import product

import numpy as np
from nibabel import affines, eulerangles
from scipy import fft
from scipy.ndimage import binary_fill_holes, label

from brainvote.imaging.core import mni
from brainvote.imaging.core.pose import Pose
from brainvote.imaging.core.registration import (
    MIN_WARP_SPACING_MM,
    register_affine,
    register_deformable,
)
from brainvote.imaging.core.resampling import (
    Warp,
    compute_bounding_grid,
    resample_antialiased,
    resample_volume,
)
from brainvote.imaging.core.smoothing import smooth_gaussian
from brainvote.imaging.core.volume import Volume, VoxelGrid, compute_correlation
from brainvote.imaging.vbm.outputs import TISSUE_NAMES, NormalizedScan
from brainvote.imaging.vbm.preprocessing import crop_volume, find_bounding_box, rescale_intensities
from brainvote.imaging.vbm.segmentation import Segmentation, TissueTemplate, segment_tissues
from brainvote.utils.typing import FloatArray

_SEARCH_SPACING_MM = 6.0
_SEARCH_MARGIN_MM = 24
_MIN_SEARCH_GRID_SIZE = 36
_SEARCH_PITCH_DEGREES = range(-45, 46, 15)
# ICBM152 is larger than nearly every brain.
_SEARCH_SCALES = (0.8, 0.87, 0.94, 1.01)

_SCALP_DEPTH_RANGE_MM = (-20, -7)
# Positive, because registration treats 0 as outside the field of view and fills it from the
# template.
_MIN_BACKGROUND_INTENSITY = 1e-3

# Low-intensity margin of CSF and bone around the brain that affine registration includes.
_ALIGNMENT_MARGIN_MM = 5
# Enlarged ventricles require many iterations at the coarse levels, which are inexpensive.
_GREEDY_ITERATION_OPTION = "-n 40x20x6"
# The second, stronger regularization is the fallback for a brain that differs so much from the
# template that the first deformation folds.
_GREEDY_SMOOTHING_OPTIONS = ("-s 1.5vox 0.4vox", "-s 2vox 0.7vox")


def normalize_t1(t1: Volume, template: TissueTemplate, voxel_size: float = 1.5) -> NormalizedScan:
    """Segment a T1 scan and normalize it to the template.

    An image that is not a T1 scan of a brain yields a low `template_correlation` and raises no
    error.

    Parameters
    ----------
    t1
        Whole-head or skull-stripped scan, in any intensity units.
    template
        T1 template and tissue priors.
    voxel_size
        Voxel size of the normalized maps, in mm.
    """
    scan = rescale_intensities(t1)
    template_t1 = template.make_volume(template.t1)
    window = template.make_volume(template.depth > -_ALIGNMENT_MARGIN_MM)
    mni_to_scan = register_affine(
        scan, template_t1, locate_brain(scan, template_t1, window), window
    )
    is_skull_stripped = detect_skull_stripping(scan, template, mni_to_scan)

    registration_grid = compute_bounding_grid(
        template_t1, max(MIN_WARP_SPACING_MM, scan.grid.spacing.min()), margin=8
    )
    brain = _extract_aligned_brain(
        scan, template, mni_to_scan, registration_grid, is_skull_stripped
    )
    warp = replace(
        _estimate_deformation(brain, template_t1),
        field_to_scan=mni_to_scan @ registration_grid.affine,
    )

    segmentation = segment_tissues(
        scan, template, warp.invert(scan.grid, template.grid), is_skull_stripped
    )
    native_maps = dict(zip(TISSUE_NAMES, segmentation.tissue_maps, strict=True))
    output_grid = mni.make_mni_grid(voxel_size)
    return NormalizedScan(
        corrected_t1=segmentation.corrected_t1,
        native_maps=native_maps,
        normalized_maps=modulate_tissue_maps(native_maps, warp, output_grid)
        | {"T1": warp.resample(segmentation.corrected_t1, output_grid)},
        template_correlation=_compute_template_correlation(
            warp.resample(segmentation.corrected_t1, registration_grid), template
        ),
        min_jacobian=float(warp.min_jacobian),
        is_misoriented=_is_misoriented(brain, resample_volume(template_t1, registration_grid)),
        is_skull_stripped=is_skull_stripped,
    )


def locate_brain(scan: Volume, template: Volume, window: Volume) -> FloatArray:
    """Estimate an initial affine alignment of the template to a scan by exhaustive search.

    Every translation is evaluated at several scales and pitch angles, so the result does not depend
    on the origin in the header.

    Parameters
    ----------
    scan
        T1 scan, which may include the scalp, face and neck.
    template
        Skull-stripped T1 template.
    window
        Mask of the template's brain and the surrounding low-intensity margin.

    Returns
    -------
    FloatArray of shape (4, 4)
        Affine from template coordinates in mm to voxel indices of `scan`.
    """
    recentered_scan = scan.reset_origin()
    head_grid = compute_bounding_grid(
        recentered_scan.with_values(scan.values >= scan.values.mean()),
        _SEARCH_SPACING_MM,
        _SEARCH_MARGIN_MM,
    )
    template_grid = compute_bounding_grid(window, _SEARCH_SPACING_MM / 2, margin=_SEARCH_SPACING_MM)
    template, window = (
        resample_volume(template, template_grid),
        resample_volume(window, template_grid),
    )
    # FFT correlation is circular, so the grid must be at least as large as the window.
    shape = tuple(
        fft.next_fast_len(max(size, _MIN_SEARCH_GRID_SIZE), real=True) for size in head_grid.shape
    )
    grid = VoxelGrid(shape, head_grid.affine)
    scan_values = resample_antialiased(recentered_scan, grid).values
    spectra = fft.rfftn(scan_values), fft.rfftn(scan_values**2)
    window_centroid, center_voxel = window.compute_centroid(), np.array(shape) // 2
    max_correlation, best_affine = -np.inf, np.eye(4)
    for pitch, scale in product(_SEARCH_PITCH_DEGREES, _SEARCH_SCALES):
        linear = eulerangles.euler2mat(x=np.radians(pitch)) * scale
        translation = affines.apply_affine(grid.affine, center_voxel) - linear @ window_centroid
        candidate_affine = affines.from_matvec(linear, translation)
        to_template = np.linalg.inv(candidate_affine @ template_grid.affine) @ grid.affine
        template_values, weights = (
            resample_volume(volume, grid, to_template).values for volume in (template, window)
        )
        correlations = _compute_weighted_correlations(spectra, template_values, weights)
        if correlations.max() > max_correlation:
            max_correlation = correlations.max()
            offset = (
                np.unravel_index(correlations.argmax(), shape) + center_voxel
            ) % shape - center_voxel
            best_affine = (
                affines.from_matvec(np.eye(3), grid.affine[:3, :3] @ offset) @ candidate_affine
            )
    return np.linalg.inv(recentered_scan.affine) @ best_affine


def detect_skull_stripping(scan: Volume, template: TissueTemplate, mni_to_scan: FloatArray) -> bool:
    """Return whether a scan has low intensity where the template predicts the scalp.

    Parameters
    ----------
    scan
        T1 scan with its background at 0.
    template
        Provides the signed distance to the brain surface.
    mni_to_scan : shape (4, 4)
        Affine from MNI coordinates in mm to voxel indices of `scan`.
    """
    grid = mni.make_mni_grid(4)
    values = resample_volume(scan, grid, mni_to_scan @ grid.affine).values
    depth = resample_volume(template.make_volume(template.depth), grid).values
    scalp_values = values[(depth > _SCALP_DEPTH_RANGE_MM[0]) & (depth < _SCALP_DEPTH_RANGE_MM[1])]
    return bool(np.mean(scalp_values > values[depth > 0].mean() / 3) < 0.1)


def extract_brain(
    segmentation: Segmentation, template: TissueTemplate, field_of_view: Volume
) -> Volume:
    """Return the bias-corrected T1 image with non-brain tissue removed.

    Parameters
    ----------
    segmentation
        Initial segmentation, affinely aligned to the template.
    template
        Provides the signed distance to the brain surface.
    field_of_view
        On the grid of `segmentation`: 1 where the scan has data. The result is 0 elsewhere.
    """
    grid = segmentation.corrected_t1.grid
    gm, wm, csf = (tissue.values for tissue in segmentation.tissue_maps)
    # Smoothing and a high threshold remove thin connections to the dura, eyes and scalp.
    component_labels, _ = label(smooth_gaussian(gm + wm, grid, 4) > 0.7)
    largest_component = (
        component_labels == 1 + np.bincount(component_labels.ravel(), minlength=2)[1:].argmax()
    )
    interior_mask = resample_volume(template.make_volume(template.depth), grid).values > 4
    brain_mask = (
        binary_fill_holes(smooth_gaussian(largest_component.astype(np.float32), grid, 6) > 0.2)
        | interior_mask
    )
    values = segmentation.corrected_t1.values * brain_mask * (gm + wm + csf)
    return segmentation.corrected_t1.with_values(
        np.maximum(values, _MIN_BACKGROUND_INTENSITY) * (field_of_view.values > 0.5)
    )


def modulate_tissue_maps(
    native_maps: dict[str, Volume], warp: Warp, target_grid: VoxelGrid
) -> dict[str, Volume]:
    """Warp tissue maps to template space and multiply them by the full Jacobian determinant.

    Modulation preserves the total volume of each tissue.

    Parameters
    ----------
    native_maps
        Tissue maps by name, on a common grid.
    warp
        Transformation that samples that grid from template space.
    target_grid
        Grid of the returned maps.
    """
    native_grid = next(iter(native_maps.values())).grid
    jacobian = np.maximum(
        resample_volume(warp.compute_jacobian_determinant(native_grid), target_grid).values, 0
    )
    # Smoothing prevents aliasing when the target voxels are larger than the native voxels.
    fwhm = np.sqrt(max(target_grid.spacing.min() ** 2 - native_grid.spacing.max() ** 2, 0))
    modulated_maps = {}
    for name, tissue_map in native_maps.items():
        cropped = crop_volume(
            tissue_map,
            find_bounding_box(tissue_map, margin=int(2 * fwhm / native_grid.spacing.min())),
        )
        to_cropped = np.linalg.inv(cropped.affine) @ native_grid.affine @ warp.field_to_scan
        smoothed = cropped.with_values(smooth_gaussian(cropped.values, native_grid, fwhm))
        warped = replace(warp, field_to_scan=to_cropped).resample(smoothed, target_grid)
        modulated_maps[name] = warped.with_values(warped.values * jacobian)
    return modulated_maps


def align_grid_to_mni152(mean_gm: Volume) -> VoxelGrid:
    """Return the grid of a cohort's maps with an affine that aligns their anatomy to MNI152.

    The brain in SPM's template space is smaller than in MNI152, which displaces the cortex by a few
    mm.

    Parameters
    ----------
    mean_gm
        Mean grey matter map of the cohort.
    """
    template_gm, cohort_gm = (
        gm_map.with_values(np.where(gm_map.values > 0.05, gm_map.values, 0))
        for gm_map in (mni.load_tissue_map("gm"), mean_gm)
    )
    mni_to_cohort = register_affine(
        cohort_gm, template_gm, Pose.estimate(cohort_gm, template_gm).template_to_scan
    )
    return VoxelGrid(mean_gm.values.shape, np.linalg.inv(mni_to_cohort))


def _compute_weighted_correlations(
    spectra: tuple[FloatArray, FloatArray], template_values: FloatArray, weights: FloatArray
) -> FloatArray:
    """Compute weighted Pearson's r at every shift, from the FFTs of an image and its square."""
    weights = weights / weights.sum()
    template_values = template_values - (weights * template_values).sum()
    weight_spectrum, template_spectrum = (
        fft.rfftn(values).conj() for values in (weights, weights * template_values)
    )
    mean, mean_square, covariance = (
        fft.irfftn(spectrum, template_values.shape)
        for spectrum in (
            spectra[0] * weight_spectrum,
            spectra[1] * weight_spectrum,
            spectra[0] * template_spectrum,
        )
    )
    variance = mean_square - mean**2
    # Without a variance floor, the near-constant background yields spurious correlations.
    variance = np.maximum(variance, 0.05 * variance.max() + 1e-20)
    return covariance / np.sqrt(variance * (weights * template_values**2).sum())


def _extract_aligned_brain(
    scan: Volume,
    template: TissueTemplate,
    mni_to_scan: FloatArray,
    grid: VoxelGrid,
    is_skull_stripped: bool,
) -> Volume:
    """Return the bias-corrected, skull-stripped brain on `grid`, in template space."""
    field_to_scan = mni_to_scan @ grid.affine
    segmentation = segment_tissues(
        resample_antialiased(scan, grid, field_to_scan),
        template,
        Warp.from_grids(grid, template.grid),
        is_skull_stripped,
    )
    field_of_view = resample_volume(
        scan.with_values(np.ones_like(scan.values)), grid, field_to_scan
    )
    return extract_brain(segmentation, template, field_of_view)


def _estimate_deformation(brain: Volume, template_t1: Volume) -> Warp:
    """Register `brain` to the template, with stronger regularization if the warp folds."""
    mm_to_voxel = np.linalg.inv(brain.affine)
    for smoothing_option in _GREEDY_SMOOTHING_OPTIONS:
        warp = register_deformable(
            brain,
            template_t1,
            mm_to_voxel,
            brain.grid,
            f"{_GREEDY_ITERATION_OPTION} {smoothing_option}",
        )
        if warp.min_jacobian > 0:
            break
    # greedy returns NaN where the images contain no signal to match.
    return replace(warp, field=np.nan_to_num(warp.field))


def _compute_template_correlation(warped_t1: Volume, template: TissueTemplate) -> float:
    """Correlate with the template inside the brain; any image can be warped to its outline."""
    interior_mask = resample_volume(template.make_volume(template.depth), warped_t1.grid).values > 2
    template_t1 = resample_volume(template.make_volume(template.t1), warped_t1.grid)
    return compute_correlation(warped_t1.values[interior_mask], template_t1.values[interior_mask])


def _is_misoriented(brain: Volume, template_t1: Volume) -> bool:
    """Return whether `brain` matches the template better in another orientation."""
    foreground_mask = brain.values > 0.1
    return (
        bool(foreground_mask.any())
        and Pose.estimate(
            brain.with_values(brain.values * foreground_mask), template_t1
        ).misoriented
    )
