"""Voxel grids, in-memory volumes, and image I/O that streams one volume at a time.

NIfTI, Analyze and MGH images are read, and `.nii.gz` images are written. LAS order means that the
axes increase towards left, anterior and superior, as in FSL's templates.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Self

import nibabel
import numpy as np
from isal import igzip, isal_zlib
from nibabel import affines, orientations
from nibabel.filebasedimages import ImageFileError
from numpy.typing import NDArray

from brainvote.imaging.core.header import (
    Orientation,
    check_orientations,
    get_affine_in_mm,
    get_data_offset,
    read_orientation,
)
from brainvote.utils.errors import InputError
from brainvote.utils.io import list_image_files, write_atomically
from brainvote.utils.typing import BoolArray, FloatArray, IntArray

MAX_VOXEL_COUNT = 512**3
# Far above the rounding error of a float32 affine, and far below any real shift.
_GRID_TOLERANCE_MM = 0.01
_MASK_TOLERANCE = 1e-3
_READ_CHUNK_BYTES = 2**18
_DATA_READ_ERRORS: Any = (OSError, EOFError, isal_zlib.error)
_GZIP_SUFFIXES = (".gz", ".mgz")
_HEADER_SIGNATURE = b"brainvote"


@dataclass(frozen=True)
class VoxelGrid:
    """The geometry of a 3D image.

    Attributes
    ----------
    shape
        Number of voxels along each axis.
    affine : shape (4, 4)
        Affine from voxel coordinates to world coordinates in mm.
    """

    shape: tuple[int, ...]
    affine: FloatArray

    @property
    def spacing(self) -> FloatArray:
        """The voxel size along each axis, in mm."""
        return affines.voxel_sizes(self.affine)

    @property
    def voxel_volume_ml(self) -> float:
        """The volume of one voxel, in ml."""
        return float(abs(np.linalg.det(self.affine[:3, :3]))) / 1000

    def __str__(self) -> str:
        spacing = "×".join(f"{size:.3g}" for size in self.spacing)
        return f"{'×'.join(map(str, self.shape))} voxels of {spacing} mm"

    def to_coarse_grid(self) -> "VoxelGrid":
        """Subsample the grid to at most 64 voxels per axis, for approximate checks."""
        stride = -(-max(self.shape) // 64)
        shape = tuple(-(-size // stride) for size in self.shape)
        return VoxelGrid(shape, self.affine @ np.diag([stride, stride, stride, 1]))

    def reorient_like(self, other: Self) -> "VoxelGrid":
        """Return the grid of the same voxels in the axis order and directions of `other`."""
        transform = _compute_orientation_transform(self, other)
        shape = tuple(self.shape[axis] for axis in np.argsort(transform[:, 0]))
        return VoxelGrid(shape, self.affine @ orientations.inv_ornt_aff(transform, self.shape))

    def describe_mismatch(self, other: Self) -> str | None:
        """Describe how the grid differs from `other`; `None` if they match up to axis order."""
        reoriented = self.reorient_like(other)
        if reoriented.shape != other.shape:
            return f"{self} against {other}"
        corners = list(product(*((0, size - 1) for size in other.shape)))
        shifts = affines.apply_affine(reoriented.affine - other.affine, corners)
        max_shift = np.linalg.norm(shifts, axis=1).max()
        return f"offset by up to {max_shift:.3g} mm" if max_shift > _GRID_TOLERANCE_MM else None

    def find_nearest_voxels(self, voxels: IntArray, source: Self) -> IntArray:
        """Map voxels of another grid to the nearest voxels of this grid.

        Parameters
        ----------
        voxels : shape (voxel_count, 3)
            Voxel coordinates on `source`.
        source
            The grid of `voxels`.

        Returns
        -------
        IntArray of shape (voxel_count, 3)
            Voxel coordinates on this grid, which may be out of bounds.
        """
        coordinates = affines.apply_affine(np.linalg.inv(self.affine) @ source.affine, voxels)
        return np.floor(coordinates + 0.5 + 1e-4).astype(np.int64)


_LAS_GRID = VoxelGrid((1, 1, 1), np.diag([-1.0, 1, 1, 1]))


def get_las_grid(grid: VoxelGrid) -> VoxelGrid:
    """Return the grid of the same voxels as `grid` in LAS order."""
    return grid.reorient_like(_LAS_GRID)


def reorient_to_las(values: Any, grid: VoxelGrid) -> Any:
    """Transpose and flip the 3D array `values`, which is on `grid`, into LAS order."""
    return orientations.apply_orientation(values, _compute_orientation_transform(grid, _LAS_GRID))


def _compute_orientation_transform(source: VoxelGrid, target: VoxelGrid) -> Any:
    """Return nibabel's orientation array from the axes of `source` to those of `target`."""
    return orientations.ornt_transform(
        orientations.io_orientation(source.affine), orientations.io_orientation(target.affine)
    )


