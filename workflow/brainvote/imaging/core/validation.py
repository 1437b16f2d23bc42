"""Input validation shared by TBSS and VBM: orientations, modality detection and image digests."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from brainvote.dataset.cohort import check_duplicate_scans
from brainvote.dataset.scan import Scan
from brainvote.imaging.core import mni
from brainvote.imaging.core.header import Orientation, check_orientations
from brainvote.imaging.core.volume import ImageFile, Volume, VoxelGrid, open_image
from brainvote.utils.disk_cache import load_or_compute
from brainvote.utils.errors import InputError
from brainvote.utils.hashing import compute_code_hash
from brainvote.utils.io import ArrayRecord
from brainvote.utils.typing import FloatArray, IntArray, StrArray

ScanFilesT = TypeVar("ScanFilesT", bound=Mapping[str, str])

MAX_BRAIN_VOLUME_ML = 3000
_INTENSITY_SAMPLE_COUNT = 200_000
# Values below this fraction of the 99th percentile are noise or interpolation ringing.
_BACKGROUND_FRACTION = 0.05
_MAX_FA = 1.25
_AUDIT_SAMPLE_COUNT = 4096
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class IntensityStatistics:
    """Histogram statistics that distinguish an FA map from a T1 scan of any intensity scale.

    Most of the brain is dark in an FA map, with a tail of bright tracts, and bright in a T1 scan.

    Attributes
    ----------
    percentile_99
        The 99th percentile of the positive values.
    tissue_volume_ml
        Volume of the voxels above the background.
    skewness
        Skewness of those voxels: at least 0.9 in real FA maps, and at most 0 in real
        skull-stripped T1 scans.
    """

    percentile_99: float
    tissue_volume_ml: float
    skewness: float

    @classmethod
    def from_volume(cls, volume: Volume) -> Self:
        """Estimate the statistics from a strided sample of the voxels of `volume`."""
        stride = volume.values.size // _INTENSITY_SAMPLE_COUNT | 1
        sample = volume.flat_values[::stride].astype(float)
        if not (sample > 0).any():
            return cls(0, 0, 0)
        percentile_99 = float(np.quantile(sample[sample > 0], 0.99))
        tissue = np.minimum(
            sample[sample > _BACKGROUND_FRACTION * percentile_99] / percentile_99, 1
        )
        skewness = np.mean((tissue - tissue.mean()) ** 3) / max(tissue.std(), 1e-6) ** 3
        tissue_volume_ml = len(tissue) * stride * volume.grid.voxel_volume_ml
        return cls(percentile_99, tissue_volume_ml, float(skewness))

    @property
    def is_fa_like(self) -> bool:
        """Whether the range, skewness and volume are those of a masked FA map."""
        return (
            self.percentile_99 <= _MAX_FA and self.skewness > 0.7 and not self._exceeds_brain_volume
        )

    @property
    def is_t1_like(self) -> bool:
        """Whether the skewness is that of a T1 scan, or the volume that of a whole head."""
        return self.skewness < 0.2 or self._exceeds_brain_volume

    @property
    def _exceeds_brain_volume(self) -> bool:
        return self.tissue_volume_ml > MAX_BRAIN_VOLUME_ML


def sample_voxel_indices(voxel_count: int) -> IntArray:
    """Return a fixed number of indices below `voxel_count`, which repeat if that is smaller.

    Multiples of the golden ratio spread evenly, and unlike a stride they alias with no grid.
    """
    return (np.arange(_AUDIT_SAMPLE_COUNT) * _GOLDEN_RATIO % 1 * voxel_count).astype(np.int64)


def sample_voxels(flat_values: FloatArray) -> FloatArray:
    """Return the voxels in `sample_voxel_indices`, with 0 for NaN and infinity."""
    sample = flat_values[sample_voxel_indices(len(flat_values))].astype(np.float32)
    return np.nan_to_num(sample, posinf=0, neginf=0)


@dataclass
class ValidatedScans:
    """The result of validating the input images of a cohort.

    Attributes
    ----------
    engine_version
        Version of the software that will process the scans.
    grid
        The common grid of the aligned images.
    samples
        For each scan whose values are valid, `sample_voxels` of each image, keyed by image name.
    brain_volumes_ml
        For each scan with diffusion maps, the volume in which FA is positive.
    files, digests
        For each scan, the path and the content digest of each image, keyed by image name.
    orientation_notes
        Warnings about headers without an orientation.
    """

    engine_version: str = ""
    grid: VoxelGrid = mni.MNI_GRID
    samples: dict[Scan, dict[str, FloatArray]] = field(default_factory=dict)
    brain_volumes_ml: dict[Scan, float] = field(default_factory=dict)
    files: dict[Scan, dict[str, str]] = field(default_factory=dict)
    digests: dict[Scan, dict[str, str]] = field(default_factory=dict)
    orientation_notes: list[str] = field(default_factory=list)

    def select_oriented_scans(
        self, config_key: str, files: Mapping[Scan, ScanFilesT], errors: list[str]
    ) -> dict[Scan, ScanFilesT]:
        """Apply `check_orientations` to the images of a cohort, and keep its notes.

        Parameters
        ----------
        config_key
            Names the images in messages.
        files
            The paths of each scan's files, by name.
        errors
            Error messages are appended to this list.

        Returns
        -------
        dict
            The entries of `files` without a rejected image, whose grid would give further errors.
        """
        paths = [Path(path) for scan_files in files.values() for path in scan_files.values()]
        result = check_orientations(_read_orientations(paths))
        errors += [f"`{config_key}`: {error}" for error in result.errors]
        self.orientation_notes += [f"`{config_key}`: {note}" for note in result.notes]
        return {
            scan: scan_files
            for scan, scan_files in files.items()
            if result.rejected_paths.isdisjoint(map(Path, scan_files.values()))
        }

    def list_input_paths(self) -> list[Path]:
        """Return the paths of all input files."""
        return [Path(path) for files in self.files.values() for path in files.values()]

    def check_duplicate_images(self, image_name: str) -> list[str]:
        """Return an error message for each `image_name` image that several scans share."""
        paths = {scan: files[image_name] for scan, files in self.files.items()}
        digests = {scan: self.digests[scan][image_name] for scan in paths}
        return check_duplicate_scans(digests, paths)


@dataclass(frozen=True)
class _OrientationRecord(ArrayRecord):
    paths: StrArray
    orientations: StrArray


def _read_orientations(paths: list[Path]) -> dict[Path, Orientation]:
    """Return the orientation of each readable image among `paths`, cached on disk."""

    def read_headers() -> _OrientationRecord:
        orientations = {}
        for path in paths:
            # The inspection of the scan reports an unreadable image.
            with suppress(InputError):
                orientations[str(path)] = open_image(path).orientation.value
        return _OrientationRecord(
            np.array(list(orientations), str), np.array(list(orientations.values()), str)
        )

    record = load_or_compute(_OrientationRecord, paths, compute_code_hash(__name__), read_headers)
    return dict(zip(map(Path, record.paths), map(Orientation, record.orientations), strict=True))


@dataclass(frozen=True)
class ImageInspection(ArrayRecord):
    """An image's `Volume.compute_digest`, as a 0-d array, and its `sample_voxels`."""

    digest: StrArray
    sample: FloatArray


def inspect_image(
    image: ImageFile, validator: Callable[[Volume], str | None] | None = None
) -> ImageInspection:
    """Validate a 3D image and return its inspection, cached on disk.

    Parameters
    ----------
    image
        The image to read. Non-finite values are treated as 0.
    validator
        Returns `None` for a valid volume, or else an error message to follow the image's path.
        Its name and the code of its module are part of the cache key.

    Raises
    ------
    InputError
        If `validator` returns a message.
    """

    def read_image() -> ImageInspection:
        volume = Volume.from_image(image).replace_nonfinite()
        if validator and (message := validator(volume)):
            raise InputError(f"{image.path} {message}")
        return ImageInspection(np.array(volume.compute_digest()), sample_voxels(volume.flat_values))

    cache_key = compute_code_hash(__name__) + (
        validator.__name__ + compute_code_hash(validator.__module__) if validator else ""
    )
    return load_or_compute(ImageInspection, image.files, cache_key, read_image)
