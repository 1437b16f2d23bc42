"""The SPM engine: Segment, DARTEL, normalization to MNI space and quality metrics.

SPM writes next to its inputs and resumes from existing files. Each step therefore runs on copies
with fixed names in a temporary directory, and keeps only the files that later steps read. SPM
reports success regardless of its result, so the quality metrics are computed here.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import nan
from pathlib import Path
from shutil import copyfile, copyfileobj
from tempfile import TemporaryDirectory

import nibabel
import numpy as np
from isal import igzip
from nibabel import affines
from scipy.ndimage import distance_transform_edt

from brainvote.imaging.core.pose import Pose
from brainvote.imaging.core.resampling import resample_volume
from brainvote.imaging.core.smoothing import smooth_gaussian
from brainvote.imaging.core.volume import Volume, VoxelGrid, compute_correlation, open_image
from brainvote.imaging.vbm import spm_batch
from brainvote.imaging.vbm.outputs import TISSUE_NAMES, NormalizedScan
from brainvote.imaging.vbm.spm_batch import run_spm_batch
from brainvote.imaging.vbm.spm_installation import (
    DARTEL_TEMPLATE_FILENAMES,
    SpmSettings,
    resolve_spm_path,
)
from brainvote.utils.errors import JobError
from brainvote.utils.typing import BoolArray, FloatArray

TissueMaps = Mapping[str, Volume]

# Templates are smooth. Without smoothing, a high-resolution scan would correlate less than a
# low-resolution one.
_CORRELATION_FWHM_MM = 4
_SCALP_DISTANCE_RANGE_MM = (8, 20)
# Relative to the white matter intensity: above background noise and below the scalp.
_SCALP_INTENSITY_THRESHOLD = 0.3
# Fraction of the scalp shell above the threshold. Measured: 0.07 in a skull-stripped scan, 0.58 and
# 0.74 in two whole-head scans.
_MIN_SCALP_FRACTION = 0.25

_T1_FILENAME = "T1.nii"
_CORRECTED_T1_FILENAME = f"m{_T1_FILENAME}"
_NATIVE_TISSUE_FILENAMES = {
    tissue: f"c{number}{_T1_FILENAME}" for number, tissue in enumerate(TISSUE_NAMES, 1)
}
_DARTEL_IMPORT_FILENAMES = {
    tissue: f"r{_NATIVE_TISSUE_FILENAMES[tissue]}" for tissue in ("GM", "WM")
}
_FLOW_FIELD_FILENAME = f"u_{_DARTEL_IMPORT_FILENAMES['GM']}"
_CENTER_FILENAME = "centre.npy"
_MNI_AFFINE_FILENAME = "Template_6_2mni.mat"
_MNI_TEMPLATE_FILENAME = f"w{DARTEL_TEMPLATE_FILENAMES[-1]}"


def segment_with_spm(
    t1: Volume, output_directory: Path, settings: SpmSettings, voxel_size: float
) -> None:
    """Segment a T1 scan with SPM, and store the files that DARTEL and normalization read.

    Parameters
    ----------
    t1
        Whole-head scan. SPM receives a copy whose origin is at the centroid of the head.
    output_directory
        Receives the bias-corrected scan, the tissue maps, the DARTEL imports and the centroid.
    settings
        The `vbm.spm` section of the config.
    voxel_size
        Voxel size of the DARTEL imports in mm. Existing templates override it.
    """
    t1 = t1.replace_nonfinite()
    head_mask = t1.with_values(t1.values > t1.values.mean(dtype=np.float64))
    if not head_mask.values.any():
        raise JobError("The scan is blank: all its voxels have the same value.")
    centroid = head_mask.compute_centroid()
    template_grid = _read_existing_template_grid(settings)
    batch = [
        spm_batch.build_segmentation_module(
            _T1_FILENAME, template_grid.spacing[0] if template_grid else voxel_size
        )
    ]
    output_filenames = [
        _CORRECTED_T1_FILENAME,
        *_NATIVE_TISSUE_FILENAMES.values(),
        *_DARTEL_IMPORT_FILENAMES.values(),
    ]
    with _create_temporary_directory(output_directory) as temporary_directory:
        _save_uncompressed_nifti(
            temporary_directory / _T1_FILENAME, t1.values, _translate_volume(t1, -centroid).affine
        )
        run_spm_batch(batch, temporary_directory, settings, output_filenames)
        if template_grid:
            _check_import_grid(
                open_image(temporary_directory / _DARTEL_IMPORT_FILENAMES["GM"]).grid, template_grid
            )
        for filename in output_filenames:
            _compress_file(temporary_directory / filename, output_directory)
    np.save(output_directory / _CENTER_FILENAME, centroid)


def create_dartel_template(
    segmentation_directories: Sequence[Path], output_directory: Path, settings: SpmSettings
) -> None:
    """Create the DARTEL templates, or copy existing ones, and register them to MNI space.

    Parameters
    ----------
    segmentation_directories
        Output directory of `segment_with_spm` for each scan. Ignored if `settings` specifies
        existing templates.
    output_directory
        Receives the templates, their affine to MNI space and, unless existing templates are used,
        the flow field of each scan.
    settings
        The `vbm.spm` section of the config.
    """
    with _create_temporary_directory(output_directory) as temporary_directory:
        if settings.get("templates"):
            for filename in DARTEL_TEMPLATE_FILENAMES:
                copyfile(
                    resolve_spm_path(settings, "templates") / filename,
                    temporary_directory / filename,
                )
            flow_field_filenames = []
        else:
            flow_field_filenames = _run_dartel(
                segmentation_directories, temporary_directory, settings
            )
        # Applying a zero flow field makes SPM estimate and cache the affine to MNI space.
        grid = open_image(temporary_directory / DARTEL_TEMPLATE_FILENAMES[-1]).grid
        _save_uncompressed_nifti(
            temporary_directory / _FLOW_FIELD_FILENAME,
            np.zeros((*grid.shape, 1, 3), np.float32),
            grid.affine,
        )
        mni_filenames = [_MNI_AFFINE_FILENAME, _MNI_TEMPLATE_FILENAME]
        module = spm_batch.build_interpolation_module(
            _FLOW_FIELD_FILENAME, DARTEL_TEMPLATE_FILENAMES[-1:]
        )
        run_spm_batch([module], temporary_directory, settings, mni_filenames)
        for filename in (*DARTEL_TEMPLATE_FILENAMES, *mni_filenames, *flow_field_filenames):
            (temporary_directory / filename).replace(output_directory / filename)


def normalize_with_spm(
    segmentation_directory: Path,
    template_directory: Path,
    scan_index: int | None,
    settings: SpmSettings,
    voxel_size: float,
) -> NormalizedScan:
    """Normalize a segmented scan to MNI space with DARTEL, and compute its quality metrics.

    Parameters
    ----------
    segmentation_directory
        Output directory of `segment_with_spm`.
    template_directory
        Output directory of `create_dartel_template`.
    scan_index
        Zero-based index of the scan among those that created the template. If None, the scan is
        first registered to the templates.
    settings
        The `vbm.spm` section of the config.
    voxel_size
        Voxel size of the normalized maps, in mm.
    """
    modulated_filenames = {
        tissue: f"mw{filename}" for tissue, filename in _NATIVE_TISSUE_FILENAMES.items()
    }
    source_filenames = {"T1": _CORRECTED_T1_FILENAME} | {
        tissue: _NATIVE_TISSUE_FILENAMES[tissue] for tissue in _DARTEL_IMPORT_FILENAMES
    }
    warped_filenames = {name: f"w{filename}" for name, filename in source_filenames.items()}
    batch = [
        spm_batch.build_modulation_module(
            _FLOW_FIELD_FILENAME, list(_NATIVE_TISSUE_FILENAMES.values()), voxel_size
        ),
        spm_batch.build_interpolation_module(
            _FLOW_FIELD_FILENAME,
            list(source_filenames.values()),
            reference_image=modulated_filenames["GM"],
        ),
    ]
    with _create_temporary_directory() as temporary_directory:
        for filename in (
            _CORRECTED_T1_FILENAME,
            *_NATIVE_TISSUE_FILENAMES.values(),
            *_DARTEL_IMPORT_FILENAMES.values(),
        ):
            _decompress_file(segmentation_directory, filename, temporary_directory / filename)
        for filename in (*DARTEL_TEMPLATE_FILENAMES, _MNI_AFFINE_FILENAME):
            copyfile(template_directory / filename, temporary_directory / filename)
        if scan_index is None:
            batch.insert(0, spm_batch.build_registration_module(*_DARTEL_IMPORT_FILENAMES.values()))
        else:
            copyfile(
                template_directory / _get_flow_field_filename(scan_index),
                temporary_directory / _FLOW_FIELD_FILENAME,
            )
        run_spm_batch(
            batch,
            temporary_directory,
            settings,
            [*modulated_filenames.values(), *warped_filenames.values()],
        )
        centered_maps, normalized_maps, unmodulated_maps = (
            {
                name: Volume.read(temporary_directory / filename).replace_nonfinite()
                for name, filename in filenames.items()
            }
            for filenames in (
                {"T1": _CORRECTED_T1_FILENAME} | _NATIVE_TISSUE_FILENAMES,
                modulated_filenames,
                warped_filenames,
            )
        )

    centroid = np.load(segmentation_directory / _CENTER_FILENAME)
    native_maps = {
        name: _translate_volume(volume, centroid) for name, volume in centered_maps.items()
    }
    t1 = native_maps.pop("T1")
    wm_intensity = _measure_white_matter_intensity(t1, native_maps["WM"])
    normalized_maps["T1"] = normalized_maps["GM"].with_values(
        unmodulated_maps["T1"].values / wm_intensity
    )
    template_maps = load_template_tissues(template_directory)
    return NormalizedScan(
        corrected_t1=t1.with_values(t1.values / wm_intensity),
        native_maps=native_maps,
        normalized_maps=normalized_maps,
        template_correlation=compute_tissue_correlation(unmodulated_maps, template_maps),
        min_jacobian=nan,
        is_misoriented=detect_misorientation(native_maps, template_maps),
        is_skull_stripped=detect_warped_skull_stripping(normalized_maps["T1"], template_maps),
    )


def load_template_tissues(template_directory: Path) -> dict[str, Volume]:
    """Load "GM" and "WM" of the final template in MNI space; their affine may be oblique.

    Parameters
    ----------
    template_directory
        Output directory of `create_dartel_template`.
    """
    volumes = Volume.iter_from_image(open_image(template_directory / _MNI_TEMPLATE_FILENAME))
    return {
        tissue: volume.replace_nonfinite()
        for tissue, volume in zip(_DARTEL_IMPORT_FILENAMES, volumes, strict=True)
    }


def compute_tissue_correlation(warped_maps: TissueMaps, template_maps: TissueMaps) -> float:
    """Return the lower of the GM and WM correlations with the template, within its brain mask.

    Parameters
    ----------
    warped_maps
        Unmodulated "GM" and "WM" of the scan, in MNI space.
    template_maps
        "GM" and "WM" of the template, from `load_template_tissues`.
    """
    grid = warped_maps["GM"].grid
    brain_mask = _compute_brain_mask(template_maps, grid)
    return min(
        compute_correlation(
            smooth_gaussian(warped_maps[name].values, grid, _CORRELATION_FWHM_MM)[brain_mask],
            resample_volume(template_map, grid).values[brain_mask],
        )
        for name, template_map in template_maps.items()
    )


def detect_warped_skull_stripping(warped_t1: Volume, template_maps: TissueMaps) -> bool:
    """Return whether a normalized scan has low intensity where the template predicts the scalp.

    The scan's own tissue maps are not used, because SPM's segmentation may have failed.

    Parameters
    ----------
    warped_t1
        Scan in MNI space, scaled to a white matter intensity of 1.
    template_maps
        "GM" and "WM" of the template, from `load_template_tissues`.
    """
    distance = distance_transform_edt(
        ~_compute_brain_mask(template_maps, warped_t1.grid), warped_t1.grid.spacing
    )
    scalp_values = warped_t1.values[
        (distance > _SCALP_DISTANCE_RANGE_MM[0]) & (distance < _SCALP_DISTANCE_RANGE_MM[1])
    ]
    return bool(
        np.count_nonzero(scalp_values > _SCALP_INTENSITY_THRESHOLD)
        < _MIN_SCALP_FRACTION * scalp_values.size
    )


def detect_misorientation(native_maps: TissueMaps, template_maps: TissueMaps) -> bool:
    """Return whether the tissue maps match the template better in another orientation.

    Parameters
    ----------
    native_maps
        "GM" and "WM" of the scan, in native space.
    template_maps
        "GM" and "WM" of the template, from `load_template_tissues`.
    """
    return Pose.estimate(
        _simulate_t1_contrast(native_maps), _simulate_t1_contrast(template_maps)
    ).misoriented


def _compute_brain_mask(template_maps: TissueMaps, grid: VoxelGrid) -> BoolArray:
    """Compute the mask on `grid` where the template's GM and WM sum to more than 0.5."""
    gm, wm = template_maps["GM"], template_maps["WM"]
    return resample_volume(gm.with_values(gm.values + wm.values), grid).values > 0.5