def find_grid_mismatches(grids: Mapping[str, VoxelGrid]) -> tuple[VoxelGrid, list[str]]:
    """Compare grids with the most frequent one.

    Parameters
    ----------
    grids
        At least one grid, keyed by the name to use in messages.

    Returns
    -------
    reference_grid
        The most frequent grid.
    mismatches
        The name and the difference of each grid that does not match it.
    """
    keys = [(grid.shape, (grid.affine.round(2) + 0).tobytes()) for grid in grids.values()]
    reference_grid = list(grids.values())[keys.index(Counter(keys).most_common(1)[0][0])]
    mismatches = {name: grid.describe_mismatch(reference_grid) for name, grid in grids.items()}
    return reference_grid, [f"{name} ({text})" for name, text in mismatches.items() if text]


def resample_mask(mask: BoolArray, source: VoxelGrid, target: VoxelGrid) -> BoolArray:
    """Resample a mask by nearest-neighbour interpolation, which keeps it binary.

    Parameters
    ----------
    mask : shape `source.shape`
    source, target
        The input and the output grid.

    Returns
    -------
    BoolArray of shape `target.shape`
        False outside the field of view of `source`.
    """
    resampled = np.zeros(target.shape, bool)
    slice_voxels = np.argwhere(np.ones((1, *target.shape[1:])))
    for slice_index, slice_values in enumerate(resampled):
        slice_voxels[:, 0] = slice_index
        source_voxels = source.find_nearest_voxels(slice_voxels, target)
        in_bounds = ((source_voxels >= 0) & (source_voxels < source.shape)).all(axis=1)
        slice_values.reshape(-1)[in_bounds] = mask[tuple(source_voxels[in_bounds].T)]
    return resampled


@dataclass(frozen=True)
class ImageFile:
    """An image on disk whose header has been validated by `open_image`.

    Attributes
    ----------
    path
        The path that was opened.
    files
        All files of the image: two for a .hdr/.img pair, and a third if it has a .mat file.
    grid
        The voxel grid, in the axis order on disk.
    volume_count
        Number of 3D volumes.
    orientation
        Whether the header determines left and right.
    """

    path: Path
    files: list[Path]
    grid: VoxelGrid
    volume_count: int
    orientation: Orientation
    _array_proxy: Any
    _data_offset: int

    def check_orientation(self) -> list[str]:
        """Check the header of a mask or a template, which belongs to no cohort.

        Returns
        -------
        list of str
            A note if the header has no orientation.

        Raises
        ------
        InputError
            If the qform and the sform have opposite handedness.
        """
        result = check_orientations({self.path: self.orientation})
        if result.errors:
            raise InputError(*result.errors)
        return result.notes

    def read_voxels(self, flat_indices: IntArray | slice) -> FloatArray:
        """Read selected voxels of every volume as float32, with the header's scaling applied.

        Parameters
        ----------
        flat_indices : shape (voxel_count,), or a slice
            Fortran-order indices into `grid`.

        Returns
        -------
        FloatArray of shape (volume_count, voxel_count)
        """
        return np.array(list(self.iter_volumes(flat_indices)))

    def iter_volumes(self, flat_indices: IntArray | slice = slice(None)) -> Iterator[FloatArray]:
        """Yield the rows of `read_voxels(flat_indices)`, holding one volume in memory."""
        proxy = self._array_proxy
        data_path = Path(proxy.file_like)
        # Reusing one buffer, filled by ISA-L, is several times faster than nibabel's reader.
        buffer = np.empty(prod(self.grid.shape), proxy.dtype)
        # gzip copies through a buffer of the requested size, so small reads stay in the CPU cache.
        chunks = np.split(
            buffer.view(np.uint8), range(_READ_CHUNK_BYTES, buffer.nbytes, _READ_CHUNK_BYTES)
        )
        opener: Any = igzip.open if data_path.suffix.lower() in _GZIP_SUFFIXES else open
        with _translate_read_errors(self.path, _DATA_READ_ERRORS), opener(data_path, "rb") as file:
            file.seek(self._data_offset)
            for _ in range(self.volume_count):
                if sum(map(file.readinto, chunks)) < buffer.nbytes:
                    raise EOFError("the file is truncated")
                with np.errstate(over="ignore", invalid="ignore"):
                    values = buffer[flat_indices]
                    if (proxy.slope, proxy.inter) != (1, 0):
                        values = values * np.float64(proxy.slope) + proxy.inter
                    row = values.astype(np.float32)
                yield row
            # gzip verifies its checksum only at the end of the stream, after MGH's footer.
            file.read(_READ_CHUNK_BYTES)


