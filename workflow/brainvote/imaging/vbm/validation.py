"""Validation of the VBM inputs before any job runs.

The inputs are either raw T1 scans or modulated maps precomputed by SPM, VBM8, CAT12 or FSL-VBM.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from brainvote.config.settings import Config
from brainvote.dataset.cohort import Cohort, collect_scan_files
from brainvote.dataset.scan import Scan
from brainvote.imaging.core.validation import (
    IntensityStatistics,
    ValidatedScans,
    inspect_image,
    sample_voxels,
)
from brainvote.imaging.core.volume import (
    ImageFile,
    Volume,
    find_grid_mismatches,
    get_las_grid,
    open_image,
    read_mask,
    resample_mask,
)
from brainvote.imaging.vbm.outputs import VBM_MAP_NAMES
from brainvote.imaging.vbm.preprocessing import estimate_background_intensity, sample_rows
from brainvote.imaging.vbm.spm_installation import check_spm_installation
from brainvote.utils.disk_cache import load_or_compute
from brainvote.utils.errors import InputError, collect_errors, format_list, prefix_errors
from brainvote.utils.hashing import compute_code_hash
from brainvote.utils.io import ArrayRecord
from brainvote.utils.typing import FloatArray, IntArray, StrArray

# Plausible maximum of a tissue probability multiplied by a Jacobian determinant.
_TISSUE_MAP_PEAK_RANGE = (0.05, 20)
_FILENAME_WARNINGS = {
    r"s\d*_?((m0?)?w)+r?[cp]\d|.*_mod_merg_s\d|.*_fwhm-": (
        "smoothed, which blurs volumes and texture"
    ),
    r"(s\d*_?)?wr?[cp]\d|.*_modulated-off": "unmodulated, so sums are concentrations and not ml",
    r"(s\d*_?)?m0w(mw)?r?[cp]\d|.*_GM_mod": (
        "scaled to the template's head size, so sums are not native ml"
    ),
}

# Outside this range, the header's unit is not mm, or voxels are too large to resolve the cortex.
_VOXEL_SIZE_RANGE_MM = (0.2, 6.0)
# A small adult brain is 110 mm high, and no scanner's field of view exceeds about 500 mm.
_FIELD_OF_VIEW_RANGE_MM = (90, 600)
_MIN_BRAIN_VOLUME_ML = 500
_MIN_INTENSITY_LEVEL_COUNT = 16
# Fraction of foreground voxels equal to their neighbor. Even 8-bit scans are far below it.
_MAX_EQUAL_NEIGHBOR_FRACTION = 0.6


@dataclass
class ValidatedVbmInputs(ValidatedScans):
    """The VBM inputs that passed validation. With `vbm.t1`, the only image of a scan is "T1".

    Attributes
    ----------
    mask_paths
        The path in `vbm.mask`, or empty if it is not set.
    mask_digest
        Content digest of that mask.
    notes
        Filename warnings, by map name.
    """

    mask_paths: list[Path] = field(default_factory=list)
    mask_digest: str = ""
    notes: dict[str, list[str]] = field(default_factory=dict)

    def list_input_paths(self) -> list[Path]:
        """List the paths of all images, including the mask."""
        return super().list_input_paths() + self.mask_paths


@dataclass(frozen=True)
class MapInspection(ArrayRecord):
    """The cached content digest, voxel sample and non-finite voxel count of a map."""

    digest: StrArray
    sample: FloatArray
    nonfinite_count: IntArray


@dataclass(frozen=True)
class _NonfiniteCounts(ArrayRecord):
    """The cached result of `count_nonfinite_in_mask`."""

    counts: IntArray


def check_vbm_inputs(
    config: Config, cohort: Cohort, measures: Collection[str], errors: list[str]
) -> ValidatedVbmInputs:
    """Validate the cohort's T1 scans or precomputed maps, the mask and the engine.

    Parameters
    ----------
    config
        Study config with a `vbm` section.
    cohort
        Scans to validate.
    measures
        Names of the maps that the study uses. Of precomputed maps, only these and GM must exist.
    errors
        Error messages are appended to this list.
    """
    settings, validated = config["vbm"], ValidatedVbmInputs()
    if "t1" in settings and "maps" in settings:
        errors.append("`vbm` has both `t1` and `maps`. Remove one of them.")
    input_key = "t1" if "t1" in settings else "maps"
    with collect_errors(errors):
        if input_key == "t1":
            with collect_errors(errors):
                uses_spm = settings["engine"] == "spm"
                validated.engine_version = (
                    check_spm_installation(settings["spm"]) if uses_spm else version("picsl-greedy")
                )
            patterns = {"T1": settings["t1"]}
        elif "GM" in settings["maps"]:
            patterns = {name: settings["maps"][name] for name in ("GM", *measures)}
        else:
            raise InputError(
                "`vbm.maps` has no GM, which defines the brain mask. Add `vbm.maps.GM`."
            )
        files = collect_scan_files(f"vbm.{input_key}", patterns, config["missing"], cohort, errors)
        if input_key == "maps":
            validated.notes = {
                name: list_filename_warnings(name, [paths[name] for paths in files.values()])
                for name in patterns
            }
        files = validated.select_oriented_scans(f"vbm.{input_key}", files, errors)
        nonfinite_maps = _inspect_scans(files, input_key == "t1", validated, errors)
        with prefix_errors(f"`vbm.{input_key}`", errors) as input_errors:
            for name in patterns:
                input_errors += validated.check_duplicate_images(name)
            if input_key == "maps" and validated.files:
                _resolve_cohort_grid(validated)
            if "mask" in settings:
                with collect_errors(errors):
                    _check_mask(Path(settings["mask"]).expanduser(), validated)
            input_errors += _check_nonfinite_voxels(nonfinite_maps, validated)
    return validated


def list_available_maps(settings: Mapping[str, Any]) -> list[str]:
    """List the names of the maps that the `vbm` config section `settings` provides."""
    return list(VBM_MAP_NAMES if "t1" in settings else settings.get("maps", ()))


def list_t1_errors(volume: Volume) -> list[str]:
    """List the reasons why an image cannot be a T1 scan, using inexpensive checks.

    Parameters
    ----------
    volume
        Image to check.

    Returns
    -------
    list of str
        Error messages, each worded to follow the filename.
    """
    return [
        error
        for error in (_find_header_error(volume), _find_intensity_error(volume.replace_nonfinite()))
        if error
    ]


def inspect_map(map_name: str, image: ImageFile) -> MapInspection:
    """Validate the value range of a precomputed map, and return its cached inspection.

    Parameters
    ----------
    map_name
        One of `VBM_MAP_NAMES`. All but "T1" must have the range of a tissue map.
    image
        The opened map.
    """

    def compute_inspection() -> MapInspection:
        raw_volume = Volume.from_image(image)
        volume = raw_volume.replace_nonfinite()
        max_value = float(volume.values.max())
        if max_value <= 0:
            raise InputError(
                f"{image.path} is empty: it has no positive voxel. Regenerate it, or "
                "list the scan under `exclude`."
            )
        if (
            map_name != "T1"
            and not _TISSUE_MAP_PEAK_RANGE[0] <= max_value <= _TISSUE_MAP_PEAK_RANGE[1]
        ):
            raise InputError(
                f"{image.path} is not a tissue map: its maximum is {max_value:.3g}. Provide a "
                "modulated map with values from 0 to about 1."
            )
        nonfinite_count = np.count_nonzero(~np.isfinite(raw_volume.values))
        digest, sample = np.array(volume.compute_digest()), sample_voxels(volume.flat_values)
        return MapInspection(digest, sample, np.array(nonfinite_count))

    return load_or_compute(
        MapInspection, image.files, map_name + compute_code_hash(__name__), compute_inspection
    )


def count_nonfinite_in_mask(
    gm_paths: list[Path], mask_path: Path | None, map_paths: list[Path]
) -> list[int]:
    """Count the NaN or infinite voxels of each map inside the cohort's grey matter mask.

    Parameters
    ----------
    gm_paths
        Grey matter maps of the whole cohort, whose mean defines the mask.
    mask_path
        User-supplied mask, which replaces that mask.
    map_paths
        Maps in which to count.
    """

    def compute_counts() -> _NonfiniteCounts:
        # Imported lazily, because most input checks do not require SciPy.
        from brainvote.imaging.vbm.masks import average_maps, compute_cohort_masks

        gm_mask = compute_cohort_masks(average_maps(gm_paths), mask_path)[0].flat_values > 0
        nonfinite_masks = (
            ~np.isfinite(Volume.read(path).flat_values[gm_mask]) for path in map_paths
        )
        return _NonfiniteCounts(
            np.array([np.count_nonzero(nonfinite_mask) for nonfinite_mask in nonfinite_masks])
        )

    input_paths = [*gm_paths, *map_paths, *([mask_path] if mask_path else [])]
    return load_or_compute(
        _NonfiniteCounts, input_paths, compute_code_hash(__name__), compute_counts
    ).counts.tolist()


def list_filename_warnings(map_name: str, paths: Collection[str]) -> list[str]:
    """List warnings about the processing that the filenames of one kind of map indicate.

    Parameters
    ----------
    map_name
        One of `VBM_MAP_NAMES`.
    paths
        That map's path for each scan.
    """
    warnings = []
    for filename_regex, description in _FILENAME_WARNINGS.items():
        if matches := [path for path in paths if re.match(filename_regex, Path(path).name)]:
            maps = f"the {map_name} maps"
            if len(matches) < len(paths):
                maps = f"{len(matches)} of the {len(paths)} {map_name} maps, such as {matches[0]},"
            warnings.append(f"According to their filenames, {maps} are {description}.")
    return warnings


def _find_header_error(volume: Volume) -> str | None:
    """Return an error if the voxel size or the field of view is implausible."""
    spacing = volume.grid.spacing
    field_of_view = spacing * volume.grid.shape
    if (
        spacing.min() < _VOXEL_SIZE_RANGE_MM[0]
        or spacing.max() > _VOXEL_SIZE_RANGE_MM[1]
        or field_of_view.max() > _FIELD_OF_VIEW_RANGE_MM[1]
    ):
        return (
            f"has {volume.grid}, which is implausible for a T1 scan of a head. Provide a 3D scan "
            "with voxels of about 1 mm, or correct the voxel size in its header."
        )
    if field_of_view.min() < _FIELD_OF_VIEW_RANGE_MM[0]:
        return (
            f"has a field of view of {'×'.join(f'{extent:.0f}' for extent in field_of_view)} mm, "
            "which is too small for a brain. Provide a whole-brain scan."
        )
    return None


def _find_intensity_error(volume: Volume) -> str | None:
    """Return an error if the image is empty, a mask, a label image, an FA map or mostly blank."""
    if volume.values.min() == volume.values.max():
        return "is empty: all its voxels are equal. Copy or export it again."
    rows = sample_rows(volume)
    foreground_mask = rows > estimate_background_intensity(rows)
    level_count = len(np.unique(rows))
    equal_neighbor_count = np.count_nonzero(foreground_mask[1:] & (rows[1:] == rows[:-1]))
    if (
        level_count < _MIN_INTENSITY_LEVEL_COUNT
        or equal_neighbor_count > _MAX_EQUAL_NEIGHBOR_FRACTION * np.count_nonzero(foreground_mask)
    ):
        return (
            "looks like a mask or a label image: it has regions of constant value. "
            "Provide the T1 scan."
        )
    if IntensityStatistics.from_volume(volume).is_fa_like:
        return (
            "looks like an FA map: its values range from 0 to 1 and are low outside the tracts. "
            "Provide the T1 scan."
        )
    foreground_ml = foreground_mask.mean() * volume.values.size * volume.grid.voxel_volume_ml
    if foreground_ml < _MIN_BRAIN_VOLUME_ML and not _find_header_error(volume):
        return (
            f"is blank except for about {foreground_ml:.0f} ml, below the minimum brain volume of "
            f"{_MIN_BRAIN_VOLUME_ML} ml. Provide a whole-brain scan."
        )
    return None


def _inspect_scans(
    files: Mapping[Scan, dict[str, str]],
    is_raw_t1: bool,
    validated: ValidatedVbmInputs,
    errors: list[str],
) -> dict[Path, Scan]:
    """Add each valid scan to `validated`, and return the maps with non-finite voxels."""
    nonfinite_maps: dict[Path, Scan] = {}
    for scan, scan_files in files.items():
        digests, samples = {}, {}
        for name, path in scan_files.items():
            with prefix_errors(f"Scan {scan}", errors):
                image = open_image(Path(path))
                if is_raw_t1:
                    t1_inspection = inspect_image(image, _describe_t1_errors)
                    digests[name], samples[name] = str(t1_inspection.digest), t1_inspection.sample
                    continue
                inspection = inspect_map(name, image)
                digests[name], samples[name] = str(inspection.digest), inspection.sample
                nonfinite_maps |= {image.path: scan} if inspection.nonfinite_count else {}
        if len(digests) == len(scan_files):
            validated.files[scan], validated.digests[scan] = scan_files, digests
            validated.samples[scan] = samples
    return nonfinite_maps


def _describe_t1_errors(volume: Volume) -> str:
    """Join the errors of `list_t1_errors` into one message."""
    return " It ".join(list_t1_errors(volume))


def _resolve_cohort_grid(validated: ValidatedVbmInputs) -> None:
    """Set `validated.grid` to the most common grid, and raise if any map has another."""
    paths = [path for scan_files in validated.files.values() for path in scan_files.values()]
    common_grid, mismatches = find_grid_mismatches(
        {path: open_image(Path(path)).grid for path in paths}
    )
    validated.grid = get_las_grid(common_grid)
    if mismatches:
        validated.samples.clear()  # They are not the same voxels, so the audit would mislead.
        raise InputError(
            f"these maps are off the cohort's grid: {format_list(mismatches, '; ')}. "
            "Normalise all scans with the same software and settings."
        )


def _check_mask(path: Path, validated: ValidatedVbmInputs) -> None:
    """Check that the mask overlaps the maps, and record it in `validated`."""
    image = open_image(path)
    validated.orientation_notes += image.check_orientation()
    if not resample_mask(read_mask(image), image.grid, validated.grid.to_coarse_grid()).any():
        raise InputError(
            f"The mask {path} covers no voxel of the maps. "
            "Set `vbm.mask` to a mask in the space of the maps."
        )
    validated.mask_paths, validated.mask_digest = [path], str(inspect_image(image).digest)


def _check_nonfinite_voxels(
    nonfinite_maps: Mapping[Path, Scan], validated: ValidatedVbmInputs
) -> list[str]:
    """List errors for non-finite voxels inside the mask; outside, NaN is SPM's background."""
    map_paths = [path for path, scan in nonfinite_maps.items() if scan in validated.files]
    if not map_paths:
        return []
    gm_paths = [Path(scan_files["GM"]) for scan_files in validated.files.values()]
    counts = count_nonfinite_in_mask(gm_paths, next(iter(validated.mask_paths), None), map_paths)
    return [
        f"{path} ({nonfinite_maps[path]}) has {count:,} NaN or infinite voxel{'s' * (count > 1)} "
        "inside the mask. Repair the map, set a smaller `vbm.mask`, or list the scan under "
        "`exclude`."
        for path, count in zip(map_paths, counts, strict=True)
        if count
    ]
