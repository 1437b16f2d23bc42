"""Atlases: loading label images and label files, and computing one feature for each region."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine

from brainvote.config.schema import check_name_safety
from brainvote.dataset.cells import is_blank, parse_number
from brainvote.dataset.table_reader import read_rows
from brainvote.imaging.core.header import Orientation
from brainvote.imaging.core.volume import ImageFile, VoxelGrid, open_image
from brainvote.utils.errors import InputError, collect_errors, format_list, format_suggestion
from brainvote.utils.io import ArrayRecord
from brainvote.utils.typing import BoolArray, FloatArray, IntArray, StrArray
from brainvote.utils.xml_reader import read_xml

# A voxel value and the name of its region.
LabelEntry = tuple[int, str]

# Atlases in MNI space, by name: the suffix of nilearn's `fetch_atlas_*` and its arguments.
DOWNLOADABLE_ATLASES: dict[str, tuple[str, dict[str, Any]]] = {
    # The 116 regions of the selection study's paper; nilearn's default is AAL3.
    "aal": ("aal", {"version": "SPM12"}),
    "aal3": ("aal", {"version": "3v2"}),
    "harvard-oxford-cortical": ("harvard_oxford", {"atlas_name": "cortl-maxprob-thr25-1mm"}),
    "harvard-oxford-subcortical": ("harvard_oxford", {"atlas_name": "sub-maxprob-thr25-1mm"}),
    **{f"schaefer-{n}": ("schaefer_2018", {"n_rois": n}) for n in range(100, 1001, 100)},
}

# Tables come first, since a .txt file may be a description that also lists some labels.
_LABEL_FILE_SUFFIXES = (".tsv", ".csv", ".txt", ".xml")
# Patterns of column names, in lower case and without punctuation, in order of preference. `index`
# comes late because pandas gives that name to row numbers.
_VALUE_COLUMN_PATTERNS = (
    "(roi|label|region|parcel|structure|voxel)(id|value|index|number|no)",
    *("value|intensity", "id", "label|roi", "index|idx", "number|no|nr|code"),
)
_NAME_COLUMN_PATTERNS = ("roiname", "name", ".+name", "region|structure", "label", "roi")
_BACKGROUND_NAME_PATTERN = re.compile(
    r"background|unknown|unclassified|unlabel|undefined|clear|empty|outside|\b(bg|none|null|air)\b"
    r"|^\W*$",
    re.IGNORECASE,
)
_LABEL_TOLERANCE = 1e-3
_LABEL_IMAGE_HINT = (
    "Give one 3D image with a distinct positive integer for each region, and 0 for the background."
)
_LEFT_HEMISPHERE_PATTERN, _RIGHT_HEMISPHERE_PATTERN = (
    re.compile(rf"(?<![a-z\d])({side})(?![a-z\d])", re.IGNORECASE)
    for side in ("l|lh|left", "r|rh|right")
)


@dataclass(frozen=True)
class Atlas(ArrayRecord):
    """Named regions on a voxel grid. No region is empty.

    Attributes
    ----------
    regions : shape (x, y, z)
        0 for the background, and i for the region `names[i - 1]`.
    affine : shape (4, 4)
    names : shape (region_count,)
    """

    regions: IntArray
    affine: FloatArray
    names: StrArray

    @classmethod
    def get_stored_names(cls) -> tuple[str, ...]:
        """Return fixed keys, in field order: a model file embeds the saved atlas."""
        return ("regions", "affine", "names")

    @property
    def grid(self) -> VoxelGrid:
        """The grid of `regions`."""
        return VoxelGrid(self.regions.shape, self.affine)


@dataclass(frozen=True)
class LoadedAtlas:
    """An atlas, the files that it was read from, and warnings for the user."""

    atlas: Atlas
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RegionSelectionMap(ArrayRecord):
    """The result of the region t-test, as the report plots it.

    Attributes
    ----------
    backdrop, t, regions : shape (x, y, z)
        Background image, t-statistics of the full-data test, and regions as in `Atlas`.
    affine : shape (4, 4)
    names : shape (region_count,)
    chosen : shape (split_count, region_count)
        The regions selected in each training set; the full-data set is last.
    fractions, critical
        As in `ttest.RegionSelection`, for the full-data test only.
    """

    backdrop: FloatArray
    t: FloatArray
    regions: IntArray
    affine: FloatArray
    names: StrArray
    chosen: BoolArray
    fractions: FloatArray
    critical: FloatArray


def load_atlas(
    source: str, grid: VoxelGrid, mask: BoolArray, label_file: Path | None = None
) -> LoadedAtlas:
    """Load a label image and resample it to the voxels of `mask`.

    Parameters
    ----------
    source
        Path of a label image, or a key of `DOWNLOADABLE_ATLASES`.
    grid
        Target grid.
    mask : shape `grid.shape`
        Voxels to label. Regions without any of them are omitted, with a note.
    label_file
        File with the region names; by default the one of `list_label_files` that names the most.

    Raises
    ------
    InputError
        If a file is invalid, or the atlas does not overlap `mask`.
    """
    is_downloaded = source.casefold() in DOWNLOADABLE_ATLASES
    if is_downloaded:
        path, names_by_value = fetch_atlas(source.casefold())
    else:
        path, names_by_value = Path(source).expanduser(), {}
        if not path.suffix and not path.exists():
            raise InputError(
                f"The atlas '{source}' is neither a file nor a known name. "
                f"{format_suggestion(source, DOWNLOADABLE_ATLASES)}"
            )
    image = open_image(path)
    labels = _read_label_image(image)
    values = np.unique(labels[labels > 0])
    files, notes = list(image.files), _list_orientation_notes(image)
    if not (label_file or is_downloaded):
        label_file = _select_label_file(path, values.tolist(), notes)
    if label_file:
        names_by_value = read_region_names(label_file, values.tolist())
        files.append(label_file)
        unnamed_values = [value for value in values.tolist() if value not in names_by_value]
        if unnamed_values:
            notes.append(
                f"{label_file} lacks {format_list(unnamed_values)}; each is named region_<value>."
            )
    names = np.array(assign_region_names(values.tolist(), names_by_value, label_file or source))

    resampled = _resample_labels(labels, image.grid, grid, mask)
    _check_overlap(path, labels, image.grid, resampled[mask], grid)
    is_present = np.isin(values, resampled[mask])
    if not is_present.all():
        notes.append(
            f"These regions of {source} have no voxel under the mask, and are left out: "
            f"{format_list(names[~is_present])}."
        )
    regions = np.searchsorted(np.append(0, values[is_present]), resampled).astype(np.int32)
    atlas = Atlas(regions, grid.affine, names[is_present])
    if _is_mirrored(atlas):
        notes.append(
            f"In {source}, the regions named left lie to the right of those named right. Check its "
            "header and its label file before you report a hemisphere."
        )
    return LoadedAtlas(atlas, files, notes)


def fetch_atlas(name: str) -> tuple[Path, dict[int, str]]:
    """Fetch an atlas of `DOWNLOADABLE_ATLASES` into nilearn's data directory, unless it is there.

    Returns
    -------
    path
        The label image.
    names_by_value
        The region name of each voxel value.
    """
    from nilearn import datasets  # Takes seconds to import.

    fetcher_suffix, options = DOWNLOADABLE_ATLASES[name]
    try:
        atlas = getattr(datasets, f"fetch_atlas_{fetcher_suffix}")(**options, verbose=0)
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(
            f"The atlas '{name}' could not be fetched ({error}). Run once with internet access, "
            "set NILEARN_DATA to a directory that contains it, or give a label image as `atlas`."
        ) from error
    names_by_value = dict(zip(map(int, atlas.lut["index"]), atlas.lut["name"], strict=True))
    return Path(atlas.get("filename", atlas.maps)), names_by_value


def _list_orientation_notes(image: ImageFile) -> list[str]:
    """Return notes on the header; a mirrored atlas misnames the sides, but biases no score."""
    if image.orientation != Orientation.CONFLICTING:
        return image.check_orientation()
    return [
        f"The qform and the sform of {image.path} have opposite handedness, and the sform is used. "
        "Verify it before you report a hemisphere."
    ]


def _read_label_image(image: ImageFile) -> IntArray:
    """Read a 3D image of integer labels; raise `InputError` for any other image."""
    if image.volume_count != 1:
        raise InputError(
            f"The atlas {image.path} has {image.volume_count} volumes, as a probabilistic atlas "
            f"does. {_LABEL_IMAGE_HINT} FSL calls such images 'maxprob'."
        )
    values = image.read_voxels(slice(None))[0]
    nonzero_indices = np.flatnonzero(np.abs(values) > _LABEL_TOLERANCE)
    if not len(nonzero_indices):
        raise InputError(f"The atlas {image.path} is empty. {_LABEL_IMAGE_HINT}")
    nonzero_values = values[nonzero_indices]
    rounded = np.round(nonzero_values)
    if not (rounded.min() > 0 and rounded.max() <= 2**24):
        content = "fractions" if 0 <= nonzero_values.min() < 1 else "negative or huge values"
    elif np.abs(nonzero_values - rounded).max() > _LABEL_TOLERANCE:
        content = "fractions"
    # Percentages are integers too, but unlike labels they differ between adjacent voxels.
    elif np.mean(rounded[1:] == rounded[:-1]) < 0.4 and len(np.unique(rounded)) > 50:
        content = "values that change at almost every voxel"
    else:
        labels = np.zeros(len(values), np.int32)
        labels[nonzero_indices] = rounded
        return labels.reshape(image.grid.shape, order="F")
    raise InputError(
        f"The atlas {image.path} holds {content}, as a probability map or an interpolated image "
        f"does. {_LABEL_IMAGE_HINT}"
    )


def _resample_labels(
    labels: IntArray, source_grid: VoxelGrid, target_grid: VoxelGrid, mask: BoolArray
) -> IntArray:
    """Resample `labels` to the voxels of `mask` by nearest neighbour in world coordinates."""
    # Rounding on a canonically oriented grid breaks ties independently of the file's axis order.
    canonical_grid = source_grid.reorient_like(VoxelGrid(source_grid.shape, np.eye(4)))
    nearest = source_grid.find_nearest_voxels(
        canonical_grid.find_nearest_voxels(np.argwhere(mask), target_grid), canonical_grid
    )
    is_in_bounds = ((nearest >= 0) & (nearest < source_grid.shape)).all(axis=1)
    masked_labels = np.zeros(len(nearest), np.int32)
    masked_labels[is_in_bounds] = labels[tuple(nearest[is_in_bounds].T)]
    resampled = np.zeros(target_grid.shape, np.int32)
    resampled[mask] = masked_labels
    return resampled


def _check_overlap(
    path: Path,
    labels: IntArray,
    source_grid: VoxelGrid,
    masked_labels: IntArray,
    target_grid: VoxelGrid,
) -> None:
    """Raise `InputError` unless half of the atlas is on the grid, or it covers half of the mask.

    Either suffices, since both an atlas and a mask may be small.
    """
    voxels = np.argwhere(labels)
    nearest = target_grid.find_nearest_voxels(voxels[:: 1 + len(voxels) // 50_000], source_grid)
    atlas_fraction = ((nearest >= 0) & (nearest < target_grid.shape)).all(axis=1).mean()
    mask_fraction = np.count_nonzero(masked_labels) / max(len(masked_labels), 1)
    if not mask_fraction or max(atlas_fraction, mask_fraction) < 0.5:
        raise InputError(
            f"The atlas {path} does not overlap the maps: {atlas_fraction:.0%} of it lies on their "
            f"grid, and it covers {mask_fraction:.0%} of the mask. Give an atlas in their space, "
            "and check its origin."
        )


def _is_mirrored(atlas: Atlas) -> bool:
    """Return whether the regions named left have a larger mean x than those named right."""
    voxels = np.argwhere(atlas.regions)
    x = apply_affine(atlas.affine, voxels)[:, 0]
    region_indices = atlas.regions[tuple(voxels.T)] - 1
    left_x, right_x = (
        x[np.array([bool(pattern.search(name)) for name in atlas.names])[region_indices]]
        for pattern in (_LEFT_HEMISPHERE_PATTERN, _RIGHT_HEMISPHERE_PATTERN)
    )
    return bool(len(left_x) and len(right_x) and left_x.mean() > right_x.mean())


class _NoLabelsError(InputError):
    """A file contains no voxel value with a name."""


def list_label_files(image_path: Path) -> list[Path]:
    """List the files beside a label image that may name its regions, in order of preference.

    For aal.nii.gz, the candidates are aal.nii.tsv, aal.tsv, aal.nii.csv and so on.
    """
    base_path = image_path.with_suffix("") if image_path.suffix.lower() == ".gz" else image_path
    candidates = (
        Path(f"{stem}{suffix}")
        for suffix in _LABEL_FILE_SUFFIXES
        for stem in (base_path, base_path.with_suffix(""))
    )
    return list(filter(Path.is_file, candidates))


def _select_label_file(image_path: Path, values: Sequence[int], notes: list[str]) -> Path | None:
    """Return the file beside `image_path` that names the most `values`, if any holds labels."""
    paths, named_counts, errors = list_label_files(image_path), {}, []
    for path in paths:
        try:
            named_counts[path] = len(read_region_names(path, values).keys() & values)
        except _NoLabelsError:
            continue
        except InputError as error:
            errors += error.messages
    if named_counts:
        return max(named_counts, key=named_counts.__getitem__)
    if errors:
        raise InputError(
            f"{errors[0]} It was found beside {image_path}; set `labels` to use another file."
        )
    if paths:
        notes.append(
            f"There are no labels in {format_list(paths)}; each region is named region_<value>."
        )
    return None


def read_region_names(path: Path, values: Sequence[int] = ()) -> dict[int, str]:
    """Read the region name of each voxel value from an XML or text label file.

    Parameters
    ----------
    path
        The label file.
    values
        The nonzero values of the label image. If several columns could hold them, the first in
        order of preference that matches them is read.

    Raises
    ------
    InputError
        If the file is unreadable, gives a value two names, or does not match `values`.
    """
    candidates = (
        [_read_xml_entries(path)] if path.suffix.lower() == ".xml" else _read_text_entries(path)
    )
    mismatches = []
    for entries in filter(None, candidates):
        names: dict[int, str] = {}
        for value, text in entries:
            name = " ".join(text.split())
            if names.setdefault(value, name) != name:
                raise InputError(
                    f"{path} gives the value {value} two names, '{names[value]}' and '{name}'. "
                    "Keep one."
                )
        if not (mismatch := _describe_label_mismatch(names, values)):
            return names
        mismatches.append(mismatch)
    if mismatches:
        raise InputError(f"{path} {mismatches[0]}")
    raise _NoLabelsError(
        f"{path} names no region. Give a row for each, with its voxel value and then its name."
    )


def _describe_label_mismatch(names: Mapping[int, str], values: Sequence[int]) -> str | None:
    """Describe why the keys of `names` cannot be the voxel `values`, or return `None`."""
    unnamed_values = [value for value in values if value not in names]
    if 2 * len(unnamed_values) > len(values):
        return (
            f"lacks most of the values in the label image ({format_list(unnamed_values)}). Give "
            "the label file of this image, with the voxel value in its first column."
        )
    if (
        len(names) in unnamed_values
        and sorted(names) == list(range(len(names)))
        and not _BACKGROUND_NAME_PATTERN.search(names[0])
    ):
        return (
            f"numbers its rows from 0 ('{names[0]}') to {len(names) - 1}, but the label image has "
            f"the value {len(names)}, and 0 is its background. Add a column `ROIid` with the voxel "
            "values, and name the column of names `ROIname`."
        )
    return None


def assign_region_names(
    values: Iterable[int], names_by_value: Mapping[int, str], origin: object
) -> list[str]:
    """Return a name for each voxel value that is unique in any letter case.

    Parameters
    ----------
    values
        The voxel values of the regions.
    names_by_value
        A value without an entry is named `region_<value>`. Repeated names get `_<value>` appended.
    origin
        Names the label file in errors.
    """
    names = {value: names_by_value.get(value, f"region_{value}") for value in values}
    while len(counts := Counter(map(str.casefold, names.values()))) < len(names):
        names |= {
            value: f"{name}_{value}" for value, name in names.items() if counts[name.casefold()] > 1
        }
    if errors := check_name_safety(names.values(), f"{origin} has the name"):
        raise InputError(*errors)
    return list(names.values())


def _read_xml_entries(path: Path) -> list[LabelEntry]:
    """Read the `label` elements, whose index is an attribute (as in FSL) or a child element."""
    root = read_xml(path)
    # FSL's probabilistic atlases number their volumes from 0, and their label images from 1.
    is_zero_based = root.findtext("header/type", "").strip().casefold().startswith(("prob", "stat"))
    entries = []
    for label in root.iter("label"):
        value = _parse_integer(label.get("index") or label.findtext("index", "").strip())
        name = label.findtext("name", label.text or "").strip()
        if value is not None and name:
            entries.append((value + (is_zero_based and "index" in label.attrib), name))
    return entries


def _read_text_entries(path: Path) -> list[list[LabelEntry]]:
    """Return the entries under each column that may hold the voxel values, best column first.

    The separator is the first that yields more than half the maximum number of entries. The order
    matters, since names may contain the later separators.
    """
    errors: list[str] = []
    results = []
    for separator in "\t;|, ":
        with collect_errors(errors):
            rows = [cells for _, cells in read_rows(path, separator)]
            if separator == " ":
                rows = [list(filter(None, cells)) for cells in rows]
            results.append(
                _parse_named_columns(rows, is_width_fixed=separator == " ")
                or _parse_unnamed_columns(_join_name_words(rows) if separator == " " else rows)
            )
    max_entry_count = max((len(candidates[0]) for candidates in results), default=0)
    if errors and not max_entry_count:
        raise InputError(errors[0])
    return next(
        (candidates for candidates in results if 2 * len(candidates[0]) > max_entry_count), []
    )


def _parse_named_columns(rows: list[list[str]], is_width_fixed: bool) -> list[list[LabelEntry]]:
    """Parse the columns that a header names; `is_width_fixed` requires a cell for each column."""
    for row_index, header in enumerate(rows):
        if any(_parse_integer(cell) is not None for cell in header[:1]):
            continue
        value_indices = _find_columns(header, _VALUE_COLUMN_PATTERNS)
        if not (value_indices and (name_indices := _find_columns(header, _NAME_COLUMN_PATTERNS))):
            continue
        body = [cells for cells in rows[row_index + 1 :] if not cells[0].startswith("#")]
        # R writes no header cell above its row numbers.
        if all(len(cells) == len(header) + 1 and cells[-1] for cells in body) and _has_row_numbers(
            body
        ):
            body = [cells[1:] for cells in body]
        if is_width_fixed and any(len(cells) != len(header) for cells in body):
            return []
        columns = list(zip_longest(header, *body, fillvalue=""))
        text_columns = (
            columns[index]
            for index in name_indices
            if None in map(parse_number, columns[index][1:])
        )
        names = next(text_columns, ())
        candidates = (
            [
                (value, name)
                for value, name in zip(map(_parse_integer, columns[index]), names, strict=False)
                if value is not None and not is_blank(name)
            ]
            for index in value_indices
        )
        return [entries for entries in candidates if 2 * len(dict(entries)) > len(entries)]
    return []


def _find_columns(header: Sequence[str], patterns: Sequence[str]) -> list[int]:
    """Return the indices of the cells of `header` that match `patterns`, in the latter's order."""
    keys = [re.sub(r"[\W_]", "", cell.casefold()) for cell in header]
    return [
        index
        for pattern in patterns
        for index, key in enumerate(keys)
        if re.fullmatch(pattern, key)
    ]