def open_image(path: Path) -> ImageFile:
    """Read and validate the header of the NIfTI, Analyze or MGH image at `path`.

    Raises
    ------
    InputError
        If the file is unreadable, or its data type, shape or affine is unsupported.
    """
    # The parsers of MGH headers and .mat files raise many types of exception for a malformed file.
    with _translate_read_errors(path, (Exception,)):
        image = nibabel.load(path)
    is_supported = isinstance(image, nibabel.AnalyzeImage | nibabel.MGHImage)
    if not is_supported or image.get_data_dtype().kind not in "iuf":
        raise InputError(
            f"{path} is not a NIfTI, Analyze or MGH image with an integer or floating-point data "
            "type. Convert it."
        )
    shape = tuple(map(int, (*image.shape, 1, 1)[:3]))
    if min(image.shape, default=0) < 1:
        raise InputError(f"{path} has the invalid shape {image.shape}. Repair its header.")
    if prod(shape) > MAX_VOXEL_COUNT:
        raise InputError(
            f"{path} has {prod(shape):,} voxels; the limit is {MAX_VOXEL_COUNT:,}. Resample it."
        )
    if not np.isfinite(image.affine).all() or np.linalg.det(image.affine) == 0:
        raise InputError(f"{path} has a singular or non-finite affine. Repair its header.")
    files = [Path(holder.filename) for holder in image.file_map.values()]
    return ImageFile(
        path,
        [file for file in files if file.exists()],
        VoxelGrid(shape, get_affine_in_mm(image)),
        int(prod(image.shape[3:])),
        read_orientation(image),
        image.dataobj,
        get_data_offset(image),
    )


def read_mask(image: ImageFile) -> BoolArray:
    """Read an integer-valued 3D image as a mask.

    Returns
    -------
    BoolArray of shape `image.grid.shape`
        False where the value is 0 or NaN.

    Raises
    ------
    InputError
        If `image` has several volumes or non-integer values.
    """
    if image.volume_count != 1:
        raise InputError(
            f"The mask {image.path} has {image.volume_count} volumes. Give a 3D image."
        )
    values = image.read_voxels(slice(None))[0]
    indices = np.flatnonzero(np.abs(values) > _MASK_TOLERANCE)
    if not (np.abs(values[indices] - np.round(values[indices])) <= _MASK_TOLERANCE).all():
        raise InputError(
            f"The mask {image.path} has non-integer values, so its boundary is ambiguous. "
            "Threshold it to 0 and 1; after TBSS, use mean_FA_skeleton_mask."
        )
    mask = np.zeros(len(values), bool)
    mask[indices] = True
    return mask.reshape(image.grid.shape, order="F")


@contextmanager
def _translate_read_errors(path: Path, error_types: tuple[type[Exception], ...]) -> Iterator[None]:
    """Convert `error_types` raised in the block to an `InputError` that names the file."""
    try:
        yield
    except FileNotFoundError as error:
        missing_path = error.filename or path
        raise InputError(
            f"{missing_path} does not exist. Paths are relative to the study directory."
        ) from error
    except error_types as error:
        other_files = "".join(
            f" and {file.name}" for file in list_image_files(path) if file != path
        )
        raise InputError(
            f"{path} cannot be read as an image ({error}). Copy or export it{other_files} again."
        ) from error


