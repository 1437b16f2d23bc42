"""Validation of the TBSS inputs before any job: the engine, reference images and scans."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from brainvote.config.settings import Config
from brainvote.dataset.cohort import Cohort, collect_scan_files
from brainvote.dataset.scan import Scan
from brainvote.imaging.core.validation import (
    MAX_BRAIN_VOLUME_ML,
    IntensityStatistics,
    ValidatedScans,
    inspect_image,
    sample_voxels,
)
from brainvote.imaging.core.volume import (
    ImageFile,
    Volume,
    VoxelGrid,
    find_grid_mismatches,
    get_las_grid,
    open_image,
    read_mask,
)
from brainvote.imaging.tbss.diffusion import (
    EIGENVALUE_NAMES,
    ScanFiles,
    derive_measure,
    erode_fa,
    get_required_maps,
    list_available_measures,
    read_gradients,
)
from brainvote.imaging.tbss.fsl import check_fsl_installation, get_fsl_standard_image_path
from brainvote.imaging.tbss.skeleton import read_custom_skeleton
from brainvote.utils.disk_cache import load_or_compute
from brainvote.utils.errors import InputError, collect_errors, format_list, prefix_errors
from brainvote.utils.hashing import compute_code_hash
from brainvote.utils.io import ArrayRecord, list_image_files
from brainvote.utils.typing import FloatArray, StrArray

_MIN_BRAIN_VOLUME_ML = 400
# Noise raises FA up to √1.5. A diffusivity exceeds this range in µm²/ms, and is below it in mm²/s.
_FA_RANGE = (0.1, 1.25)
# Units differ by a factor of 1,000 or more. Age, disease and b-value have a far smaller effect.
_UNIT_MISMATCH_RATIO = 5


@dataclass(frozen=True)
class ReferenceImage:
    """A validated template, skeleton or tube mask, with its LAS grid and its content digest."""

    path: Path
    grid: VoxelGrid
    digest: str


@dataclass(frozen=True)
class ScanInspection(ArrayRecord):
    """The result of reading the files of one scan.

    Attributes
    ----------
    digests : shape (file_count,)
        Content digest of each file.
    median_magnitudes : shape (file_count,)
        Median absolute value of each map in the brain: 1 for FA and raw data, NaN if unknown.
    errors : shape (error_count,)
        Messages about invalid voxel values.
    samples : shape (image_count, sample_count)
        `sample_voxels` of each map, or of the first volume of raw data.
    brain_volume_ml : shape ()
        Volume in which FA is positive; NaN for raw data.
    """

    digests: StrArray
    median_magnitudes: FloatArray
    errors: StrArray
    samples: FloatArray
    brain_volume_ml: FloatArray


@dataclass
class ValidatedTbssInputs(ValidatedScans):
    """The validated scans and reference images of a cohort.

    Attributes
    ----------
    references
        The reference images that are read from files, keyed by role: "template", "skeleton",
        "tube_mask" or "fsl_tube_mask".
    """

    references: dict[str, ReferenceImage] = field(default_factory=dict)

    def list_input_paths(self) -> list[Path]:
        """Return the paths of the scans' files and of the reference images."""
        return super().list_input_paths() + [
            reference.path for reference in self.references.values()
        ]