def _parse_unnamed_columns(rows: list[list[str]]) -> list[list[LabelEntry]]:
    """Parse each row's first integer and name, with and without a column of row numbers."""
    body = [cells for cells in rows if not cells[0].startswith("#") and _parse_label_row(cells)]
    entries = [entry for cells in body for entry in _parse_label_row(cells)]
    shifted_entries = [entry for cells in body for entry in _parse_label_row(cells[1:])]
    # pandas and R leave the header cell above the row numbers empty.
    has_unnamed_column = len(rows) > len(body) and rows[0][0] in ("", "Unnamed: 0")
    if len(dict(shifted_entries)) < len(entries) or not (
        has_unnamed_column or _has_row_numbers(body)
    ):
        return [entries]
    # A number after the name, or one of several before it, is usually a code or a colour.
    has_value_before_name = all(
        _parse_integer(cells[1]) is not None and parse_number(cells[2]) is None for cells in body
    )
    if has_value_before_name or has_unnamed_column:
        return [shifted_entries, entries]
    return [entries, shifted_entries]


def _has_row_numbers(rows: list[list[str]]) -> bool:
    """Return whether the first cells of `rows` count up from 0 or 1."""
    numbers = [_parse_integer(cells[0]) for cells in rows]
    return any(numbers == list(range(start, start + len(rows))) for start in (0, 1))


