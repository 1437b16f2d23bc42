"""Quality control shared by TBSS and VBM: per-scan metrics, failure criteria and thumbnails."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any, ClassVar

import numpy as np
from nibabel import affines
from numpy.typing import NDArray
from PIL import Image

from brainvote.imaging.core.volume import Volume
from brainvote.utils.io import ArrayRecord
from brainvote.utils.typing import BoolArray, FloatArray, IntArray, StrArray

# Orange and sky blue, in RGB.
_CONTOUR_COLORS = ((255, 150, 0), (60, 200, 255))


@dataclass(frozen=True)
class QualityMetrics(ArrayRecord):
    """Quality metrics of a cohort. Subclasses add the metrics and failure criteria of a stage.

    Attributes
    ----------
    STAGE
        The config section of the stage.
    MAX_FIT_BELOW_MEDIAN
        A scan fails if its `fit` is more than this below the cohort's median.
    ids, visits : shape (scan_count,)
        Subject ID and visit of each scan.
    fit : shape (scan_count,)
        Correlation with the template.
    min_jacobian : shape (scan_count,)
        Minimum Jacobian determinant of the warp; NaN if the engine reports none.
    misoriented : shape (scan_count,)
        See `Pose.misoriented`.
    thumbnails : shape (scan_count,)
        JPEG-encoded thumbnails.
    """

    STAGE: ClassVar[str]
    MAX_FIT_BELOW_MEDIAN: ClassVar[float]

    ids: StrArray
    visits: StrArray
    fit: FloatArray
    min_jacobian: FloatArray
    misoriented: BoolArray
    thumbnails: NDArray[np.bytes_]

    @property
    def scan_names(self) -> list[str]:
        """The name of each scan: `id/visit`, or `id` if it has no visit."""
        return ["/".join(filter(None, pair)) for pair in zip(self.ids, self.visits, strict=True)]

    @property
    def indices_by_ascending_fit(self) -> list[int]:
        """The scan indices, from the lowest `fit` to the highest."""
        return np.argsort(self.fit, kind="stable").tolist()

    def get_measurements(self) -> dict[str, NDArray[Any]]:
        """Return the numeric columns of `quality.tsv`, each of shape (scan_count,)."""
        return {"fit": self.fit, "least_jacobian": self.min_jacobian}

    def list_qc_failures(self, limits: Mapping[str, float]) -> list[list[str]]:
        """Apply the failure criteria to every scan.

        Parameters
        ----------
        limits
            Thresholds from the config section of the stage, such as `min_fit`.

        Returns
        -------
        list of list of str
            For each scan, one phrase per failed criterion, to follow the scan's name or "It".
        """
        median_fit, min_fit = float(np.median(self.fit)), limits.get("min_fit", -1)
        failures = []
        for index, fit in enumerate(self.fit):
            criteria = {
                "fits better in another orientation than its header's": self.misoriented[index],
                "has a warp that folds": self.min_jacobian[index] <= 0,
                f"has a fit of {fit:.2f}, below `{self.STAGE}.min_fit`": not fit >= min_fit,
                f"has a fit of {fit:.2f}, where the cohort's median is {median_fit:.2f}": (
                    min_fit <= fit < median_fit - self.MAX_FIT_BELOW_MEDIAN
                ),
            }
            failures.append([message for message, failed in criteria.items() if failed])
        return failures

    def describe_failed_scans(
        self, limits: Mapping[str, float], accepted: Collection[str] = ()
    ) -> dict[int, str]:
        """Describe the failures of each scan that fails quality control.

        Parameters
        ----------
        limits
            As in `list_qc_failures`.
        accepted
            Names of scans to omit, because the user has accepted them.

        Returns
        -------
        dict
            The description of each failed scan by scan index, in ascending order of `fit`.
        """
        failures, names = self.list_qc_failures(limits), self.scan_names
        return {
            index: "; it ".join(failures[index])
            for index in self.indices_by_ascending_fit
            if failures[index] and names[index] not in accepted
        }


def find_center_voxel(volume: Volume) -> IntArray:
    """Return the voxel at the centroid of `volume`, or the grid's centre if none is positive."""
    if not (volume.values > 0).any():
        return np.array(volume.values.shape) // 2
    return (
        affines.apply_affine(np.linalg.inv(volume.affine), volume.compute_centroid())
        .round()
        .astype(int)
    )


def extract_orthogonal_slices(volume: Volume, voxel: IntArray, pixel_mm: float = 2) -> FloatArray:
    """Extract the axial, coronal and sagittal slices through a voxel, side by side.

    Parameters
    ----------
    volume
        An image in LAS order.
    voxel : shape (3,)
        The voxel at which the slices intersect.
    pixel_mm
        Pixel size of the result, in mm.

    Returns
    -------
    FloatArray of shape (height, width)
        Row 0 is the bottom of the image, and the subject's left is on the left.
    """
    x, y, z = (
        np.arange(0, size - 1e-3, pixel_mm / spacing).astype(int)
        for size, spacing in zip(volume.values.shape, volume.grid.spacing, strict=True)
    )
    slices = [
        volume.values[x[::-1], y[:, None], voxel[2]],
        volume.values[x[::-1], voxel[1], z[:, None]],
        volume.values[voxel[0], y, z[:, None]],
    ]
    height = max(map(len, slices))
    paddings = [height - len(image) for image in slices]
    padded_slices = [
        np.pad(image, ((padding // 2, padding - padding // 2), (0, 0)))
        for image, padding in zip(slices, paddings, strict=True)
    ]
    return np.hstack(padded_slices).astype(np.float32)


def scale_slice_image(image: FloatArray) -> FloatArray:
    """Upsample the 2D `image` bilinearly to twice its height and width."""
    height, width = image.shape
    return np.array(
        Image.fromarray(image).resize((2 * width, 2 * height), Image.Resampling.BILINEAR)
    )


def render_contour_jpeg(image: FloatArray, max_value: float, regions: Sequence[BoolArray]) -> bytes:
    """Encode a greyscale image as a JPEG, with the contours of regions overlaid.

    Parameters
    ----------
    image : shape (height, width)
        Row 0 is the bottom of the image.
    max_value
        The value that is rendered as white.
    regions
        Up to two masks of shape (height, width), outlined in orange and in blue.
    """
    intensities = (np.clip(image / max(max_value, 1e-30), 0, 1) * 255).astype(np.uint8)
    pixels = np.repeat(intensities[..., None], 3, axis=2)
    for mask, color in zip(regions, _CONTOUR_COLORS, strict=False):
        contour = np.diff(mask, axis=0, prepend=False) | np.diff(mask, axis=1, prepend=False)
        pixels[contour] = 0.3 * pixels[contour] + 0.7 * np.array(color)
    buffer = BytesIO()
    Image.fromarray(pixels[::-1]).save(buffer, "JPEG", quality=65, subsampling=0)
    return buffer.getvalue()
