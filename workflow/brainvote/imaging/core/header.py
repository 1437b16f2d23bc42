"""Header fields that nibabel does not interpret: spatial units, data offset and orientation."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import affines
from nibabel.openers import ImageOpener

from brainvote.utils.errors import InputError, format_list
from brainvote.utils.typing import FloatArray

# NIfTI's spatial unit is the low three bits of xyzt_units. Any other code is read as mm.
_SPATIAL_UNIT_BITS = 0b111
_UNITS_BY_CODE = {1: ("metres", 1e3), 3: ("micrometres", 1e-3)}
# A wrong unit is off by a factor of 1,000, which moves any head outside this range.
_FIELD_OF_VIEW_RANGE_MM = (2, 2000)
_MGH_RAS_FLAG_OFFSET = 28


class Orientation(StrEnum):
    """What the header of an image states about left and right."""

    KNOWN = "known"
    MISSING = "missing"
    CONFLICTING = "conflicting"


def read_orientation(image: Any) -> Orientation:
    """Classify the header of the nibabel `image`."""
    if isinstance(image, nibabel.Nifti1Pair):
        header = image.header
        has_qform, has_sform = header["qform_code"] > 0, header["sform_code"] > 0
        # The qform is a rotation, so its handedness is the sign of qfac, which is pixdim[0].
        if has_qform and has_sform and header["pixdim"][0] * np.linalg.det(image.affine) < 0:
            return Orientation.CONFLICTING
        is_known = has_qform or has_sform
    elif isinstance(image, nibabel.MGHImage):
        # nibabel sets goodRASFlag when it substitutes its default orientation.
        with ImageOpener(image.get_filename()) as file:
            is_known = any(file.read(_MGH_RAS_FLAG_OFFSET + 2)[_MGH_RAS_FLAG_OFFSET:])
    else:
        # An Analyze header has no affine. SPM stores one in a .mat file.
        mat_file = image.file_map.get("mat")
        mat_path = mat_file and Path(mat_file.filename)
        is_known = mat_path and mat_path.is_file() and mat_path.stat().st_size > 0
    return Orientation.KNOWN if is_known else Orientation.MISSING


def get_affine_in_mm(image: Any) -> FloatArray:
    """Return the affine of the nibabel `image`, of shape (4, 4), converted from its unit to mm.

    Raises
    ------
    InputError
        If the unit in `xyzt_units` gives an impossible field of view.
    """
    is_nifti = isinstance(image, nibabel.Nifti1Pair)
    unit_code = int(image.header["xyzt_units"]) & _SPATIAL_UNIT_BITS if is_nifti else 0
    if unit_code not in _UNITS_BY_CODE:
        return np.asarray(image.affine, np.float64)
    unit_name, mm_per_unit = _UNITS_BY_CODE[unit_code]
    affine = np.diag([mm_per_unit] * 3 + [1]) @ image.affine
    field_of_view = max(affines.voxel_sizes(affine) * (*image.shape, 1, 1)[:3])
    if not _FIELD_OF_VIEW_RANGE_MM[0] < field_of_view < _FIELD_OF_VIEW_RANGE_MM[1]:
        raise InputError(
            f"{image.get_filename()} has its `xyzt_units` in {unit_name}, which gives a field of "
            f"view of {field_of_view:,.6g} mm. Set `xyzt_units` to the unit of its voxel sizes, as "
            "nibabel's `header.set_xyzt_units('mm')` does."
        )
    return affine


def get_data_offset(image: Any) -> int:
    """Return the position of the first voxel of the nibabel `image` in its data file, in bytes.

    In a .nii file, a `vox_offset` of 0 means the end of the header: 352, or 544 in NIfTI-2.
    """
    if image.dataobj.offset == 0 and getattr(image.header, "is_single", False):
        return int(image.header.single_vox_offset)
    return int(image.dataobj.offset)


@dataclass(frozen=True)
class OrientationCheck:
    """The result of `check_orientations`: messages, and the images that the errors name."""

    errors: list[str]
    notes: list[str]
    rejected_paths: set[Path]


def check_orientations(orientations: Mapping[Path, Orientation]) -> OrientationCheck:
    """Check that left and right mean the same in all images of a cohort.

    Parameters
    ----------
    orientations
        The orientation of each image, by path.

    Returns
    -------
    OrientationCheck
        One error for the conflicting headers, and one for the missing orientations. If no image
        has an orientation, all are read alike, which gives a note instead.
    """
    conflicting_paths, missing_paths = (
        [path for path, orientation in orientations.items() if orientation == state]
        for state in (Orientation.CONFLICTING, Orientation.MISSING)
    )
    errors, notes = [], []
    if conflicting_paths:
        errors.append(
            f"The qform and the sform have opposite handedness in {format_list(conflicting_paths)}"
            ", so left and right are ambiguous. Convert each file again, or determine which "
            "transform is correct and run `fslorient -copysform2qform` or `-copyqform2sform`."
        )
    if missing_paths and len(missing_paths) == len(orientations):
        subject = (
            f"None of the {len(missing_paths):,} images has an"
            if len(missing_paths) > 1
            else f"{missing_paths[0]} has no"
        )
        notes.append(
            f"{subject} orientation in its header, so the axes are assumed to increase towards "
            "left, anterior and superior. Verify this before you report a hemisphere."
        )
        missing_paths = []
    elif missing_paths:
        errors.append(
            f"There is no orientation in {len(missing_paths):,} of {len(orientations):,} image "
            f"headers, so these may be mirrored against the others: {format_list(missing_paths)}. "
            "Convert each file again, or copy the geometry of the image that it was computed from "
            "with `fslcpgeom`."
        )
    return OrientationCheck(errors, notes, {*conflicting_paths, *missing_paths})
