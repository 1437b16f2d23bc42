"""The `maps` source: the voxels under a mask, from maps in a common space."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from brainvote.dataset.cohort import Cohort, find_scan_files, format_shared_image_error
from brainvote.dataset.scan import Scan, list_placeholders
from brainvote.dataset.table_reader import open_table, read_rows
from brainvote.features.group import FeatureLayout, format_voxel_names
from brainvote.features.source_data import (
    MAX_FEATURE_MAGNITUDE,
    RowMatcher,
    SourceData,
    check_group_size,
    describe_missing_scans,
    match_scan_names,
)
from brainvote.imaging.core.header import Orientation, check_orientations
from brainvote.imaging.core.masking import VoxelMask
from brainvote.imaging.core.volume import (
    ImageFile,
    VoxelGrid,
    open_image,
    read_mask,
    resample_mask,
    save_volumes,
)
from brainvote.utils.errors import InputError, collect_errors, format_list
from brainvote.utils.typing import FloatArray

# An image and the scan of each of its volumes; `None` marks a volume outside the cohort.
_ImageScans = tuple[ImageFile, list[Scan | None]]

# Written to the working directory of a prediction, and named in its error messages.
_TRAINING_MASK_PATH = Path("of-the-study.nii.gz")


class MapSource:
    """The `FileSource` with the keys `maps`, `mask` and `ids`."""

    path_keys = ("maps", "ids")
    overridable_keys = ("maps", "ids")
    is_table = False

    def list_stored_keys(self, settings: Mapping[str, Any]) -> Sequence[str]:
        """Keep `ids` only if it is a path, since an inline list identifies subjects."""
        is_inline = isinstance(settings.get("ids"), list)
        return ("maps", "mask") if is_inline else ("maps", "mask", "ids")

    def describe_source(self, settings: Mapping[str, Any]) -> str:
        """Return the path or pattern of the maps."""
        return settings["maps"]

    def list_sheet_columns(self, settings: Mapping[str, Any]) -> list[str]:
        """Return the placeholders in `maps`."""
        return list_placeholders(settings["maps"])

    def resolve_settings(
        self, name: str, settings: Mapping[str, Any], columns: Mapping[str, str], cohort: Cohort
    ) -> dict[str, Any]:
        """Return no further settings."""
        return {}

    def read_features(
        self, settings: Mapping[str, Any], columns: Mapping[str, str], scans: Sequence[Scan]
    ) -> SourceData:
        """Read one image for each scan or, if `settings` has `ids`, one 4D image."""
        if "ids" in settings and self.list_sheet_columns(settings):
            raise InputError("`ids` requires one 4D image, but `maps` is a pattern. Remove one.")
        data = SourceData(np.empty(0, str))
        images: list[_ImageScans] = []
        with collect_errors(data.errors):
            if "ids" in settings:
                images = [_open_4d_image(settings, columns, scans, data)]
            else:
                images = _open_scan_images(settings["maps"], scans, data)
        images = _select_oriented_images(images, data)
        with collect_errors(data.errors):
            mask_path = Path(settings["mask"]).expanduser()
            mask = _load_resampled_mask(mask_path, [image for image, _ in images], data)
            check_group_size(mask.path, len(scans), len(mask.voxels))
            data.feature_names = format_voxel_names(mask.voxels)
            data.voxels, data.grid = mask.voxels, mask.grid
            for image, volume_scans in images:
                data.files += image.files
                with collect_errors(data.errors):
                    _read_masked_volumes(image, volume_scans, mask, data)
        return data

    def read_new_features(
        self,
        settings: Mapping[str, Any],
        columns: Mapping[str, str],
        scans: Sequence[Scan],
        layout: FeatureLayout,
    ) -> SourceData:
        """Read the voxels in `layout`, whose mask is written to the working directory."""
        new_settings = {"maps": settings["maps"], "mask": str(_TRAINING_MASK_PATH)}
        if not self.list_sheet_columns(settings):
            if "ids" not in settings:
                raise InputError(
                    f"the order of the scans in {settings['maps']} is unknown. Give the group's "
                    "`ids`, or a pattern for its `maps`, in --sources."
                )
            new_settings["ids"] = settings["ids"]
        grid = VoxelGrid(tuple(layout.shape.tolist()), layout.affine)
        mask = np.zeros(grid.shape, np.uint8, order="F")
        mask[tuple(layout.voxels.T)] = 1
        save_volumes(_TRAINING_MASK_PATH, grid, [mask], (), mask.dtype)
        data = self.read_features(new_settings, columns, scans)
        # The mask is resampled to maps of another voxel size, but a trained model cannot be.
        if data.grid and (mismatch := data.grid.describe_mismatch(grid)):
            data.errors.append(
                f"{settings['maps']} is off the study's grid: {mismatch}. Resample the maps to it."
            )
        return data


def _open_scan_images(pattern: str, scans: Sequence[Scan], data: SourceData) -> list[_ImageScans]:
    """Open the 3D image of each scan, adding missing and invalid images to `data`."""
    paths, data.missing_scans = find_scan_files(pattern, scans)
    scans_by_path: dict[Path, list[Scan]] = {}
    for scan in scans:
        if scan.key in paths:
            scans_by_path.setdefault(paths[scan.key], []).append(scan)
    images: list[_ImageScans] = []
    for path, path_scans in scans_by_path.items():
        with collect_errors(data.errors):
            image = open_image(path)
            if image.volume_count > 1:
                raise InputError(
                    f"{path} has {image.volume_count} volumes. Give one image for each scan, or "
                    "one 4D image with `ids`, the list of its scans in order."
                )
            if len(path_scans) > 1:
                raise InputError(format_shared_image_error(path, path_scans))
            images.append((image, [path_scans[0]]))
    return images


def _open_4d_image(
    settings: Mapping[str, Any], columns: Mapping[str, str], scans: Sequence[Scan], data: SourceData
) -> _ImageScans:
    """Open a 4D image and match its volumes to scans by `ids`, adding mismatches to `data`."""
    if isinstance(settings["ids"], list):
        origin, names = "`ids`", settings["ids"]
        volume_scans = match_scan_names(names, scans)
    else:
        path = Path(settings["ids"]).expanduser()
        data.files.append(path)
        origin = str(path)
        names, volume_scans = _read_volume_order(path, columns, scans)
    counts = Counter(str(scan) for scan in volume_scans if scan)
    if repeated_names := [name for name, count in counts.items() if count > 1]:
        data.errors.append(f"{origin} repeats {format_list(repeated_names)}. List each scan once.")
    unmatched_names = [name for name, scan in zip(names, volume_scans, strict=True) if not scan]
    matched_keys = {scan.key for scan in volume_scans if scan}
    data.missing_scans |= describe_missing_scans(origin, scans, matched_keys, unmatched_names)
    image = open_image(Path(settings["maps"]).expanduser())
    if image.volume_count != len(names):
        raise InputError(
            f"{image.path} has {image.volume_count} volumes, but {origin} lists {len(names)} "
            f"scans. List one for each volume, in order, under no header or '{columns['id']}'."
        )
    return image, volume_scans


def _read_volume_order(
    path: Path, columns: Mapping[str, str], scans: Sequence[Scan]
) -> tuple[list[str], list[Scan | None]]:
    """Read each volume's name and scan from a table with the id columns, or from a name list."""
    try:
        table = open_table(path, columns["id"])
    except InputError:
        names = ["/".join(filter(None, cells)) for _, cells in read_rows(path, "\t")]
        if len(names) == 1:  # All on one line, as imglob and ls print them.
            names = names[0].replace(",", " ").split()
        casefolded_names = [name.casefold() for name in names]
        if columns["id"].casefold() in casefolded_names:
            names = names[casefolded_names.index(columns["id"].casefold()) + 1 :]
        return names, match_scan_names(names, scans)
    matcher = RowMatcher(table, columns, scans)
    rows = [cells for _, cells in table.iter_rows()]
    return list(map(matcher.format_scan_name, rows)), list(map(matcher.find_scan, rows))


