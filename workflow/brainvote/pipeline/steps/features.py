"""Steps of rules/features.smk: build each feature group from its source."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from shutil import copyfile
from typing import TYPE_CHECKING, Any

from brainvote.dataset.scan import SCAN_ROLES, Scan
from brainvote.features.registry import get_source_entry, load_file_source
from brainvote.pipeline import paths
from brainvote.pipeline.step import COHORT_IMAGE_RESOURCES, FileParameter, Settings, Wildcards, step

if TYPE_CHECKING:
    from brainvote.pipeline.plan import Plan
    from brainvote.utils.typing import FloatArray


def get_projection_path(plan: Plan, wildcards: Wildcards) -> str:
    """Return the skeleton projection of the group's measure."""
    return paths.PROJECTION.format(measure=plan.study.imaging_groups[wildcards.group].measure)


def list_computed_maps(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the VBM maps of the group's measure, if jobs compute them."""
    return plan.vbm.list_computed_maps(plan.study.imaging_groups[wildcards.group].measure)


def get_mask_path(plan: Plan, wildcards: Wildcards) -> str:
    """Return the mask of the voxels that the group can use."""
    group = plan.study.imaging_groups[wildcards.group]
    if group.stage == "tbss":
        return paths.SKELETON_MASK
    return paths.GM_MASK if (group.kind, group.measure) == ("voxels", "GM") else paths.BRAIN_MASK


def get_map_settings(plan: Plan, wildcards: Wildcards, *source_keys: str) -> Settings:
    """Return every scan's ID and VBM map, and the group's config values for `source_keys`."""
    group = plan.study.imaging_groups[wildcards.group]
    options = {key: group.source[key] for key in source_keys}
    return {"maps": plan.vbm.list_maps(group.measure), "scans": plan.vbm.list_scan_ids(), **options}


def _get_source_settings(plan: Plan, wildcards: Wildcards) -> Settings:
    group, scans = plan.study.groups[wildcards.group], plan.study.cohort.scans
    sheet_columns = load_file_source(group.source).list_sheet_columns(group.source)
    names = [name.casefold() for name in sheet_columns]
    # The cells and line numbers only locate the values, so they are not part of the digest.
    scans_with_cells = [
        replace(scan, label="", cells={name: scan.cells[name] for name in names}) for scan in scans
    ]
    scan_ids = json.dumps([[scan.id, scan.visit] for scan in scans])
    return {
        "source": FileParameter(group.source, group.compute_fingerprint(scans), group.files),
        "columns": {
            role: name for role, name in plan.config["columns"].items() if role in SCAN_ROLES
        },
        "scans": FileParameter(scans_with_cells, scan_ids),
    }


def _list_source_modules(plan: Plan, wildcards: Wildcards) -> list[str]:
    return [get_source_entry(plan.study.groups[wildcards.group].source).module]


@step(_get_source_settings, resources=COHORT_IMAGE_RESOURCES, code_roots=_list_source_modules)
def read_features(
    features: Path, source: dict[str, Any], columns: dict[str, str], scans: list[Scan]
) -> None:
    """Read one feature group from the user's table or maps."""
    from brainvote.features.sources import read_source_features

    read_source_features(source, columns, scans).to_feature_group(scans).save(features)


@step()
def extract_skeleton_features(projection: Path, features: Path) -> None:
    """Use one measure's skeleton voxels as a feature group."""
    from brainvote.utils.io import write_atomically

    with write_atomically(features) as temporary_path:
        copyfile(projection, temporary_path)


@step()
def compute_tract_means(projection: Path, atlas: Path, features: Path) -> None:
    """Compute one measure's mean in each atlas region of the skeleton."""
    from brainvote.features.atlas import Atlas, compute_region_means
    from brainvote.features.group import FeatureGroup

    skeleton, parcellation = FeatureGroup.load(projection), Atlas.load(atlas)
    regions = parcellation.regions[tuple(skeleton.voxels.T)]
    rows = (compute_region_means(row, regions, len(parcellation.names)) for row in skeleton.values)
    scans = [
        {"id": subject_id, "visit": visit}
        for subject_id, visit in zip(skeleton.ids, skeleton.visits, strict=True)
    ]
    FeatureGroup.from_rows(scans, parcellation.names, rows).save(features)


@step(get_map_settings, resources=COHORT_IMAGE_RESOURCES)
def compute_tissue_volumes(
    maps: list[Path], atlas: Path, features: Path, scans: list[dict[str, str]]
) -> None:
    """Compute one tissue's volume in each atlas region."""
    from brainvote.features.atlas import Atlas, compute_region_volumes
    from brainvote.features.group import FeatureGroup
    from brainvote.imaging.core.volume import Volume

    parcellation = Atlas.load(atlas)
    regions = parcellation.regions.ravel(order="F")
    volumes = (Volume.read(path).replace_nonfinite() for path in maps)
    rows = (
        compute_region_volumes(volume.flat_values, regions, len(parcellation.names), volume.grid)
        for volume in volumes
    )
    FeatureGroup.from_rows(scans, parcellation.names, rows).save(features)


@step(
    lambda plan, wildcards: get_map_settings(plan, wildcards, "smoothing"),
    resources=COHORT_IMAGE_RESOURCES,
)
def extract_voxel_features(
    maps: list[Path], mask: Path, features: Path, smoothing: float, scans: list[dict[str, str]]
) -> None:
    """Smooth each map, and use its voxels inside `mask` as a feature group."""
    import numpy as np

    from brainvote.features.group import FeatureGroup
    from brainvote.features.source_data import check_group_size
    from brainvote.imaging.core.smoothing import smooth_gaussian
    from brainvote.imaging.core.volume import Volume

    mask_volume = Volume.read(mask)
    grid, voxels = mask_volume.grid, np.argwhere(mask_volume.values)
    check_group_size(mask, len(scans), len(voxels))
    smoothed_maps = (smooth_gaussian(Volume.read(path).values, grid, smoothing) for path in maps)
    rows = (values[tuple(voxels.T)] for values in smoothed_maps)
    FeatureGroup.from_voxel_rows(scans, voxels, grid, rows).save(features)


@step(
    lambda plan, wildcards: get_map_settings(plan, wildcards, "levels"),
    resources=COHORT_IMAGE_RESOURCES,
)
def compute_texture_features(
    maps: list[Path], mask: Path, features: Path, levels: int, scans: list[dict[str, str]]
) -> None:
    """Compute the 303 co-occurrence features of each map, quantized to `levels` grey levels."""
    import numpy as np

    from brainvote.features import texture
    from brainvote.features.group import FeatureGroup
    from brainvote.features.texture_names import TEXTURE_FEATURE_NAMES
    from brainvote.imaging.core.volume import Volume

    is_inside = Volume.read(mask).values > 0

    def compute_row(path: Path, scan: dict[str, str]) -> FloatArray:
        volume = Volume.read(path).replace_nonfinite()
        name = f"{path} ({Scan(scan['id'], scan['visit'])})"
        return texture.compute_texture_features(volume.values, volume.grid, is_inside, name, levels)

    rows = map(compute_row, maps, scans)
    FeatureGroup.from_rows(scans, np.array(TEXTURE_FEATURE_NAMES), rows).save(features)


@step()
def find_tbss_near_duplicates(projection: Path, near_duplicates: Path) -> None:
    """Find the subjects with near-duplicate FA skeletons."""
    from brainvote.features.duplicates import sample_feature_indices
    from brainvote.features.group import FeatureGroup

    skeleton = FeatureGroup.load(projection)
    values = skeleton.values[:, sample_feature_indices(len(skeleton.names))]
    _save_near_duplicates(near_duplicates, "FA skeletons", values, skeleton.ids.tolist())


@step(
    lambda plan, wildcards: {"maps": plan.vbm.list_maps("GM"), "scans": plan.vbm.list_scan_ids()},
    resources=COHORT_IMAGE_RESOURCES,
)
def find_vbm_near_duplicates(
    maps: list[Path], mask: Path, near_duplicates: Path, scans: list[dict[str, str]]
) -> None:
    """Find the subjects with near-duplicate grey-matter maps."""
    import numpy as np

    from brainvote.features.duplicates import sample_feature_indices
    from brainvote.imaging.core.volume import Volume

    voxels = np.flatnonzero(Volume.read(mask).flat_values)
    voxels = voxels[sample_feature_indices(len(voxels))]
    values = np.array([Volume.read(path).replace_nonfinite().flat_values[voxels] for path in maps])
    subject_ids = [scan["id"] for scan in scans]
    _save_near_duplicates(near_duplicates, "grey-matter maps", values, subject_ids)


def _save_near_duplicates(
    path: Path, description: str, values: FloatArray, subject_ids: list[str]
) -> None:
    """Write the near-duplicates among the rows of `values` as the JSON of a `Dependence`."""
    from dataclasses import asdict

    from brainvote.dataset.clusters import Dependence
    from brainvote.features.duplicates import find_near_duplicates
    from brainvote.utils.io import write_atomically

    pairs = find_near_duplicates(values, subject_ids)
    dependence = Dependence.from_links(f"near-duplicate {description}", pairs)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(asdict(dependence)), encoding="utf-8")