def _parse_label_row(cells: list[str]) -> list[LabelEntry]:
    """Return the first integer in `cells` with the next text, or an empty list."""
    for index, cell in enumerate(cells):
        if (value := _parse_integer(cell)) is not None:
            # AAL's ROI_MNI_V4.txt puts the value last, after an abbreviation and the name.
            other_cells = cells[index + 1 :] + cells[:index][::-1]
            return [(value, name) for name in other_cells if parse_number(name) is None][:1]
    return []


def _join_name_words(rows: list[list[str]]) -> list[list[str]]:
    """Reduce space-separated rows to their leading numbers and one cell with the name.

    The numeric colours or codes that follow the name in all rows are dropped.
    """
    parsed_rows = []
    for words in (" ".join(cells).split() for cells in rows):
        text_indices = [index for index, word in enumerate(words) if parse_number(word) is None]
        if text_indices and _parse_integer(words[0]) is not None:
            parsed_rows.append((words, text_indices[0], len(words) - 1 - text_indices[-1]))
    code_count = min((trailing_count for _, _, trailing_count in parsed_rows), default=0)
    return [
        [*words[:name_start], " ".join(words[name_start : len(words) - code_count])]
        for words, name_start, _ in parsed_rows
    ]


def _parse_integer(cell: str) -> int | None:
    """Return the integer in `cell`, or `None` if it holds anything else."""
    number = None if is_blank(cell) else parse_number(cell)
    return int(number) if number is not None and number.is_integer() else None


