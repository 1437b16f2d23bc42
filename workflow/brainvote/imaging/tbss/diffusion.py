"""Diffusion measures, FA preprocessing, and gradient tables."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from brainvote.imaging.core.volume import Volume
from brainvote.utils.errors import InputError
from brainvote.utils.typing import BoolArray, FloatArray

# The paths of one scan's files, keyed by their names in the config.
ScanFiles = Mapping[str, str]

EIGENVALUE_NAMES = ("L1", "L2", "L3")
DERIVED_MEASURES = ("FA", "MD", "RD", "LD")

# b-values are in s/mm².
B0_THRESHOLD = 50
# Above this b-value, the tensor model no longer describes the signal.
_MAX_TENSOR_B_VALUE = 1500
_MAX_B_VALUE = 50_000


def list_input_maps(settings: Mapping[str, Any]) -> list[str]:
    """Return the names of the maps that each scan has after any tensor fit.

    Parameters
    ----------
    settings
        The `tbss` section of the config.
    """
    return list(EIGENVALUE_NAMES if "dwi" in settings else settings.get("maps", ()))


def list_available_measures(map_names: Collection[str]) -> list[str]:
    """Return `map_names`, followed by the measures that can be derived from those maps."""
    derived_measures = DERIVED_MEASURES if set(EIGENVALUE_NAMES) <= set(map_names) else ()
    return list(dict.fromkeys([*map_names, *derived_measures]))


def get_required_maps(measure: str, map_names: Collection[str]) -> tuple[str, ...]:
    """Return the maps needed for `measure`: itself if in `map_names`, or else the eigenvalues."""
    return (measure,) if measure in map_names else EIGENVALUE_NAMES


def read_measure(measure: str, files: ScanFiles) -> Volume:
    """Read a measure of one scan, or derive it from the eigenvalues if it has no file.

    Parameters
    ----------
    measure
        A key of `files`, or one of `DERIVED_MEASURES`.
    files
        The paths of the scan's maps.

    Returns
    -------
    Volume
        In LAS order, with non-finite input values replaced by 0. FA is clipped at 1.
    """
    maps = [
        Volume.read(Path(files[name])).replace_nonfinite()
        for name in get_required_maps(measure, files)
    ]
    values = (
        maps[0].values
        if measure in files
        else derive_measure(measure, [volume.values for volume in maps])
    )
    return maps[0].with_values(np.minimum(values, 1) if measure == "FA" else values)


def derive_measure(measure: str, eigenvalues: list[FloatArray]) -> FloatArray:
    """Compute a diffusion measure from the tensor eigenvalues.

    Negative eigenvalues are not clipped, so the result matches FSL's dtifit and FA can exceed 1.

    Parameters
    ----------
    measure
        One of `DERIVED_MEASURES`.
    eigenvalues
        Three arrays of equal shape, in any order.

    Returns
    -------
    FloatArray
        The measure in float64, with the shape of each input array.
    """
    first, second, third = (values.astype(np.float64) for values in eigenvalues)
    trace, largest = first + second + third, np.maximum(np.maximum(first, second), third)
    if measure != "FA":
        return {"MD": trace / 3, "RD": (trace - largest) / 2, "LD": largest}[measure]
    numerator = (first - second) ** 2 + (second - third) ** 2 + (third - first) ** 2
    denominator = 2 * (first**2 + second**2 + third**2)
    return np.sqrt(
        np.divide(numerator, denominator, out=np.zeros_like(denominator), where=denominator > 0)
    )


def erode_fa(fa: FloatArray) -> FloatArray:
    """Clip FA at 1, and remove its bright rim before registration.

    The six faces of the image and the voxels adjacent to a 0 are set to 0. As in FSL, the minimum
    of the neighbourhood must be exactly 0, so a voxel with a negative neighbour is not eroded.

    Parameters
    ----------
    fa : shape (x_size, y_size, z_size)

    Returns
    -------
    FloatArray of shape (x_size, y_size, z_size)
    """
    minimum = np.minimum(np.minimum(fa[:-2], fa[1:-1]), fa[2:])
    minimum = np.minimum(np.minimum(minimum[:, :-2], minimum[:, 1:-1]), minimum[:, 2:])
    minimum = np.minimum(np.minimum(minimum[..., :-2], minimum[..., 1:-1]), minimum[..., 2:])
    eroded = np.zeros_like(fa)
    eroded[1:-1, 1:-1, 1:-1] = np.where(minimum == 0, 0, np.minimum(fa[1:-1, 1:-1, 1:-1], 1))
    return eroded


def threshold_background(template: Volume) -> Volume:
    """Zero the values of `template` up to 2% of its maximum, which averaging leaves around it."""
    values = template.values
    return template.with_values(np.where(values > values.max() / 50, values, 0))


def read_gradients(
    bval_path: Path, bvec_path: Path, volume_count: int
) -> tuple[FloatArray, FloatArray, BoolArray]:
    """Read the gradient table of a raw diffusion scan.

    Parameters
    ----------
    bval_path, bvec_path
        Text files of b-values and of gradient directions, in rows or in columns.
    volume_count
        Number of volumes in the scan.

    Returns
    -------
    b_values : shape (volume_count,)
        In s/mm².
    directions : shape (volume_count, 3)
        Unit vectors; 0 for b0 and trace volumes.
    fit_mask : shape (volume_count,)
        The volumes to fit. High b-values are included only if the others determine no tensor.

    Raises
    ------
    InputError
        If a file is malformed, does not match `volume_count`, or determines no tensor.
    """
    b_values, directions = _read_numeric_rows(bval_path).ravel(), _read_numeric_rows(bvec_path)
    directions = directions.T if len(directions) == 3 else directions
    if len(b_values) != volume_count or directions.shape != (volume_count, 3):
        raise InputError(
            f"{bval_path} has {len(b_values)} values and {bvec_path} has "
            f"{'×'.join(map(str, directions.shape[::-1]))}, for {volume_count} volumes. Give one "
            "b-value and three components for each volume."
        )
    if b_values.max() > _MAX_B_VALUE:
        raise InputError(
            f"{bval_path} has b = {b_values.max():.3g}. Give b in s/mm², such as 1000."
        )
    norms = np.linalg.norm(directions, axis=1)
    # Some scanners append trace images, which are diffusion-weighted but have no direction.
    is_weighted = (b_values > B0_THRESHOLD) & (norms > 0.5)
    directions = np.where(is_weighted[:, None], directions / np.maximum(norms, 0.5)[:, None], 0)
    for selection in (is_weighted & (b_values <= _MAX_TENSOR_B_VALUE), is_weighted):
        if (b_values <= B0_THRESHOLD).any() and _can_fit_tensor(directions[selection]):
            return b_values, directions, selection | (b_values <= B0_THRESHOLD)
    raise InputError(
        f"{bval_path} and {bvec_path} do not determine a tensor, which requires a volume with "
        f"b ≤ {B0_THRESHOLD} and six independent directions with b > {B0_THRESHOLD}. Give b in "
        "s/mm², and directions as unit vectors."
    )


def _read_numeric_rows(path: Path) -> FloatArray:
    """Parse a text file as a matrix, with NaN replaced by 0."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        return np.nan_to_num(
            np.array([_split_numeric_row(line) for line in lines if line.strip()], float)
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read as rows of numbers ({error}). Use the format that dcm2niix "
            "and FSL write."
        ) from error


def _split_numeric_row(line: str) -> list[str]:
    """Split `line` into fields; if it is space-delimited, a comma between digits is decimal."""
    if re.search(r"\d\s+[-+\d]", line):
        line = re.sub(r"(?<=\d),(?=\d)", ".", line)
    return re.sub("[,;]", " ", line).split()


def _can_fit_tensor(directions: FloatArray) -> bool:
    """Return whether `directions` determine all six components of a tensor."""
    outer_products = (directions[:, :, None] * directions[:, None]).reshape(-1, 9)
    return len(directions) >= 6 and np.linalg.matrix_rank(outer_products, tol=1e-2) == 6
