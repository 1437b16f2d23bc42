"""Tissue segmentation and bias field correction for the built-in VBM engine.

Expectation-maximization (EM) fits a partial-volume Gaussian mixture and a smooth multiplicative
bias field, using spatial priors from ICBM152. The tissues are grey matter (GM), white matter (WM)
and cerebrospinal fluid (CSF), always in that order.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import binary_fill_holes, distance_transform_edt
from scipy.special import expit

from brainvote.imaging.core import mni
from brainvote.imaging.core.resampling import Warp, resample_volume
from brainvote.imaging.core.smoothing import smooth_gaussian
from brainvote.imaging.core.volume import Volume, VoxelGrid
from brainvote.imaging.vbm.preprocessing import crop_volume, find_bounding_box
from brainvote.utils.io import ArrayRecord
from brainvote.utils.typing import FloatArray, IntArray

# Sharper priors would impose the template's sulci on every scan.
_PRIOR_FWHM_MM = 3
# Allows any tissue anywhere in the brain, such as an enlarged ventricle in the template's WM.
_PRIOR_FLOOR = 0.02
# Extent of the CSF prior beyond the brain surface, and the scale of its logistic falloff.
_CSF_MARGIN_MM, _CSF_FALLOFF_MM = 2.0, 1.0
_PRIOR_MARGIN_MM = 7

_MIN_BIAS_WAVELENGTH_MM = 80
# Weight of the bending energy relative to the log-likelihood, both integrated over mm³.
_BIAS_REGULARIZATION = 1e7

_PURE_GM, _PURE_WM, _PURE_CSF = np.eye(3)
_PARTIAL_VOLUME_FRACTIONS = (0.25, 0.5, 0.75)
# Mixing weight of each tissue boundary. The weights are fixed, because estimating them lets one
# tissue absorb the voxels of an adjacent one.
_TISSUE_BOUNDARIES = (
    (_PURE_GM, _PURE_WM, 0.6),
    (_PURE_GM, _PURE_CSF, 0.6),
    (_PURE_WM, _PURE_CSF, 0.2),
)
_PARTIAL_VOLUME_COMPONENTS = [
    (fraction * first + (1 - fraction) * second, weight / len(_PARTIAL_VOLUME_FRACTIONS))
    for first, second, weight in _TISSUE_BOUNDARIES
    for fraction in _PARTIAL_VOLUME_FRACTIONS
]
# Shape (brain_component_count, 3): the tissue fractions of each brain component.
_COMPONENT_TISSUE_FRACTIONS = np.array(
    [_PURE_GM, _PURE_WM, _PURE_CSF, *(fractions for fractions, _ in _PARTIAL_VOLUME_COMPONENTS)]
)
_BRAIN_COMPONENT_WEIGHTS = np.array(
    [1, 1, 1, *(weight for _, weight in _PARTIAL_VOLUME_COMPONENTS)]
)
_BRAIN_COMPONENT_COUNT = len(_COMPONENT_TISSUE_FRACTIONS)
_NONBRAIN_MEANS, _NONBRAIN_SDS = np.array([0.1, 0.5, 1.1]), np.array([0.08, 0.2, 0.4])
_MIN_COMPONENT_SD = 0.02
_MIN_PRIOR = 1e-6
# Below the median, because many voxels contain some tissue even in the ventricles.
_PURE_CSF_QUANTILE = 0.25

_SAMPLING_DISTANCE_MM = 3.0
_EM_ITERATION_COUNT = 20
_CHUNK_VOXEL_COUNT = 2**14
# Relative to WM. Brighter voxels are not brain, and clipping keeps their squares finite.
_MAX_RELATIVE_INTENSITY = 4
# Smaller fractions are set to 0, which speeds up smoothing and compression.
_MIN_TISSUE_FRACTION = 1e-3


@dataclass(frozen=True)
class TissueTemplate(ArrayRecord):
    """The T1 template and the tissue priors, as 3D arrays on a common grid.

    Attributes
    ----------
    affine : shape (4, 4)
        Affine from voxel indices to MNI coordinates in mm.
    t1
        Skull-stripped T1 image, scaled to a WM intensity of 1.
    depth
        Signed distance to the brain surface in mm, negative outside.
    gm_prior, wm_prior, csf_prior
        Prior probabilities of GM, WM and CSF. One minus their sum is the non-brain prior.
    """

    affine: FloatArray
    t1: FloatArray
    depth: FloatArray
    gm_prior: FloatArray
    wm_prior: FloatArray
    csf_prior: FloatArray

    @classmethod
    def from_icbm152(cls) -> Self:
        """Build the template from the ICBM152 T1 image and tissue maps."""
        t1, gm, wm = (
            resample_volume(image, mni.MNI_GRID).values
            for image in (
                mni.load_t1_template(),
                mni.load_tissue_map("gm"),
                mni.load_tissue_map("wm"),
            )
        )
        brain_mask = binary_fill_holes(t1 > 0)
        depth = np.where(
            brain_mask,
            distance_transform_edt(brain_mask) - 0.5,
            0.5 - distance_transform_edt(~brain_mask),
        )
        images = t1 / np.median(t1[wm > 0.9]), depth, *_compute_tissue_priors(gm, wm, depth)
        return cls(
            mni.MNI_GRID.affine, *(np.asfortranarray(values, np.float32) for values in images)
        )

    @property
    def grid(self) -> VoxelGrid:
        """The grid of all the arrays."""
        return VoxelGrid(self.t1.shape, self.affine)

    @property
    def priors(self) -> list[Volume]:
        """The prior of each tissue, in the order of `TISSUE_NAMES`."""
        return [self.make_volume(prior) for prior in (self.gm_prior, self.wm_prior, self.csf_prior)]

    def make_volume(self, values: NDArray[Any]) -> Volume:
        """Return `values` as a volume on the template's grid."""
        return Volume(values, self.affine)


