"""Initial alignment of a masked brain to a template, and detection of orientation errors."""

from dataclasses import dataclass
from itertools import permutations, product
from typing import Self

import numpy as np
from nibabel import affines, eulerangles
from scipy.ndimage import gaussian_filter, map_coordinates

from brainvote.imaging.core.resampling import compute_bounding_grid, resample_antialiased
from brainvote.imaging.core.volume import Volume, compute_correlation
from brainvote.utils.typing import FloatArray

_POSE_SPACING_MM = 4.0
_POSE_SAMPLE_COUNT = 3000
_PITCH_ROTATIONS = [eulerangles.euler2mat(x=np.radians(angle)) for angle in range(-40, 41, 10)]
_SIGNED_PERMUTATIONS = (
    np.eye(3)[list(order)] * signs
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3))
)
# Index 0 is the identity, which is the orientation in the header. Reflections are excluded,
# because a brain is too symmetric for them to be detected.
_AXIS_ROTATIONS = [matrix for matrix in _SIGNED_PERMUTATIONS if np.linalg.det(matrix) > 0]
# On real scans, the correct orientation exceeds every other by at least 0.12 in correlation.
_MISORIENTATION_MARGIN = 0.05


@dataclass(frozen=True)
class Pose:
    """The approximate position, scale and pitch of a brain relative to a template.

    Attributes
    ----------
    template_to_scan : shape (4, 4)
        Affine from template coordinates in mm to scan voxels.
    misoriented
        Whether another orientation matches the template clearly better than the header's. This
        needs its own test, because a deformable warp can fit even a brain flipped front to back.
    """

    template_to_scan: FloatArray
    misoriented: bool

    @classmethod
    def estimate(cls, scan: Volume, template: Volume) -> Self:
        """Estimate the pose by a grid search over axis rotations and pitch angles.

        Parameters
        ----------
        scan, template
            Images of similar contrast that are 0 outside the brain.
        """
        # The centroids are matched below, so the origin in the header is irrelevant.
        zero_origin_scan = scan.reset_origin()
        fixed, fixed_points = _resample_for_pose_search(template)
        moving, moving_points = _resample_for_pose_search(zero_origin_scan)
        sample_points = fixed_points[:: max(1, len(fixed_points) // _POSE_SAMPLE_COUNT)]
        fixed_values = _sample_points(fixed, sample_points)
        # After whitening, the brains differ only by a rotation, whatever their size and shape.
        whitened_points = affines.apply_affine(
            np.linalg.inv(_compute_inverse_whitening(fixed_points)), sample_points
        )
        whitened_to_moving = _compute_inverse_whitening(moving_points)
        correlations = np.zeros((len(_AXIS_ROTATIONS), len(_PITCH_ROTATIONS)))
        for rotation_index, pitch_index in np.ndindex(correlations.shape):
            rotation = _AXIS_ROTATIONS[rotation_index] @ _PITCH_ROTATIONS[pitch_index]
            rotated_points = affines.apply_affine(whitened_to_moving, whitened_points @ rotation.T)
            correlations[rotation_index, pitch_index] = compute_correlation(
                fixed_values, _sample_points(moving, rotated_points)
            )

        # The scale is isotropic, so that a truncated brain is not stretched to fit.
        linear = _PITCH_ROTATIONS[correlations[0].argmax()] * np.cbrt(
            np.linalg.det(whitened_to_moving)
            / np.linalg.det(_compute_inverse_whitening(fixed_points))
        )
        fixed_to_moving = affines.from_matvec(
            linear, whitened_to_moving[:3, 3] - linear @ fixed_points.mean(axis=0)
        )
        misoriented = bool(correlations[1:].max() > correlations[0].max() + _MISORIENTATION_MARGIN)
        return cls(np.linalg.inv(zero_origin_scan.affine) @ fixed_to_moving, misoriented)


def _resample_for_pose_search(volume: Volume) -> tuple[Volume, FloatArray]:
    """Return a coarse smoothed image, and the coordinates in mm of its brain voxels."""
    grid = compute_bounding_grid(volume, _POSE_SPACING_MM, margin=2 * _POSE_SPACING_MM)
    coverage = resample_antialiased(volume.with_values(volume.values > 0), grid).values
    smoothed = gaussian_filter(resample_antialiased(volume, grid).values, 1)
    # Normalised convolution: dividing by the smoothed coverage keeps the brain's edge bright.
    normalized = Volume(smoothed / np.maximum(gaussian_filter(coverage, 1), 0.1), grid.affine)
    brain_voxels = np.argwhere(coverage >= coverage.max() / 2)
    return normalized, affines.apply_affine(grid.affine, brain_voxels)


def _compute_inverse_whitening(points: FloatArray) -> FloatArray:
    """Return the affine that gives whitened points the mean and covariance of `points`."""
    variances, axes = np.linalg.eigh(np.cov(points.T, bias=True) + np.eye(3))
    return affines.from_matvec(axes * np.sqrt(variances) @ axes.T, points.mean(axis=0))


def _sample_points(volume: Volume, points: FloatArray) -> FloatArray:
    """Interpolate `volume` linearly at `points`, in mm."""
    voxels = affines.apply_affine(np.linalg.inv(volume.affine), points)
    return map_coordinates(volume.values, voxels.T, order=1)