def _simulate_t1_contrast(tissue_maps: TissueMaps) -> Volume:
    """Synthesize a skull-stripped image with T1 contrast from GM and WM maps."""
    gm, wm = tissue_maps["GM"].values, tissue_maps["WM"].values
    return tissue_maps["GM"].with_values(np.where(gm + wm > 0.5, gm / 2 + wm, 0))


def _run_dartel(
    segmentation_directories: Sequence[Path], working_directory: Path, settings: SpmSettings
) -> list[str]:
    """Create the templates in `working_directory`, and return the flow field filenames."""
    if len(segmentation_directories) < 2:
        raise JobError(
            "Creating a DARTEL template requires at least 2 scans, but the cohort has "
            f"{len(segmentation_directories)}. Set `vbm.spm.templates` to existing templates."
        )
    scan_indices = range(len(segmentation_directories))
    import_filenames = {
        filename: [f"{index}_{filename}" for index in scan_indices]
        for filename in _DARTEL_IMPORT_FILENAMES.values()
    }
    for filename, copy_filenames in import_filenames.items():
        for source_directory, copy_filename in zip(
            segmentation_directories, copy_filenames, strict=True
        ):
            _decompress_file(source_directory, filename, working_directory / copy_filename)
    flow_field_filenames = [_get_flow_field_filename(index) for index in scan_indices]
    batch = [spm_batch.build_template_module(*import_filenames.values())]
    run_spm_batch(
        batch, working_directory, settings, [*DARTEL_TEMPLATE_FILENAMES, *flow_field_filenames]
    )
    return flow_field_filenames


