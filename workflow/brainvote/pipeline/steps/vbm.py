"""Steps of rules/vbm.smk: segment each T1 scan and normalize it to MNI space."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from brainvote.pipeline.step import Resources, Settings, Wildcards, step

if TYPE_CHECKING:
    from brainvote.pipeline.plan import Plan


def _get_engine_version(plan: Plan) -> str:
    return plan.vbm.engine_version


def _get_t1_settings(plan: Plan, wildcards: Wildcards) -> Settings:
    t1 = plan.vbm.get_user_files(wildcards.scan)["T1"]
    return {"t1": t1, "voxel_size": plan.vbm.config["voxel_size"]}


@step(resources=Resources.from_constants(memory_mb=3000, minutes=5), cached=True)
def prepare_priors(priors: Path) -> None:
    """Save the ICBM152 template and tissue priors in the form that the built-in engine uses."""
    from brainvote.imaging.vbm.segmentation import TissueTemplate

    TissueTemplate.from_icbm152().save(priors)


@step(
    _get_t1_settings,
    resources=Resources.from_constants(memory_mb=3000, minutes=10),
    tool_version=_get_engine_version,
    cached=True,
)
def normalize_scan(
    t1: Path, priors: Path, maps: list[Path], metrics: Path, voxel_size: float
) -> None:
    """Segment, register and modulate one T1 scan with the built-in engine."""
    from brainvote.imaging.core.volume import Volume
    from brainvote.imaging.vbm.normalization import normalize_t1
    from brainvote.imaging.vbm.outputs import save_normalized_scan
    from brainvote.imaging.vbm.segmentation import TissueTemplate

    normalized_scan = normalize_t1(Volume.read(t1), TissueTemplate.load(priors), voxel_size)
    save_normalized_scan(normalized_scan, maps, metrics)


@step(
    lambda plan, wildcards: {
        **_get_t1_settings(plan, wildcards),
        "spm_settings": plan.vbm.get_spm_settings(),
    },
    resources=Resources.from_constants(memory_mb=4000, minutes=30),
    tool_version=_get_engine_version,
    cached=True,
)
def segment_with_spm(
    t1: Path, segmentation: Path, spm_settings: dict[str, str], voxel_size: float
) -> None:
    """Run SPM's Segment on a copy of one T1 scan, in the directory `segmentation`."""
    from brainvote.imaging.core.volume import Volume
    from brainvote.imaging.vbm import spm

    spm.segment_with_spm(Volume.read(t1), segmentation, spm_settings, voxel_size)


@step(
    lambda plan, wildcards: {"spm_settings": plan.vbm.get_spm_settings()},
    resources=Resources(memory_mb=4000, input_copy_count=0, minutes=30, minutes_per_100_scans=600),
    tool_version=_get_engine_version,
    cached=True,
)
def create_dartel_template(
    segmentations: list[Path], templates: Path, spm_settings: dict[str, str]
) -> None:
    """Create DARTEL's templates in the directory `templates`, or copy the user's there."""
    from brainvote.imaging.vbm import spm

    spm.create_dartel_template(segmentations, templates, spm_settings)


@step(
    lambda plan, wildcards: {
        "scan_index": plan.vbm.dartel_indices.get(wildcards.scan),
        "spm_settings": plan.vbm.get_spm_settings(),
        "voxel_size": plan.vbm.config["voxel_size"],
    },
    resources=Resources.from_constants(memory_mb=4000, minutes=30, input_copy_count=0),
    tool_version=_get_engine_version,
    cached=True,
)
def normalize_with_spm(
    segmentation: Path,
    templates: Path,
    maps: list[Path],
    metrics: Path,
    scan_index: int | None,
    spm_settings: dict[str, str],
    voxel_size: float,
) -> None:
    """Warp one scan to MNI space with DARTEL, and modulate it.

    `scan_index` is the scan's index among those that built `templates`, or None if it is not one.
    """
    from brainvote.imaging.vbm import spm
    from brainvote.imaging.vbm.outputs import save_normalized_scan

    scan = spm.normalize_with_spm(segmentation, templates, scan_index, spm_settings, voxel_size)
    save_normalized_scan(scan, maps, metrics)


@step(lambda plan, wildcards: {"scans": plan.vbm.list_scan_ids()})
def collect_tissue_metrics(
    scan_metrics: list[Path], quality: Path, volumes: Path, scans: list[dict[str, str]]
) -> None:
    """Collect each scan's quality metrics, and write the table of tissue volumes."""
    import numpy as np

    from brainvote.imaging.vbm.outputs import VbmScanMetrics
    from brainvote.imaging.vbm.quality_control import T1QualityMetrics
    from brainvote.utils.io import write_tsv

    records = [vars(VbmScanMetrics.load(path)) for path in scan_metrics]
    metrics = T1QualityMetrics(
        ids=np.array([scan["id"] for scan in scans]),
        visits=np.array([scan["visit"] for scan in scans]),
        **{name: np.array([record[name] for record in records]) for name in records[0]},
    )
    metrics.save(quality)
    columns = {"id": metrics.ids, "visit": metrics.visits, **metrics.get_tissue_volumes()}
    write_tsv(volumes, list(columns), zip(*columns.values(), strict=True))