def build_cube_atlas(
    grid: VoxelGrid, mask: BoolArray, side_mm: int = 20, min_fill_fraction: float = 0.25
) -> Atlas:
    """Divide `mask` into cubes on a lattice through the origin, named by hemisphere and centre.

    Parameters
    ----------
    grid
        Grid of `mask`.
    mask : shape `grid.shape`
        Voxels to divide.
    side_mm
        Edge length of a cube.
    min_fill_fraction
        Minimum number of mask voxels in a cube, relative to the fullest cube. A relative threshold
        suits a thin skeleton as well as a whole brain.
    """
    coordinates = apply_affine(grid.affine, np.argwhere(mask)).round(2)
    x = coordinates[:, 0]
    cells = np.floor(coordinates / side_mm).astype(np.int64)
    # The midline belongs to neither hemisphere, so that their cubes are mirror images.
    hemispheres = np.sign(x).astype(np.int64)
    cells[:, 0] = np.where(hemispheres > 0, np.ceil(x / side_mm) - 1, cells[:, 0])
    if not hemispheres.any():
        raise InputError("The mask covers no voxel outside the midline. Give a brain mask.")
    min_cell, lattice_shape = cells.min(axis=0), np.ptp(cells, axis=0) + 1
    voxel_cubes = np.ravel_multi_index(tuple((cells - min_cell).T), lattice_shape)
    cubes, voxel_counts = np.unique(voxel_cubes[hemispheres != 0], return_counts=True)
    cubes = cubes[voxel_counts >= min_fill_fraction * voxel_counts.max()]
    is_labelled = np.isin(voxel_cubes, cubes) & (hemispheres != 0)
    regions = np.zeros(grid.shape, np.int32)
    regions[mask] = (np.searchsorted(cubes, voxel_cubes) + 1) * is_labelled
    centres = (np.column_stack(np.unravel_index(cubes, lattice_shape)) + min_cell + 0.5) * side_mm
    names = [f"{'L' if x < 0 else 'R'}_x{x:+g}_y{y:+g}_z{z:+g}" for x, y, z in centres]
    return Atlas(regions, grid.affine, np.array(names))