@dataclass(frozen=True)
class Volume:
    """A 3D image in memory.

    Attributes
    ----------
    values : shape (x_size, y_size, z_size)
        Converted to float32 in Fortran order, which is the layout on disk.
    affine : shape (4, 4)
        Affine from voxel coordinates to world coordinates in mm.
    """

    values: FloatArray
    affine: FloatArray

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", np.asfortranarray(self.values, np.float32))

    @classmethod
    def from_image(cls, image: ImageFile) -> Self:
        """Read the single volume of `image` in LAS order; raise `InputError` if it has several."""
        if image.volume_count != 1:
            raise InputError(f"{image.path} has {image.volume_count} volumes. Give a 3D image.")
        (volume,) = cls.iter_from_image(image)
        return volume

    @classmethod
    def iter_from_image(cls, image: ImageFile) -> Iterator[Self]:
        """Yield each volume of the 3D or 4D `image` in LAS order."""
        affine = get_las_grid(image.grid).affine
        for flat_values in image.iter_volumes():
            values = flat_values.reshape(image.grid.shape, order="F")
            yield cls(reorient_to_las(values, image.grid), affine)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the 3D image at `path` in LAS order."""
        return cls.from_image(open_image(path))

    @property
    def grid(self) -> VoxelGrid:
        """The voxel grid of `values`."""
        return VoxelGrid(self.values.shape, self.affine)

    @property
    def flat_values(self) -> FloatArray:
        """A one-dimensional view of `values` in Fortran order."""
        return self.values.ravel(order="F")

    def with_values(self, values: NDArray[Any]) -> Self:
        """Return a volume with the same affine and the given `values`."""
        return type(self)(values, self.affine)

    def replace_nonfinite(self) -> Self:
        """Return the volume with NaN and infinity replaced by 0, the conventional background."""
        is_finite = np.isfinite(self.values)
        return self if is_finite.all() else self.with_values(np.where(is_finite, self.values, 0))

    def reset_origin(self) -> Self:
        """Return the volume with its first voxel at 0 mm.

        The affine is also rounded, so that it does not depend on the axis order on disk.
        """
        return type(self)(self.values, affines.from_matvec(self.affine[:3, :3].round(4)))

    def compute_digest(self) -> str:
        """Compute a SHA-256 digest of the values and the grid, independent of the file format."""
        digest = hashlib.sha256(self.flat_values.data)
        digest.update(repr((self.values.shape, (self.affine.round(3) + 0).tolist())).encode())
        return digest.hexdigest()

    def compute_centroid(self) -> FloatArray:
        """Compute the mean position of the positive voxels in mm, with shape (3,)."""
        foreground = self.values > 0
        profiles = [foreground.sum(axis=axes) for axes in ((1, 2), (0, 2), (0, 1))]
        voxel = [np.average(np.arange(len(counts)), weights=counts) for counts in profiles]
        return affines.apply_affine(self.affine, voxel)


def save_volume(path: Path, volume: Volume, dtype: Any = np.float32) -> None:
    """Write `volume` atomically to the `.nii.gz` file `path`, with the data type `dtype`."""
    save_volumes(path, volume.grid, [volume.values], (), dtype)


def save_volumes(
    path: Path,
    grid: VoxelGrid,
    volumes: Iterable[Any],
    trailing_shape: tuple[int, ...],
    dtype: Any = np.float32,
) -> None:
    """Write an image atomically, holding one volume in memory at a time.

    Parameters
    ----------
    path
        The `.nii.gz` file to write.
    grid
        The grid of every volume.
    volumes
        Arrays of shape `grid.shape`.
    trailing_shape
        The shape after the third axis: `()` for a 3D image, `(volume_count,)` for a 4D image.
    dtype
        The data type on disk.
    """
    header = nibabel.Nifti1Header()
    header.set_data_shape((*grid.shape, *trailing_shape))
    header.set_data_dtype(dtype)
    header.set_qform(grid.affine, code="aligned")
    header.set_sform(grid.affine, code="aligned")
    header.set_xyzt_units("mm")
    header.set_slope_inter(1, 0)
    header["descrip"] = _HEADER_SIGNATURE
    # The gzip header has no file name or timestamp, so that equal images give identical files.
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as raw_file,
        igzip.IGzipFile("", "wb", compresslevel=1, fileobj=raw_file, mtime=0) as file,
    ):
        header.write_to(file)
        for values in volumes:
            file.write(np.asarray(values, dtype).ravel(order="F").view(np.uint8))


def has_brainvote_signature(path: Path) -> bool:
    """Return whether the image at `path` was written by `save_volumes`."""
    with suppress(OSError, EOFError, ImageFileError):
        return bool(nibabel.load(path).header["descrip"] == _HEADER_SIGNATURE)
    return False


def compute_correlation(first: FloatArray, second: FloatArray) -> float:
    """Compute the Pearson correlation of two 1D arrays; 0 if either is constant."""
    first, second = first - first.mean(dtype=np.float64), second - second.mean(dtype=np.float64)
    return float(first @ second / max(np.sqrt((first @ first) * (second @ second)), 1e-30))
