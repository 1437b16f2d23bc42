"""Steps of rules/references.smk: quality control, and the reference images of a cohort.

The references (template, skeleton, masks and atlases) are stored in the model file, so these steps
do not run for new subjects.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from brainvote.pipeline import paths
from brainvote.pipeline.step import (
    COHORT_IMAGE_RESOURCES,
    FileParameter,
    Resources,
    Settings,
    Wildcards,
    step,
)
from brainvote.pipeline.steps.tbss import (
    ScanMaps,
    get_engine_version,
    get_skeleton_settings,
    list_engine_modules,
)
from brainvote.utils.errors import JobError

if TYPE_CHECKING:
    from brainvote.imaging.core.volume import Volume
    from brainvote.imaging.tbss.quality_control import FaAccumulator
    from brainvote.pipeline.plan import Plan


@step(lambda plan, wildcards: {"source": plan.tbss.references["template"]})
def copy_template(source: Path, template: Path) -> None:
    """Save the user's FA template in LAS orientation."""
    from brainvote.imaging.core.volume import Volume, save_volume

    save_volume(template, Volume.read(source).replace_nonfinite())


@step(
    lambda plan, wildcards: {
        "scans": [
            plan.tbss.get_native_maps(stem, "FA") for stem in plan.tbss.select_template_scans()
        ]
    },
    resources=Resources.from_constants(memory_mb=4000, minutes=60),
    cached=True,
)
def build_template(template: Path, scans: list[dict[str, str]]) -> None:
    """Build an FA template in MNI space. `scans` has the paths of each scan's maps."""
    from brainvote.imaging.core.volume import save_volume
    from brainvote.imaging.tbss.diffusion import erode_fa, read_measure
    from brainvote.imaging.tbss.template import build_fa_template

    maps = (read_measure("FA", files) for files in scans)
    save_volume(template, build_fa_template([fa.with_values(erode_fa(fa.values)) for fa in maps]))


def get_fa_quality_settings(plan: Plan, wildcards: Wildcards) -> Settings:
    """Return every scan's aligned FA map."""
    return {"scans": plan.tbss.list_scan_maps("FA")}


def save_fa_quality(
    path: Path,
    scans: Sequence[ScanMaps],
    accumulator: FaAccumulator,
    reference: Volume,
    diagnostics: Sequence[Path],
    thumbnails: Any,
) -> None:
    """Save the quality metrics of the FA maps in `accumulator`, compared with `reference`."""
    import numpy as np

    from brainvote.imaging.tbss.engine import RegistrationDiagnostics
    from brainvote.imaging.tbss.quality_control import TbssQualityMetrics

    registrations = list(map(RegistrationDiagnostics.load, diagnostics))
    if not registrations:
        registrations = [RegistrationDiagnostics(np.array(False), np.array(np.nan))] * len(scans)
    lost_voxels, lost_white_matter = accumulator.compute_coverage_losses()
    TbssQualityMetrics(
        ids=np.array([scan["id"] for scan in scans]),
        visits=np.array([scan["visit"] for scan in scans]),
        fit=accumulator.compute_correlations(reference),
        min_jacobian=np.array([registration.min_jacobian for registration in registrations]),
        misoriented=np.array([registration.misoriented for registration in registrations]),
        thumbnails=np.array(thumbnails),
        lost_voxels=lost_voxels,
        lost_white_matter=lost_white_matter,
    ).save(path)


@step(get_fa_quality_settings, resources=COHORT_IMAGE_RESOURCES)
def compute_mean_fa(
    template: Path | None,
    diagnostics: list[Path],
    mean: Path,
    mask: Path,
    quality: Path,
    scans: list[ScanMaps],
) -> None:
    """Compute the mean FA, the common mask and each scan's quality metrics.

    Maps that the user aligned have neither `template` nor `diagnostics`.
    """
    from brainvote.imaging.core.volume import Volume, save_volume
    from brainvote.imaging.tbss.diffusion import read_measure, threshold_background
    from brainvote.imaging.tbss.quality_control import FaAccumulator

    accumulator = FaAccumulator(read_measure("FA", scan["files"]) for scan in scans)
    if template:
        reference = threshold_background(Volume.read(template))
    else:
        reference = accumulator.compute_majority_mean()
    thumbnails = accumulator.render_thumbnails(reference)
    save_fa_quality(quality, scans, accumulator, reference, diagnostics, thumbnails)
    save_volume(mean, accumulator.compute_mean())
    save_volume(mask, accumulator.compute_common_mask())