def compute_region_volumes(
    values: FloatArray, regions: IntArray, region_count: int, grid: VoxelGrid
) -> FloatArray:
    """Compute the tissue volume of each region.

    Parameters
    ----------
    values
        A modulated, unsmoothed tissue map: the whole volume, or the voxels under a mask.
    regions : shape `values.shape`
        Each voxel's region, from 1 to `region_count`, or 0 for none.
    region_count
        Number of regions.
    grid
        Gives the voxel volume.

    Returns
    -------
    FloatArray of shape (region_count,)
        Volumes in ml.
    """
    is_labelled = regions > 0
    sums = np.bincount(regions[is_labelled], values[is_labelled], region_count + 1)[1:]
    return sums * grid.voxel_volume_ml


def compute_region_means(values: FloatArray, regions: IntArray, region_count: int) -> FloatArray:
    """Compute the mean skeleton value of each region.

    Parameters
    ----------
    values
        Skeleton values. As in ENIGMA, zeros mark missing data and are skipped.
    regions, region_count
        As in `compute_region_volumes`.

    Returns
    -------
    FloatArray of shape (region_count,)
        NaN for a region without values.
    """
    is_valid = (regions > 0) & (values != 0)
    sums = np.bincount(regions[is_valid], values[is_valid], region_count + 1)[1:]
    voxel_counts = np.bincount(regions[is_valid], minlength=region_count + 1)[1:]
    return sums / np.where(voxel_counts > 0, voxel_counts, np.nan)