def _select_oriented_images(images: list[_ImageScans], data: SourceData) -> list[_ImageScans]:
    """Return the `images` that pass `check_orientations`, and add its messages to `data`."""
    result = check_orientations({image.path: image.orientation for image, _ in images})
    data.errors += result.errors
    data.notes += result.notes
    return [(image, scans) for image, scans in images if image.path not in result.rejected_paths]


def _load_resampled_mask(path: Path, images: Sequence[ImageFile], data: SourceData) -> VoxelMask:
    """Load the mask, and resample it if most `images` have another voxel size.

    A mask that is only translated is not resampled, so that the grid check rejects it.
    """
    mask_image = open_image(path)
    data.files += mask_image.files
    orientation_notes = mask_image.check_orientation()
    # The note on maps without an orientation covers their mask.
    data.notes += [] if data.notes else orientation_notes
    mask, grid = read_mask(mask_image), mask_image.grid
    spacings = [tuple(np.sort(image.grid.spacing).round(3)) for image in images]
    if spacings:
        map_grid = images[spacings.index(Counter(spacings).most_common(1)[0][0])].grid
        if not np.allclose(np.sort(map_grid.spacing), np.sort(grid.spacing), atol=1e-3):
            mask = resample_mask(mask, grid, map_grid)
            data.notes.append(
                f"The mask {path} ({grid}) was resampled (nearest neighbour) to {map_grid}."
            )
            grid = map_grid
        elif mismatch := map_grid.describe_mismatch(grid):
            _require_shared_orientation(mask_image, images[0], mismatch)
    if not mask.any():
        raise InputError(f"The mask {path} covers no voxel of the maps. Give one in their space.")
    return VoxelMask(path, grid, np.argwhere(mask))