def _get_flow_field_filename(scan_index: int) -> str:
    """Return the name under which DARTEL writes the flow field of a scan."""
    return f"u_{scan_index}_{Path(_DARTEL_IMPORT_FILENAMES['GM']).stem}_Template.nii"


def _read_existing_template_grid(settings: SpmSettings) -> VoxelGrid | None:
    """Read the grid of `vbm.spm.templates`, or return None if it is not set."""
    if not settings.get("templates"):
        return None
    image = open_image(resolve_spm_path(settings, "templates") / DARTEL_TEMPLATE_FILENAMES[-1])
    if image.volume_count != len(_DARTEL_IMPORT_FILENAMES):
        raise JobError(
            f"{image.path} in `vbm.spm.templates` must contain two volumes, grey and white "
            f"matter, but contains {image.volume_count}."
        )
    return image.grid


def _check_import_grid(import_grid: VoxelGrid, template_grid: VoxelGrid) -> None:
    """Raise `JobError` unless the templates are on the grid of the DARTEL imports.

    DARTEL itself compares only shapes, and only after every scan has been segmented.
    """
    axes_differ = not np.allclose(
        import_grid.affine[:3, :3], template_grid.affine[:3, :3], atol=1e-3
    )
    if (
        mismatch := template_grid.describe_mismatch(import_grid)
        or "another axis order" * axes_differ
    ):
        raise JobError(
            f"`vbm.spm.templates` are not on the grid of SPM's DARTEL imports: {mismatch}. "
            "Use templates created by DARTEL, or remove the setting."
        )