@step(
    lambda plan, wildcards: get_skeleton_settings(
        plan,
        engine=plan.tbss.config["engine"],
        references={
            role: file for role, file in plan.tbss.references.items() if role != "template"
        },
    ),
    resources=Resources.from_constants(memory_mb=2000, minutes=15),
    code_roots=list_engine_modules,
    tool_version=get_engine_version,
)
def compute_skeleton(
    mean: Path,
    mask: Path,
    directory: Path,
    engine: str,
    threshold: float,
    references: dict[str, Path],
) -> None:
    """Save the skeleton, its distance map and the mask of tubular tracts in `directory`.

    `references` may hold a `skeleton`, a `tube_mask` and an `fsl_tube_mask` to use instead.
    """
    from brainvote.imaging.core.volume import Volume
    from brainvote.imaging.tbss.engine import load_tbss_engine
    from brainvote.imaging.tbss.skeleton import Skeleton, find_skeleton_voxels, read_custom_skeleton

    mean_fa, brain, tbss_engine = Volume.read(mean), Volume.read(mask), load_tbss_engine(engine)
    if "skeleton" in references:
        skeleton = brain.with_values(read_custom_skeleton(references["skeleton"]).values)
    else:
        skeleton = tbss_engine.compute_skeleton(mean_fa)
    voxels = find_skeleton_voxels(skeleton, threshold)
    if not brain.values[tuple(voxels.T)].any():
        raise JobError(
            f"No voxel that all scans share has a skeleton above {threshold:g}. Lower "
            "`tbss.threshold`, and check that the scans cover the same part of the brain."
        )
    skeleton_mask, distances = tbss_engine.compute_distance_map(skeleton, brain, threshold)
    tube_mask = _load_tube_mask(brain, references)
    Skeleton(mean_fa, brain, skeleton, skeleton_mask, distances, tube_mask).save(directory)


def _load_tube_mask(brain: Volume, references: dict[str, Path]) -> Volume:
    """Return the user's mask, else FSL's if `brain` is in MNI space, else the built-in one."""
    from brainvote.imaging.core.mni import is_in_mni_space
    from brainvote.imaging.core.volume import Volume, resample_mask
    from brainvote.imaging.tbss.skeleton import build_lower_cingulum_mask

    path = references.get("tube_mask")
    if not path and is_in_mni_space(brain):
        path = references.get("fsl_tube_mask")
    if not path:
        return build_lower_cingulum_mask(brain)
    mask = Volume.read(path).replace_nonfinite()
    return brain.with_values(resample_mask(abs(mask.values) >= 0.5, mask.grid, brain.grid))


def get_map_quality_settings(plan: Plan, wildcards: Wildcards) -> Settings:
    """Return every scan's ID and grey-matter map."""
    return {"scans": plan.vbm.list_scan_ids(), "maps": plan.vbm.list_maps("GM")}


def save_map_quality(
    path: Path, scans: Sequence[dict[str, str]], correlations: Sequence[float], thumbnails: Any
) -> None:
    """Save the quality metrics of precomputed maps, which have no registration diagnostics."""
    import numpy as np

    from brainvote.imaging.vbm.quality_control import MapQualityMetrics

    MapQualityMetrics(
        ids=np.array([scan["id"] for scan in scans]),
        visits=np.array([scan["visit"] for scan in scans]),
        fit=np.array(correlations),
        min_jacobian=np.full(len(scans), np.nan),
        misoriented=np.zeros(len(scans), bool),
        thumbnails=np.array(thumbnails),
    ).save(path)


@step(get_map_quality_settings, resources=COHORT_IMAGE_RESOURCES)
def compute_map_quality(maps: list[Path], quality: Path, scans: list[dict[str, str]]) -> None:
    """Compare each precomputed grey-matter map with the cohort's mean."""
    from brainvote.imaging.core.volume import Volume, compute_correlation
    from brainvote.imaging.quality_control import (
        extract_orthogonal_slices,
        find_center_voxel,
        render_contour_jpeg,
        scale_slice_image,
    )
    from brainvote.imaging.vbm.masks import average_maps

    mean = average_maps(maps)
    center, max_value = find_center_voxel(mean), float(mean.values.max())
    contours = [scale_slice_image(extract_orthogonal_slices(mean, center)) > max_value / 3]
    correlations, thumbnails = [], []
    for path in maps:
        volume = Volume.read(path).replace_nonfinite()
        correlations.append(compute_correlation(volume.flat_values, mean.flat_values))
        slices = scale_slice_image(extract_orthogonal_slices(volume, center))
        thumbnails.append(render_contour_jpeg(slices, max_value, contours))
    save_map_quality(quality, scans, correlations, thumbnails)