def check_tbss_inputs(
    config: Config, cohort: Cohort, measures: Collection[str], errors: list[str]
) -> ValidatedTbssInputs:
    """Validate everything that TBSS requires for a cohort.

    Parameters
    ----------
    config
        The study's config, of which `tbss` and `missing` are used.
    cohort
        The scans to validate.
    measures
        The measures in use. Only the maps required for them and for FA must exist.
    errors
        Error messages are appended to this list.
    """
    settings, inputs = config["tbss"], ValidatedTbssInputs()
    with collect_errors(errors):
        uses_fsl = settings["engine"] == "fsl"
        inputs.engine_version = (
            check_fsl_installation(settings["aligned"]) if uses_fsl else version("picsl-greedy")
        )
    for role, path in _get_reference_paths(settings, bool(inputs.engine_version)).items():
        with prefix_errors(f"`tbss.{role.removeprefix('fsl_')}`", errors):
            inputs.orientation_notes += open_image(path).check_orientation()
            inputs.references[role] = inspect_reference_image(role, path)
    if skeleton := inputs.references.get("skeleton"):
        max_value = _read_skeleton_maximum(skeleton)
        if max_value <= settings["threshold"]:
            errors.append(
                f"The skeleton {skeleton.path} has a maximum of {max_value:.2g}, so no voxel "
                "exceeds `tbss.threshold`. Lower the threshold, or give another skeleton."
            )
    with collect_errors(errors):
        key = "dwi" if "dwi" in settings else "maps"
        patterns = _get_path_patterns(settings, measures, errors)
        files = collect_scan_files(f"tbss.{key}", patterns, config["missing"], cohort, errors)
        files = inputs.select_oriented_scans(f"tbss.{key}", files, errors)
        inspections = {}
        for scan, scan_files in files.items():
            with prefix_errors(f"Scan {scan}", errors) as scan_errors:
                inspections[scan] = _inspect_scan_cached(scan_files)
                scan_errors += inspections[scan].errors.tolist()
                inputs.digests[scan] = dict(
                    zip(scan_files, inspections[scan].digests.tolist(), strict=True)
                )
                inputs.files[scan] = scan_files
                if not scan_errors:
                    samples = inspections[scan].samples
                    inputs.samples[scan] = dict(zip(scan_files, samples, strict=False))
                    inputs.brain_volumes_ml[scan] = float(inspections[scan].brain_volume_ml)
        errors += _check_unit_consistency(inputs.files, inspections)
        with prefix_errors(f"`tbss.{key}`", errors) as duplicate_errors:
            for name in patterns if key == "maps" else ["image"]:
                duplicate_errors += inputs.check_duplicate_images(name)
    errors += _resolve_skeleton_grid(settings, inputs)
    return inputs


def _get_reference_paths(settings: Mapping[str, Any], is_installed: bool) -> dict[str, Path]:
    """Return the path of each reference image by role, with FSL's as defaults for that engine."""
    paths = {}
    if settings["engine"] == "fsl" and is_installed:
        paths = {"template": get_fsl_standard_image_path("FMRIB58_FA_1mm")}
        paths["fsl_tube_mask"] = get_fsl_standard_image_path("LowerCingulum_1mm")
    for role in ("template", "skeleton", "tube_mask"):
        if role in settings:
            paths[role] = Path(settings[role]).expanduser()
    if settings["aligned"]:
        paths.pop("template", None)
    if "tube_mask" in paths:
        paths.pop("fsl_tube_mask", None)
    return paths


def inspect_reference_image(role: str, path: Path) -> ReferenceImage:
    """Read and validate a reference image.

    Parameters
    ----------
    role
        Selects the checks of the voxel values; only "template" and "tube_mask" have any.
    path
        The image file.

    Raises
    ------
    InputError
        If the image is unreadable, or invalid for its role.
    """
    image = open_image(path)
    validator = {"template": _check_template, "tube_mask": _check_tube_mask}.get(role)
    digest = str(inspect_image(image, validator).digest)
    return ReferenceImage(path, get_las_grid(image.grid), digest)


def _check_template(template: Volume) -> str | None:
    """Return an error message unless `template` is a whole-brain FA map."""
    brain_values = template.flat_values[template.flat_values > 0]
    volume_ml = len(brain_values) * template.grid.voxel_volume_ml
    if volume_ml < _MIN_BRAIN_VOLUME_ML or brain_values.min() == brain_values.max():
        return "is a mask, a skeleton or a partial brain. Give a whole-brain FA map."
    if IntensityStatistics.from_volume(template).is_t1_like:
        return (
            "looks like a T1 scan or a whole head, whereas an FA map is dark outside the tracts. "
            "Give a brain-only FA template, such as FMRIB58_FA_1mm."
        )
    return None


def _check_tube_mask(mask: Volume) -> str | None:
    """Return an error message unless `mask` is integer-valued."""
    is_integer = np.allclose(mask.values, mask.values.round(), atol=1e-3)
    return None if is_integer else "has non-integer values. Give a mask of 0 and 1."


@dataclass(frozen=True)
class _MaxValueRecord(ArrayRecord):
    value: FloatArray


def _read_skeleton_maximum(skeleton: ReferenceImage) -> float:
    """Return the maximum of a user-supplied skeleton on the scale of FA, cached on disk."""

    def read_maximum() -> _MaxValueRecord:
        return _MaxValueRecord(np.array(read_custom_skeleton(skeleton.path).values.max()))

    cache_key = skeleton.digest + compute_code_hash(read_custom_skeleton.__module__)
    return float(load_or_compute(_MaxValueRecord, [skeleton.path], cache_key, read_maximum).value)