def _measure_white_matter_intensity(t1: Volume, wm: Volume) -> float:
    """Return the median intensity of `t1` where `wm` exceeds 0.5."""
    wm_values = t1.values[wm.values > 0.5]
    median_intensity = float(np.median(wm_values)) if wm_values.size else 0.0
    if median_intensity <= 0:
        raise JobError("SPM found no white matter. Check that the scan is a whole-head T1.")
    return median_intensity


@contextmanager
def _create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a temporary directory in `parent`, or in the system's default location."""
    if parent:
        parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="brainvote-", dir=parent) as directory:
        yield Path(directory)


def _translate_volume(volume: Volume, translation: FloatArray) -> Volume:
    """Add `translation`, in mm, to the world coordinates of `volume`."""
    return Volume(volume.values, affines.from_matvec(np.eye(3), translation) @ volume.affine)


def _save_uncompressed_nifti(path: Path, values: FloatArray, affine: FloatArray) -> None:
    """Write an uncompressed NIfTI file, since SPM cannot read compressed ones."""
    image = nibabel.Nifti1Image(values, affine)
    image.set_qform(affine, code="aligned")
    image.header.set_xyzt_units("mm")
    image.to_filename(path)


def _compress_file(path: Path, output_directory: Path) -> None:
    """Gzip the raw bytes, since the qform and sform of a DARTEL import differ by design."""
    with (
        path.open("rb") as source,
        igzip.open(output_directory / f"{path.name}.gz", "wb", 1) as destination,
    ):
        copyfileobj(source, destination)


def _decompress_file(directory: Path, filename: str, output_path: Path) -> None:
    """Decompress `filename`.gz in `directory` to `output_path`."""
    with igzip.open(directory / f"{filename}.gz") as source, output_path.open("wb") as destination:
        copyfileobj(source, destination)