def _get_quality_check_settings(plan: Plan, wildcards: Wildcards) -> Settings:
    stage = getattr(plan, wildcards.stage)
    scans = stage.scans.values()
    return {
        # Not an output of the rule, because Snakemake removes the outputs of a failed job.
        "page": paths.QUALITY_PAGE.format(stage=stage.name),
        "image_kind": stage.image_kind,
        "limits": stage.get_quality_limits(),
        "accepted": [str(scan) for scan in scans if scan.is_listed_in(stage.config["accept"])],
    }


@step(_get_quality_check_settings)
def check_scan_quality(
    quality: Path,
    table: Path,
    page: Path,
    image_kind: str,
    limits: dict[str, float],
    accepted: list[str],
) -> None:
    """Write the quality page; then raise `JobError` if a scan fails and is not in `accepted`."""
    from brainvote.report.quality import QUALITY_METRICS_BY_KIND, render_quality_section
    from brainvote.utils.io import write_atomically, write_tsv

    metrics = QUALITY_METRICS_BY_KIND[image_kind].load(quality)
    with write_atomically(page) as temporary_path:
        html = '<!doctype html><meta charset="utf-8">' + str(
            render_quality_section(metrics, limits)
        )
        temporary_path.write_text(html, encoding="utf-8")
    if failures := metrics.describe_failed_scans(limits, accepted):
        names = metrics.scan_names
        lines = [
            f"{len(failures)} of {len(names)} scans failed quality control:",
            *(f"  - {names[index]} {reason}." for index, reason in failures.items()),
            f"Inspect them in {page.absolute()}. Then repair each, list it under `exclude`, or, "
            f"if it is valid, under `{metrics.STAGE}.accept`.",
        ]
        raise JobError("\n".join(lines))
    columns = {"id": metrics.ids, "visit": metrics.visits, **metrics.get_measurements()}
    rows = list(zip(*columns.values(), strict=True))
    write_tsv(table, list(columns), (rows[index] for index in metrics.indices_by_ascending_fit))


@step(
    lambda plan, wildcards: {"maps": plan.vbm.list_maps("GM"), "user_masks": plan.vbm.user_masks},
    resources=COHORT_IMAGE_RESOURCES,
)
def compute_brain_masks(
    maps: list[Path], user_masks: list[Path], mean: Path, gm_mask: Path, brain_mask: Path
) -> None:
    """Average the grey-matter maps, and derive the masks from the mean or from the user's mask."""
    from brainvote.imaging.core.volume import save_volume
    from brainvote.imaging.vbm.masks import average_maps, compute_cohort_masks

    mean_map = average_maps(maps)
    volumes = (mean_map, *compute_cohort_masks(mean_map, *user_masks))
    for path, volume in zip((mean, gm_mask, brain_mask), volumes, strict=True):
        save_volume(path, volume)


def list_atlas_targets(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the image to which the group's atlas is registered, if any."""
    group = plan.study.imaging_groups[wildcards.group]
    return plan.list_atlas_targets(group.stage, group.source)


def _get_atlas_settings(plan: Plan, wildcards: Wildcards) -> Settings:
    group = plan.study.imaging_groups[wildcards.group]
    source = {key: group.source[key] for key in ("atlas", "labels") if key in group.source}
    return {
        "source": FileParameter(source, group.atlas_digest, group.files),
        "covers_grid": group.stage == "vbm",
    }


@step(_get_atlas_settings, resources=Resources.from_constants(memory_mb=3000, minutes=10))
def resample_atlas(
    mask: Path, target: Path | None, atlas: Path, source: dict[str, str], covers_grid: bool
) -> None:
    """Resample a group's atlas to the grid of `mask`, or build cubes if `source` names none.

    The atlas is restricted to `mask` unless `covers_grid` is set. If `target`, the cohort's mean
    grey matter, is given, an MNI152 atlas is first registered to it.
    """
    import numpy as np

    from brainvote.features.atlas import LoadedAtlas, build_cube_atlas, load_atlas
    from brainvote.imaging.core.volume import Volume

    mask_volume = Volume.read(mask)
    grid, is_inside = mask_volume.grid, mask_volume.values > 0
    if "atlas" not in source:
        loaded = LoadedAtlas(build_cube_atlas(grid, is_inside))
    else:
        if target:
            from brainvote.imaging.vbm.normalization import align_grid_to_mni152  # Loads ITK.

            grid = align_grid_to_mni152(Volume.read(target))
        labels = Path(source["labels"]).expanduser() if "labels" in source else None
        loaded = load_atlas(source["atlas"], grid, is_inside | covers_grid, labels)
    loaded.atlas.save(atlas, notes=np.array(loaded.notes, str))
