"""The mean FA, common mask and quality metrics of a cohort, computed in one pass over its scans."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from brainvote.imaging.core.volume import Volume, compute_correlation
from brainvote.imaging.quality_control import (
    QualityMetrics,
    extract_orthogonal_slices,
    find_center_voxel,
    render_contour_jpeg,
    scale_slice_image,
)
from brainvote.utils.typing import FloatArray, IntArray

# In noisy scans, much of the cortex exceeds the conventional threshold of 0.2.
WHITE_MATTER_FA_THRESHOLD = 0.3
# Gives a correlation to two decimals. Storing every voxel would take 29 MB per scan.
_CORRELATION_SAMPLE_COUNT = 100_000


class FaAccumulator:
    """Streaming statistics of FA maps, which loads one at a time and keeps under 1 MB of each.

    Parameters
    ----------
    scans
        At least one aligned FA map, all on one grid. A scan covers the voxels where it is positive.
    """

    def __init__(self, scans: Iterable[Volume]) -> None:
        self._compressed_masks: list[bytes] = []
        self._sampled_values: list[FloatArray] = []
        self._slice_images: list[FloatArray] = []
        for scan in scans:
            values = scan.flat_values
            if not self._compressed_masks:
                self._first_scan, self._center_voxel = scan, find_center_voxel(scan)
                self._voxel_sums = np.zeros(len(values))
                self._coverage_counts = np.zeros(len(values), np.uint16)
                self._sample_indices = np.sort(
                    np.random.default_rng(0).integers(len(values), size=_CORRELATION_SAMPLE_COUNT)
                )
            mask = values > 0
            self._voxel_sums += values
            self._coverage_counts += mask
            self._compressed_masks.append(isal_zlib.compress(np.packbits(mask)))
            self._sampled_values.append(values[self._sample_indices])
            self._slice_images.append(extract_orthogonal_slices(scan, self._center_voxel))

    def compute_common_mask(self) -> Volume:
        """Compute the mask of the voxels that every scan covers."""
        return self._to_volume(self._coverage_counts == len(self._compressed_masks))

    def compute_mean(self) -> Volume:
        """Compute the mean FA inside the common mask, with 0 outside it."""
        return self._to_volume(
            self._voxel_sums / len(self._compressed_masks) * self.compute_common_mask().flat_values
        )

    def compute_majority_mean(self) -> Volume:
        """Compute the mean over the scans that cover each voxel; 0 unless more than half do."""
        has_majority = 2 * self._coverage_counts.astype(np.int32) > len(self._compressed_masks)
        return self._to_volume(
            has_majority * self._voxel_sums / np.maximum(self._coverage_counts, 1)
        )

    def compute_correlations(self, reference: Volume) -> FloatArray:
        """Correlate each scan with `reference`, over a sample of the latter's positive voxels.

        Returns
        -------
        FloatArray of shape (scan_count,)
        """
        reference_values = reference.flat_values[self._sample_indices]
        in_brain = reference_values > 0
        return np.array(
            [
                compute_correlation(values[in_brain], reference_values[in_brain])
                for values in self._sampled_values
            ]
        )

    def compute_coverage_losses(self) -> tuple[IntArray, FloatArray]:
        """Measure how much of the majority mean each scan does not cover.

        Returns
        -------
        missing_voxel_counts : shape (scan_count,)
            Number of positive voxels of the majority mean that the scan does not cover.
        missing_white_matter_fractions : shape (scan_count,)
            Fraction of the voxels above `WHITE_MATTER_FA_THRESHOLD` that it does not cover.
        """
        mean_fa = self.compute_majority_mean().flat_values
        is_white_matter = mean_fa > WHITE_MATTER_FA_THRESHOLD
        regions = np.packbits([mean_fa > 0, is_white_matter], axis=1)
        missing_counts = [
            np.bitwise_count(regions & ~np.frombuffer(isal_zlib.decompress(mask), np.uint8)).sum(1)
            for mask in self._compressed_masks
        ]
        voxel_counts, white_matter_counts = np.transpose(missing_counts)
        return voxel_counts, white_matter_counts / max(np.count_nonzero(is_white_matter), 1)

    def render_thumbnails(self, reference: Volume) -> list[bytes]:
        """Render three slices of each scan as a JPEG, with the tracts of `reference` outlined."""
        regions = [
            scale_slice_image(extract_orthogonal_slices(reference, self._center_voxel))
            > 0.35 * reference.values.max()
        ]
        return [
            render_contour_jpeg(scale_slice_image(image), 0.8, regions)
            for image in self._slice_images
        ]

    def _to_volume(self, flat_values: FloatArray) -> Volume:
        """Reshape Fortran-order values to the grid of the scans."""
        shape = self._first_scan.values.shape
        return self._first_scan.with_values(flat_values.reshape(shape, order="F"))


@dataclass(frozen=True)
class TbssQualityMetrics(QualityMetrics):
    """Quality metrics of diffusion scans, including what each removes from the common mask.

    Attributes
    ----------
    lost_voxels, lost_white_matter : shape (scan_count,)
        The count and the fraction from `FaAccumulator.compute_coverage_losses`.
    """

    STAGE = "tbss"
    # Valid scans from six scanners, one with severe atrophy, were within 0.12 of their median.
    MAX_FIT_BELOW_MEDIAN = 0.15

    lost_voxels: IntArray
    lost_white_matter: FloatArray

    def get_measurements(self) -> dict[str, NDArray[Any]]:
        """Add the coverage losses to the columns of the base class."""
        return super().get_measurements() | {
            "lost_voxels": self.lost_voxels,
            "lost_white_matter": self.lost_white_matter,
        }

    def list_qc_failures(self, limits: Mapping[str, float]) -> list[list[str]]:
        """Also fail each scan whose `lost_white_matter` exceeds `limits["max_loss"]`."""
        failures = super().list_qc_failures(limits)
        for scan_failures, voxel_count, fraction in zip(
            failures, self.lost_voxels, self.lost_white_matter, strict=True
        ):
            if fraction > limits["max_loss"]:
                scan_failures.append(
                    f"lacks {voxel_count:,} voxels that most scans cover, including {fraction:.1%} "
                    f"of the white matter (`tbss.max_loss` is {limits['max_loss']:g})"
                )
        return failures