def _require_shared_orientation(mask: ImageFile, image: ImageFile, mismatch: str) -> None:
    """Raise `InputError` if only the mask, or only the maps, have an orientation."""
    if mask.orientation != image.orientation:
        is_mask_missing = mask.orientation == Orientation.MISSING
        raise InputError(
            f"The maps, such as {image.path}, are off the grid of the mask {mask.path} "
            f"({mismatch}), and {'the mask has' if is_mask_missing else 'the maps have'} no "
            "orientation in the header. If their voxels correspond, copy the missing geometry with "
            "`fslcpgeom`."
        )


def _read_masked_volumes(
    image: ImageFile, volume_scans: Sequence[Scan | None], mask: VoxelMask, data: SourceData
) -> None:
    """Add the masked values of each scan in `image` to `data`, or an error if they are invalid."""
    if mismatch := image.grid.describe_mismatch(mask.grid):
        scan_suffix = f" ({volume_scans[0]})" if len(volume_scans) == 1 else ""
        raise InputError(
            f"{image.path}{scan_suffix} is off the grid of the mask {mask.path}: {mismatch}. "
            "Register or resample it to the mask's space."
        )
    volumes = zip(volume_scans, mask.apply(image), strict=True)
    for number, (scan, values) in enumerate(volumes, start=1):
        origin = f"{image.path}, volume {number}" if len(volume_scans) > 1 else str(image.path)
        if scan and (error := _find_value_error(values)):
            data.errors.append(
                f"{origin} ({scan}) {error} inside the mask. Repair the map, narrow the mask, or "
                "list the scan under `exclude`."
            )
        elif scan:
            data.add_row(scan, values, origin)


def _find_value_error(values: FloatArray) -> str | None:
    """Describe why a scan's masked `values` are invalid, or return `None`."""
    if invalid_count := int(np.count_nonzero(~(np.abs(values) <= MAX_FEATURE_MAGNITUDE))):
        return f"has {invalid_count:,} NaN or infinite voxel{'s' * (invalid_count > 1)}"
    return None if values.any() else "is all zeros"