def _get_path_patterns(
    settings: Mapping[str, Any], measures: Collection[str], errors: list[str]
) -> ScanFiles:
    """Return the path pattern of each file that a scan requires, by name."""
    if "dwi" in settings:
        if "maps" in settings:
            errors.append("`tbss` has both `maps` and `dwi`. Remove one.")
        if not find_spec("dipy"):
            errors.append("`tbss.dwi` requires DIPY. Install it with `pip install dipy`.")
        # Schema validation has already reported any missing key.
        if {"image", "bval", "bvec"} - set(settings["dwi"]):
            raise InputError()
        return dict(sorted(settings["dwi"].items(), key=lambda item: item[0] != "image"))
    maps = settings.get("maps", {})
    if "FA" not in list_available_measures(maps):
        raise InputError("`tbss.maps` has no FA. Give FA, or the eigenvalues L1, L2 and L3.")
    return {
        name: maps[name]
        for measure in ("FA", *measures)
        for name in get_required_maps(measure, maps)
    }


def _inspect_scan_cached(files: ScanFiles) -> ScanInspection:
    """Cache `inspect_diffusion_scan`, whose header reads take longer than all other planning."""
    paths = [path for file in files.values() for path in list_image_files(Path(file))]
    cache_key = f"{files}{compute_code_hash(inspect_diffusion_scan.__module__)}"
    return load_or_compute(
        ScanInspection, paths, cache_key, lambda: inspect_diffusion_scan(files), "headers"
    )


def inspect_diffusion_scan(files: ScanFiles) -> ScanInspection:
    """Read and validate the files of one scan.

    Parameters
    ----------
    files
        The paths of the scan's maps, or of its "image", "bval", "bvec" and optional "mask".

    Raises
    ------
    InputError
        If a header, the gradient table or the mask is invalid, or the grids differ. Invalid values
        in a map are reported in `ScanInspection.errors` instead.
    """
    errors: list[str] = []
    images = {}
    for name, path in files.items():
        if "bval" not in files or name in ("image", "mask"):
            with collect_errors(errors):
                images[name] = open_image(Path(path))
    if errors:
        raise InputError(*errors)
    first_image, *other_images = images.values()
    errors += [
        f"{image.path} does not match the grid of {first_image.path}: {mismatch}. Give images "
        "from the same tensor fit."
        for image in other_images
        if (mismatch := image.grid.describe_mismatch(first_image.grid))
    ]
    if errors:
        raise InputError(*errors)
    paths = [
        *map(Path, files.values()),
        *(file for image in images.values() for file in image.files),
    ]

    def inspect_values() -> ScanInspection:
        return _inspect_raw_dwi(files, images) if "bval" in files else _inspect_maps(images)

    cache_key = f"{list(files)}{compute_code_hash(__name__)}"
    return load_or_compute(ScanInspection, paths, cache_key, inspect_values)


def _inspect_raw_dwi(files: ScanFiles, images: dict[str, ImageFile]) -> ScanInspection:
    """Validate the gradient table and the mask, and compute one digest for all files."""
    image = images["image"]
    gradients = read_gradients(Path(files["bval"]), Path(files["bvec"]), image.volume_count)
    digest = hashlib.sha256(b"".join(array.tobytes() for array in (*gradients, image.grid.affine)))
    samples: list[FloatArray] = []
    for values in image.iter_volumes():
        digest.update(values.data)
        samples = samples or [sample_voxels(values)]
    if "mask" in images:
        if not read_mask(images["mask"]).any():
            raise InputError(f"The mask {files['mask']} is empty. Give one that covers the brain.")
        digest.update(Volume.from_image(images["mask"]).compute_digest().encode())
    return ScanInspection(
        np.full(len(files), digest.hexdigest()),
        np.ones(len(files)),
        np.empty(0, str),
        np.array(samples),
        np.array(np.nan),
    )


def _inspect_maps(images: dict[str, ImageFile]) -> ScanInspection:
    """Validate FA, and the values of the other maps inside the eroded FA mask."""
    maps = {name: Volume.from_image(image) for name, image in images.items()}
    if "FA" in maps:
        fa, fa_label = maps["FA"].replace_nonfinite(), str(images["FA"].path)
    else:
        values = derive_measure(
            "FA", [maps[name].replace_nonfinite().values for name in EIGENVALUE_NAMES]
        )
        fa = maps["L1"].with_values(values)
        fa_label = f"The FA derived from {images['L1'].path}, L2 and L3"
    brain_mask = erode_fa(fa.values).ravel(order="F") > 0
    fa_error = _check_fa_map(fa, bool(brain_mask.any()))
    errors = [f"{fa_label} {fa_error}"] if fa_error else []
    median_magnitudes = np.full(len(maps), np.nan)
    for index, (name, volume) in enumerate(maps.items() if brain_mask.any() else ()):
        brain_values, path = volume.flat_values[brain_mask], images[name].path
        if name == "FA":
            median_magnitudes[index] = 1
        elif nonfinite_count := np.count_nonzero(~np.isfinite(brain_values)):
            errors.append(
                f"{path} has {nonfinite_count:,} NaN or infinite voxels in the brain. Repair it."
            )
        elif median_magnitude := np.median(np.abs(brain_values)):
            median_magnitudes[index] = median_magnitude
        else:
            errors.append(
                f"{path} is 0 in most of the brain. Give the map from the same tensor fit as FA."
            )
    digests = [volume.replace_nonfinite().compute_digest() for volume in maps.values()]
    return ScanInspection(
        np.array(digests),
        median_magnitudes,
        np.array(errors, str),
        np.array([sample_voxels(volume.flat_values) for volume in maps.values()]),
        np.array(np.count_nonzero(fa.values > 0) * fa.grid.voxel_volume_ml),
    )