@dataclass(frozen=True)
class BiasField:
    """A smooth multiplicative intensity field whose logarithm is a sum of cosines.

    Attributes
    ----------
    extent_mm : shape (3,)
        Size of the box on which the cosine basis is defined.
    coefficients : shape (x_basis_count, y_basis_count, z_basis_count)
        Coefficient of each separable basis function.
    """

    extent_mm: FloatArray
    coefficients: FloatArray

    @classmethod
    def create_uniform(cls, grid: VoxelGrid) -> Self:
        """Create a field that equals 1 everywhere on `grid`."""
        extent_mm = grid.spacing * grid.shape
        return cls(extent_mm, np.zeros((2 * extent_mm / _MIN_BIAS_WAVELENGTH_MM).astype(int) + 1))

    def evaluate(self, positions: list[FloatArray]) -> FloatArray:
        """Evaluate the field on a rectilinear grid.

        Parameters
        ----------
        positions : shapes (x_size,), (y_size,), (z_size,)
            Grid coordinates along each axis, in mm from the corner of the box.

        Returns
        -------
        FloatArray of shape (x_size, y_size, z_size)
            Gain at each voxel.
        """
        x_basis, y_basis, z_basis = (
            basis.astype(np.float32) for basis in self._compute_cosine_bases(positions)
        )
        planes = y_basis @ (self.coefficients.astype(np.float32).T @ x_basis.T)
        return np.exp(np.tensordot(z_basis, planes, 1)).T

    def apply_newton_step(
        self, positions: list[FloatArray], slope: FloatArray, curvature: FloatArray
    ) -> Self:
        """Return the field after one Newton step on the penalized log-likelihood.

        Parameters
        ----------
        positions
            Grid coordinates, as in `evaluate`.
        slope, curvature : shape (x_size, y_size, z_size)
            First and negated second derivative of the log-likelihood with respect to the log gain
            of each voxel.
        """
        bases = self._compute_cosine_bases(positions)
        basis_products = [np.einsum("ia,ib->iab", basis, basis) for basis in bases]
        coefficient_count = self.coefficients.size
        gradient = np.einsum("ijk,ia,jb,kc->abc", slope, *bases, optimize=True).ravel()
        hessian = np.einsum("ijk,iad,jbe,kcf->abcdef", curvature, *basis_products, optimize=True)
        wave_vectors = np.indices(self.coefficients.shape).reshape(3, -1).T * np.pi / self.extent_mm
        bending_penalty = (
            _BIAS_REGULARIZATION * self.extent_mm.prod() / 8 * (wave_vectors**2).sum(axis=1) ** 2
        )
        step = np.zeros(coefficient_count)
        # The constant term stays 0, because the tissue means model the global intensity.
        step[1:] = np.linalg.solve(
            (hessian.reshape(coefficient_count, coefficient_count) + np.diag(bending_penalty))[
                1:, 1:
            ],
            (gradient - bending_penalty * self.coefficients.ravel())[1:],
        )
        return type(self)(self.extent_mm, self.coefficients + step.reshape(self.coefficients.shape))

    def _compute_cosine_bases(self, positions: list[FloatArray]) -> list[FloatArray]:
        """Compute the basis of each axis, of shape (position_count, basis_count)."""
        return [
            np.cos(np.pi * np.outer(np.clip(coordinates / extent, 0, 1), np.arange(basis_count)))
            for coordinates, extent, basis_count in zip(
                positions, self.extent_mm, self.coefficients.shape, strict=True
            )
        ]


