"""Per-scan outputs of both VBM engines: the maps and the quality control metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from brainvote.imaging.core.volume import Volume, save_volume
from brainvote.imaging.quality_control import (
    extract_orthogonal_slices,
    find_center_voxel,
    render_contour_jpeg,
)
from brainvote.utils.io import ArrayRecord
from brainvote.utils.typing import BoolArray, FloatArray

TISSUE_NAMES = ("GM", "WM", "CSF")
VBM_MAP_NAMES = (*TISSUE_NAMES, "T1")


@dataclass(frozen=True)
class NormalizedScan:
    """A T1 scan, segmented and normalized to the template.

    Attributes
    ----------
    corrected_t1
        Bias-corrected scan on its native grid.
    native_maps
        Probability map of each of `TISSUE_NAMES`, on the native grid.
    normalized_maps
        Maps on an axis-aligned LAS grid in template space: each of `TISSUE_NAMES`, modulated by the
        full Jacobian determinant, and "T1", bias-corrected, unmodulated and scaled to a white
        matter intensity of 1.
    template_correlation
        Correlation with the template; low if processing failed.
    min_jacobian
        Minimum Jacobian determinant of the warp; 0 or less indicates folding. NaN for SPM.
    is_misoriented
        Whether the brain matches the template clearly better in an orientation other than the one
        in its header.
    is_skull_stripped
        Whether the input scan was skull-stripped.
    """

    corrected_t1: Volume
    native_maps: dict[str, Volume]
    normalized_maps: dict[str, Volume]
    template_correlation: float
    min_jacobian: float
    is_misoriented: bool
    is_skull_stripped: bool


@dataclass(frozen=True)
class VbmScanMetrics(ArrayRecord):
    """The values of one scan for the equally named fields of `T1QualityMetrics`."""

    fit: FloatArray
    min_jacobian: FloatArray
    misoriented: BoolArray
    thumbnails: NDArray[np.bytes_]
    volumes: FloatArray
    stripped: BoolArray


def save_normalized_scan(
    scan: NormalizedScan, map_paths: Sequence[Path], metrics_path: Path
) -> None:
    """Write the normalized maps and the quality control metrics of a scan.

    Parameters
    ----------
    scan
        Result of either engine.
    map_paths
        Output path of each map, in the order of `VBM_MAP_NAMES`.
    metrics_path
        Output path of the `VbmScanMetrics` record.
    """
    for name, path in zip(VBM_MAP_NAMES, map_paths, strict=True):
        save_volume(path, scan.normalized_maps[name])
    native_maps = [scan.native_maps[tissue] for tissue in TISSUE_NAMES]
    volumes_ml = [
        tissue_map.values.sum(dtype=np.float64) * tissue_map.grid.voxel_volume_ml
        for tissue_map in native_maps
    ]
    VbmScanMetrics(
        fit=np.array(scan.template_correlation),
        min_jacobian=np.array(scan.min_jacobian),
        misoriented=np.array(scan.is_misoriented),
        thumbnails=np.array(_render_qc_image(scan)),
        volumes=np.array(volumes_ml),
        stripped=np.array(scan.is_skull_stripped),
    ).save(metrics_path)


def _render_qc_image(scan: NormalizedScan) -> bytes:
    """Render a JPEG of the scan with the contours of the brain and the white matter."""
    gm, wm = scan.native_maps["GM"], scan.native_maps["WM"]
    center_voxel = find_center_voxel(wm)
    t1_slices, gm_slices, wm_slices = (
        extract_orthogonal_slices(volume, center_voxel, 1) for volume in (scan.corrected_t1, gm, wm)
    )
    max_intensity = float(np.percentile(t1_slices, 99.5))
    if (wm_slices > 0.5).any():
        max_intensity = 1.3 * float(np.median(t1_slices[wm_slices > 0.5]))
    return render_contour_jpeg(
        t1_slices, max_intensity, [gm_slices + wm_slices > 0.5, wm_slices > 0.5]
    )