def _check_fa_map(fa: Volume, has_brain: bool) -> str | None:
    """Return an error message unless `fa` has the range and the volume of a masked FA map."""
    if not has_brain:
        return "contains no brain: it is empty or skeletonised. Give the whole FA map."
    brain_values = fa.flat_values[fa.flat_values > 0]
    percentile_99 = np.percentile(brain_values, 99)
    if not _FA_RANGE[0] <= percentile_99 <= _FA_RANGE[1]:
        return (
            f"is not FA: its 99th percentile is {percentile_99:.3g}. Give FA on a scale of 0 to 1."
        )
    volume_ml = len(brain_values) * fa.grid.voxel_volume_ml
    if volume_ml > MAX_BRAIN_VOLUME_ML:
        return f"covers {volume_ml:,.0f} ml, which is more than a brain. Apply a brain mask."
    return None


def _check_unit_consistency(
    files: Mapping[Scan, ScanFiles], inspections: Mapping[Scan, ScanInspection]
) -> list[str]:
    """Return an error message for each measure whose scale differs between scans."""
    entries_by_measure: dict[str, list[tuple[float, Scan, str]]] = {}
    for scan, scan_files in files.items():
        for name, magnitude in zip(scan_files, inspections[scan].median_magnitudes, strict=True):
            if np.isfinite(magnitude):
                # The eigenvalues are pooled, because the derived measures combine them.
                measure = "the eigenvalues" if name in EIGENVALUE_NAMES else name
                entry = (magnitude, scan, scan_files[name])
                entries_by_measure.setdefault(measure, []).append(entry)
    errors = []
    for measure, entries in entries_by_measure.items():
        median = sorted(magnitude for magnitude, _, _ in entries)[len(entries) // 2]
        outliers = [
            f"{scan} ({path}, {magnitude:.2g})"
            for magnitude, scan, path in entries
            if not median / _UNIT_MISMATCH_RATIO < magnitude < median * _UNIT_MISMATCH_RATIO
        ]
        if outliers:
            errors.append(
                f"The units of {measure} are inconsistent: the cohort's median is {median:.2g}, "
                f"unlike {format_list(outliers)}. Convert them to one unit, such as mm²/s."
            )
    return errors


def _resolve_skeleton_grid(settings: Mapping[str, Any], inputs: ValidatedTbssInputs) -> list[str]:
    """Set `inputs.grid`, and return error messages for the images that do not match it."""
    errors = []
    if settings["aligned"] and inputs.files:
        paths = [Path(next(iter(scan_files.values()))) for scan_files in inputs.files.values()]
        grid, mismatches = find_grid_mismatches(
            {str(path): open_image(path).grid for path in paths}
        )
        inputs.grid = get_las_grid(grid)
        if mismatches:
            inputs.samples.clear()  # They are not the same voxels, so the audit would mislead.
            errors.append(
                "`tbss.aligned` is true, but these images do not match the cohort's grid: "
                f"{format_list(mismatches, '; ')}. Resample them to it, or set `aligned: false`."
            )
    elif "template" in inputs.references:
        inputs.grid = inputs.references["template"].grid
    elif "skeleton" in settings and "template" not in settings and not settings["aligned"]:
        return ["`tbss.skeleton` requires the matching `template`, or `aligned: true`."]
    else:
        return []
    skeleton = inputs.references.get("skeleton")
    if skeleton and (mismatch := skeleton.grid.describe_mismatch(inputs.grid)):
        errors.append(
            f"The skeleton {skeleton.path} does not match the grid of the "
            f"{'scans' if settings['aligned'] else 'template'}: {mismatch}. Give a skeleton on "
            "that grid."
        )
    return errors