@dataclass(frozen=True)
class TissueMixture:
    """A Gaussian mixture model of T1 intensities with partial-volume components.

    The brain components are the three pure tissues and their pairwise mixtures. They share one
    variance, and the tissue means determine their means. Three unconstrained components model
    non-brain voxels. Intensities are scaled so that WM is close to 1.

    Attributes
    ----------
    means, sds, weights : shape (component_count,)
        Mean, standard deviation and mixing weight of each component, brain components first.
    is_skull_stripped
        Whether the modelled scan is skull-stripped.
    """

    means: FloatArray
    sds: FloatArray
    weights: FloatArray
    is_skull_stripped: bool

    @classmethod
    def initialize(cls, is_skull_stripped: bool) -> Self:
        """Create the starting model for EM, with typical T1 contrast."""
        nonbrain_parameters = _NONBRAIN_MEANS, _NONBRAIN_SDS, np.full(3, 1 / 3)
        return cls._from_parameters(
            np.array([0.7, 1, 0.25]), 0.1, *nonbrain_parameters, is_skull_stripped
        )

    @classmethod
    def _from_parameters(
        cls,
        tissue_means: FloatArray,
        brain_sd: float,
        nonbrain_means: FloatArray,
        nonbrain_sds: FloatArray,
        nonbrain_weights: FloatArray,
        is_skull_stripped: bool,
    ) -> Self:
        """Expand the free parameters to one value for each component."""
        # In a skull-stripped scan, narrow non-brain components would fit the brain surface.
        nonbrain_sds = np.maximum(
            nonbrain_sds, _NONBRAIN_SDS[-1] if is_skull_stripped else _MIN_COMPONENT_SD
        )
        return cls(
            np.r_[_COMPONENT_TISSUE_FRACTIONS @ tissue_means, nonbrain_means],
            np.r_[np.full(_BRAIN_COMPONENT_COUNT, max(brain_sd, _MIN_COMPONENT_SD)), nonbrain_sds],
            np.r_[_BRAIN_COMPONENT_WEIGHTS, nonbrain_weights],
            is_skull_stripped,
        )

    @property
    def white_matter_mean(self) -> float:
        """The mean intensity of pure WM."""
        return float(self.means[1])

    def compute_posteriors(self, intensities: FloatArray, priors: FloatArray) -> FloatArray:
        """Compute the posterior probability of each component (the E-step).

        Parameters
        ----------
        intensities : shape (voxel_count,)
            Bias-corrected intensities.
        priors : shape (3, voxel_count)
            Prior probability of each tissue.

        Returns
        -------
        FloatArray of shape (component_count, voxel_count)
            Each column sums to 1.
        """
        nonbrain_prior = 1 - priors.sum(axis=0)
        log_priors = np.log(np.maximum(np.vstack([priors, nonbrain_prior]), _MIN_PRIOR))
        # The prior of a partial-volume component is the weighted geometric mean of its two tissue
        # priors, so it is high only where both are.
        prior_exponents = np.zeros((len(self.means), 4))
        prior_exponents[:_BRAIN_COMPONENT_COUNT, :3] = _COMPONENT_TISSUE_FRACTIONS
        prior_exponents[_BRAIN_COMPONENT_COUNT:, 3] = 1
        precisions = self.sds**-2
        constants = np.log(self.weights / self.sds) - precisions * self.means**2 / 2
        coefficients = np.c_[prior_exponents, -precisions / 2, precisions * self.means, constants]
        terms = np.vstack([log_priors, intensities**2, intensities, np.ones_like(intensities)])
        log_joint = coefficients.astype(np.float32) @ terms
        log_joint -= log_joint.max(axis=0)
        # The lower bound avoids subnormal numbers, which are slow.
        joint = np.exp(np.maximum(log_joint, -40, out=log_joint), out=log_joint)
        return joint / joint.sum(axis=0)

    def compute_tissue_fractions(self, intensities: FloatArray, priors: FloatArray) -> FloatArray:
        """Compute the expected volume fraction of each tissue in each voxel.

        Parameters
        ----------
        intensities : shape (voxel_count,)
            Bias-corrected intensities.
        priors : shape (3, voxel_count)
            Prior probability of each tissue.

        Returns
        -------
        FloatArray of shape (3, voxel_count)
            Fractions of GM, WM and CSF.
        """
        return (
            _COMPONENT_TISSUE_FRACTIONS.T.astype(np.float32)
            @ self.compute_posteriors(intensities, priors)[:_BRAIN_COMPONENT_COUNT]
        )

    def update_parameters(
        self, intensities: FloatArray, priors: FloatArray, posteriors: FloatArray
    ) -> Self:
        """Return the mixture with re-estimated parameters (the M-step).

        Parameters
        ----------
        intensities : shape (voxel_count,)
            Bias-corrected intensities.
        priors : shape (3, voxel_count)
            Prior probability of each tissue.
        posteriors : shape (component_count, voxel_count)
            Result of `compute_posteriors`.
        """
        intensity_powers = intensities[:, None].astype(np.float64) ** np.arange(3)
        # One pseudo-observation from the current fit keeps an empty component defined.
        counts, sums, square_sums = (posteriors @ intensity_powers).T + np.array(
            [np.ones_like(self.means), self.means, self.means**2 + self.sds**2]
        )
        tissue_means = np.linalg.solve(
            _COMPONENT_TISSUE_FRACTIONS.T
            * counts[:_BRAIN_COMPONENT_COUNT]
            @ _COMPONENT_TISSUE_FRACTIONS,
            _COMPONENT_TISSUE_FRACTIONS.T @ sums[:_BRAIN_COMPONENT_COUNT],
        )
        # Sulci contain little pure CSF and would bias its mean towards the GM mean.
        ventricle_mask = (priors[2] > 0.6) & (priors.sum(axis=0) > 0.9999)
        if ventricle_mask.any():
            tissue_means[2] = np.quantile(intensities[ventricle_mask], _PURE_CSF_QUANTILE)
        means = np.r_[
            _COMPONENT_TISSUE_FRACTIONS @ tissue_means, (sums / counts)[_BRAIN_COMPONENT_COUNT:]
        ]
        squared_errors = square_sums - 2 * means * sums + means**2 * counts
        return self._from_parameters(
            tissue_means,
            np.sqrt(
                squared_errors[:_BRAIN_COMPONENT_COUNT].sum()
                / counts[:_BRAIN_COMPONENT_COUNT].sum()
            ),
            means[_BRAIN_COMPONENT_COUNT:],
            np.sqrt(squared_errors / counts)[_BRAIN_COMPONENT_COUNT:],
            counts[_BRAIN_COMPONENT_COUNT:] / counts[_BRAIN_COMPONENT_COUNT:].sum(),
            self.is_skull_stripped,
        )

    def compute_gain_derivatives(
        self, intensities: FloatArray, posteriors: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Differentiate the log-likelihood with respect to the log gain of each voxel.

        Only GM and WM components contribute: the others are too dark or too variable to constrain
        the gain.

        Parameters
        ----------
        intensities : shape (voxel_count,)
            Bias-corrected intensities.
        posteriors : shape (component_count, voxel_count)
            Result of `compute_posteriors`.

        Returns
        -------
        slope, curvature : shape (voxel_count,)
            First derivative, and an approximation of the negated second derivative.
        """
        gm_wm_components = np.flatnonzero(_COMPONENT_TISSUE_FRACTIONS[:, 2] == 0)
        means, precision = self.means[gm_wm_components], self.sds[0] ** -2
        weighted_means, curvature = (
            precision * np.array([means, means**2]) @ posteriors[gm_wm_components]
        )
        return weighted_means * intensities - curvature, curvature


@dataclass(frozen=True)
class Segmentation:
    """The result of `segment_tissues`, on the grid of the scan.

    Attributes
    ----------
    corrected_t1
        Bias-corrected scan, scaled to a WM intensity of 1.
    tissue_maps
        Volume fraction of each tissue, in the order of `TISSUE_NAMES`.
    """

    corrected_t1: Volume
    tissue_maps: list[Volume]


def segment_tissues(
    scan: Volume, template: TissueTemplate, to_template: Warp, is_skull_stripped: bool
) -> Segmentation:
    """Segment a scan into GM, WM and CSF, and correct its bias field.

    Parameters
    ----------
    scan
        T1 scan with its background at 0.
    template
        Provides the tissue priors.
    to_template
        Warp that samples the template at the voxels of `scan`.
    is_skull_stripped
        Whether `scan` is skull-stripped, in which case voxels at 0 are not classified.
    """
    strides = np.maximum(np.round(_SAMPLING_DISTANCE_MM / scan.grid.spacing), 1).astype(int)
    subsampled = crop_volume(scan, [slice(0, None, stride) for stride in strides])
    box = find_bounding_box(
        to_template.resample(template.make_volume(template.csf_prior), subsampled.grid), margin=1
    )
    # Subsampling without interpolation preserves the noise and sharpness of the scan.
    sample = crop_volume(subsampled, box)
    priors = [to_template.resample(prior, sample.grid) for prior in template.priors]
    mixture, bias, intensity_scale = _fit_mixture_and_bias(
        sample, np.array([prior.values for prior in priors]), is_skull_stripped
    )

    positions = [
        (np.arange(size) - (axis_slice.start - 0.5) * stride) * spacing
        for size, axis_slice, stride, spacing in zip(
            scan.grid.shape, box, strides, scan.grid.spacing, strict=True
        )
    ]
    corrected = scan.with_values(scan.values / bias.evaluate(positions))
    corrected.values[...] /= intensity_scale
    candidate_mask = np.zeros(scan.grid.shape, bool, order="F")
    brain_box = tuple(
        slice(axis_slice.start * stride, axis_slice.stop * stride)
        for axis_slice, stride in zip(box, strides, strict=True)
    )
    candidate_mask[brain_box] = scan.values[brain_box] > 0 if is_skull_stripped else True
    tissue_maps = _classify_voxels(
        corrected, np.flatnonzero(candidate_mask.T).astype(np.int32), priors, mixture
    )
    corrected.values[...] /= max(mixture.white_matter_mean, 0.1)
    return Segmentation(corrected, tissue_maps)


def _compute_tissue_priors(gm: FloatArray, wm: FloatArray, depth: FloatArray) -> list[FloatArray]:
    """Compute smoothed and normalized GM, WM and CSF priors."""
    gm, wm = (smooth_gaussian(prior, mni.MNI_GRID, _PRIOR_FWHM_MM) for prior in (gm, wm))
    nonbrain = expit(-(depth + _CSF_MARGIN_MM) / _CSF_FALLOFF_MM)
    csf = np.maximum(1 - nonbrain - gm - wm, 0)
    floor = _PRIOR_FLOOR * expit(depth + 1)
    total = gm + wm + csf + 3 * floor + nonbrain
    return [(prior + floor) / total * (depth > -_PRIOR_MARGIN_MM) for prior in (gm, wm, csf)]


def _fit_mixture_and_bias(
    sample: Volume, priors: FloatArray, is_skull_stripped: bool
) -> tuple[TissueMixture, BiasField, float]:
    """Fit both models by EM, and return them with the divisor applied to the intensities."""
    mixture, bias = (
        TissueMixture.initialize(is_skull_stripped),
        BiasField.create_uniform(sample.grid),
    )
    fit_mask = (sample.values > 0) & (priors[2] > 0)
    values, priors = sample.values[fit_mask], np.ascontiguousarray(priors[:, fit_mask])
    if not (wm_mask := priors[1] > 0.6).any():
        return mixture, bias, 1.0
    # Above the median, since enlarged ventricles may occupy much of the template's WM.
    intensity_scale = float(np.quantile(values[wm_mask], 0.6))
    positions = _compute_voxel_centers(sample.grid)
    derivatives = np.zeros((2, *fit_mask.shape))
    for _ in range(_EM_ITERATION_COUNT):
        intensities = np.minimum(
            values / intensity_scale / bias.evaluate(positions)[fit_mask], _MAX_RELATIVE_INTENSITY
        )
        posteriors = mixture.compute_posteriors(intensities, priors)
        mixture = mixture.update_parameters(intensities, priors, posteriors)
        derivatives[:, fit_mask] = mixture.compute_gain_derivatives(intensities, posteriors)
        bias = bias.apply_newton_step(positions, *derivatives * sample.grid.spacing.prod())
    return mixture, bias, intensity_scale


def _compute_voxel_centers(grid: VoxelGrid) -> list[FloatArray]:
    """Compute the voxel center coordinates along each axis, in mm from the grid's corner."""
    return [
        (np.arange(size) + 0.5) * spacing
        for size, spacing in zip(grid.shape, grid.spacing, strict=True)
    ]


def _classify_voxels(
    scan: Volume, voxel_indices: IntArray, priors: list[Volume], mixture: TissueMixture
) -> list[Volume]:
    """Compute the tissue maps at the flat `voxel_indices` of `scan`.

    The priors are smooth, so interpolating the subsampled `priors` is as accurate as warping them
    at full resolution, and faster.
    """
    tissue_maps = [
        scan.with_values(np.zeros(scan.grid.shape, np.float32, order="F")) for _ in priors
    ]
    # The last planes of the scan may lie beyond the last sampled plane.
    gm_prior, wm_prior, csf_prior = (
        prior.with_values(np.pad(prior.values, (0, 1), "edge")) for prior in priors
    )
    to_priors = Warp.from_grids(scan.grid, csf_prior.grid)
    for chunk in np.split(
        voxel_indices, range(_CHUNK_VOXEL_COUNT, len(voxel_indices), _CHUNK_VOXEL_COUNT)
    ):
        csf_values = to_priors.sample(csf_prior, scan.grid, chunk)
        brain_indices = chunk[csf_values > 0]
        prior_values = [
            *(to_priors.sample(prior, scan.grid, brain_indices) for prior in (gm_prior, wm_prior)),
            csf_values[csf_values > 0],
        ]
        fractions = mixture.compute_tissue_fractions(
            np.minimum(scan.flat_values[brain_indices], _MAX_RELATIVE_INTENSITY),
            np.array(prior_values),
        )
        for tissue_map, values in zip(tissue_maps, fractions, strict=True):
            tissue_map.flat_values[brain_indices] = np.minimum(values, 1) * (
                values > _MIN_TISSUE_FRACTION
            )
    return tissue_maps
