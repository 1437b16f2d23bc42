"""Steps of rules/tbss.smk: take each diffusion scan to the skeleton."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from brainvote.pipeline import paths
from brainvote.pipeline.step import COHORT_IMAGE_RESOURCES, Resources, Settings, Wildcards, step

if TYPE_CHECKING:
    from brainvote.pipeline.plan import Plan
    from brainvote.utils.typing import FloatArray

# The skeleton's images, by the name under which the FSL engine expects them.
_FSL_IMAGE_NAMES = {
    "mean_FA": "mean_FA",
    "brain": "mean_FA_mask",
    "skeleton": "mean_FA_skeleton",
    "dst": "mean_FA_skeleton_mask_dst",
    "tube": "tube_mask",
}


class ScanMaps(TypedDict):
    """A scan, and the paths of the maps from which a measure is computed, by map name."""

    id: str
    visit: str
    files: dict[str, str]


def list_engine_modules(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the module that `load_tbss_engine` imports."""
    return [f"brainvote.imaging.tbss.{plan.tbss.config['engine']}"]


def get_engine_version(plan: Plan) -> str:
    """Return the version of FSL or greedy."""
    return plan.tbss.engine_version


def get_skeleton_settings(plan: Plan, **other_settings: object) -> Settings:
    """Return the skeleton's directory and FA threshold, with `other_settings`."""
    threshold = plan.tbss.config["threshold"]
    return {"directory": paths.TBSS_DIRECTORY, "threshold": threshold, **other_settings}


@step(
    lambda plan, wildcards: {"files": plan.tbss.get_user_files(wildcards.scan)},
    resources=Resources.from_constants(memory_mb=6000, minutes=20),
    cached=True,
)
def fit_tensors(eigenvalues: list[Path], files: dict[str, str]) -> None:
    """Fit diffusion tensors to one raw scan and save their three eigenvalue maps."""
    from brainvote.imaging.core.volume import save_volume
    from brainvote.imaging.tbss.tensors import fit_eigenvalues

    for path, volume in zip(eigenvalues, fit_eigenvalues(files), strict=True):
        save_volume(path, volume)


@step(
    lambda plan, wildcards: {
        "engine": plan.tbss.config["engine"],
        "files": plan.tbss.get_native_maps(wildcards.scan, "FA"),
    },
    resources=Resources.from_constants(memory_mb=3000, minutes=15),
    code_roots=list_engine_modules,
    tool_version=get_engine_version,
    cached=True,
)
def register_scan(
    template: Path, aligned: Path, warp: Path, diagnostics: Path, engine: str, files: dict[str, str]
) -> None:
    """Erode one scan's FA and register it to the template."""
    import numpy as np

    from brainvote.imaging.core.pose import Pose
    from brainvote.imaging.core.volume import Volume, save_volume
    from brainvote.imaging.tbss.diffusion import erode_fa, read_measure, threshold_background
    from brainvote.imaging.tbss.engine import RegistrationDiagnostics, load_tbss_engine

    fa, target = read_measure("FA", files), Volume.read(template)
    pose = Pose.estimate(fa.with_values(erode_fa(fa.values)), threshold_background(target))
    aligned_fa, min_jacobian = load_tbss_engine(engine).register_fa(fa, target, pose, warp)
    save_volume(aligned, aligned_fa)
    RegistrationDiagnostics(np.array(pose.misoriented), np.array(min_jacobian)).save(diagnostics)


@step(
    lambda plan, wildcards: get_skeleton_settings(
        plan,
        measure=wildcards.measure,
        has_custom_skeleton="skeleton" in plan.tbss.references,
        aligned_files=plan.tbss.get_aligned_maps(wildcards.scan),
        files=plan.tbss.get_native_maps(wildcards.scan, wildcards.measure),
    ),
    resources=Resources.from_constants(memory_mb=1500, minutes=5),
    tool_version=get_engine_version,
    cached=True,
)
def project_scan(
    directory: Path,
    warp: Path | None,
    row: Path,
    measure: str,
    threshold: float,
    has_custom_skeleton: bool,
    aligned_files: dict[str, str],
    files: dict[str, str],
) -> None:
    """Project one measure of one scan onto the skeleton in `directory`, with FSL."""
    from brainvote.imaging.core.volume import Volume
    from brainvote.imaging.tbss import fsl
    from brainvote.imaging.tbss.diffusion import read_measure
    from brainvote.imaging.tbss.skeleton import find_skeleton_voxels, get_skeleton_image_path
    from brainvote.utils.io import save_array

    images: dict[str, Volume | Path] = {
        stem: get_skeleton_image_path(directory, name) for stem, name in _FSL_IMAGE_NAMES.items()
    }
    images["FA"] = read_measure("FA", aligned_files)
    if measure != "FA":
        images["other"] = read_measure(measure, files)
        if warp:
            images["warp"] = warp
    skeleton = Volume.read(get_skeleton_image_path(directory, "mean_FA_skeleton"))
    voxels = find_skeleton_voxels(skeleton, threshold)
    projection = fsl.project_onto_skeleton(images, threshold, has_custom_skeleton)
    save_array(row, projection.values[tuple(voxels.T)])


@step(lambda plan, wildcards: get_skeleton_settings(plan, scans=plan.tbss.list_scan_ids()))
def stack_projections(
    directory: Path,
    rows: list[Path],
    projection: Path,
    threshold: float,
    scans: list[dict[str, str]],
) -> None:
    """Stack the scans' projections of one measure into a feature group."""
    import numpy as np

    from brainvote.features.group import FeatureGroup
    from brainvote.imaging.core.volume import Volume
    from brainvote.imaging.tbss.skeleton import find_skeleton_voxels, get_skeleton_image_path

    skeleton = Volume.read(get_skeleton_image_path(directory, "mean_FA_skeleton"))
    voxels = find_skeleton_voxels(skeleton, threshold)
    FeatureGroup.from_voxel_rows(scans, voxels, skeleton.grid, map(np.load, rows)).save(projection)


@step(
    lambda plan, wildcards: get_skeleton_settings(plan, scans=plan.tbss.list_scan_maps("FA")),
    resources=COHORT_IMAGE_RESOURCES,
)
def project_fa(
    directory: Path, projection: Path, positions: Path, threshold: float, scans: list[ScanMaps]
) -> None:
    """Project every scan's FA onto the skeleton, and save the source position of each value."""
    import numpy as np

    from brainvote.features.group import FeatureGroup
    from brainvote.imaging.tbss import builtin
    from brainvote.imaging.tbss.diffusion import read_measure
    from brainvote.imaging.tbss.skeleton import Skeleton, find_skeleton_voxels
    from brainvote.utils.io import save_array

    skeleton = Skeleton.load(directory)
    voxels = find_skeleton_voxels(skeleton.mean_FA_skeleton, threshold)
    source_positions = np.empty((len(scans), len(voxels)), np.int32)

    def iter_rows() -> Iterator[FloatArray]:
        maps = (read_measure("FA", scan["files"]) for scan in scans)
        for index, (values, origins) in enumerate(builtin.project_fa(skeleton, threshold, maps)):
            source_positions[index] = origins
            yield values

    FeatureGroup.from_voxel_rows(scans, voxels, skeleton.mean_FA.grid, iter_rows()).save(projection)
    save_array(positions, source_positions)


@step(
    lambda plan, wildcards: get_skeleton_settings(
        plan, measure=wildcards.measure, scans=plan.tbss.list_scan_maps(wildcards.measure)
    ),
    resources=COHORT_IMAGE_RESOURCES,
)
def project_measure(
    directory: Path,
    positions: Path,
    warps: list[Path],
    projection: Path,
    measure: str,
    threshold: float,
    scans: list[ScanMaps],
) -> None:
    """Sample another measure at FA's source positions. `warps` is empty for aligned maps."""
    import numpy as np

    from brainvote.features.group import FeatureGroup
    from brainvote.imaging.core.resampling import Warp
    from brainvote.imaging.core.volume import Volume
    from brainvote.imaging.tbss import builtin
    from brainvote.imaging.tbss.diffusion import read_measure
    from brainvote.imaging.tbss.skeleton import find_skeleton_voxels, get_skeleton_image_path

    mask = Volume.read(get_skeleton_image_path(directory, "mean_FA_mask"))
    skeleton = Volume.read(get_skeleton_image_path(directory, "mean_FA_skeleton"))
    voxels = find_skeleton_voxels(skeleton, threshold)
    rows = (
        builtin.project_measure(
            read_measure(measure, scan["files"]),
            Warp.load(warps[index]) if warps else None,
            mask,
            scan_positions,
        )
        for index, (scan, scan_positions) in enumerate(zip(scans, np.load(positions), strict=True))
    )
    FeatureGroup.from_voxel_rows(scans, voxels, mask.grid, rows).save(projection)


@step()
def export_skeleton_images(projections: list[Path], images: list[Path], scan_order: Path) -> None:
    """Write each measure as one 4D image, as FSL does, and a table of the scans in its order."""
    import numpy as np

    from brainvote.features.group import FeatureGroup
    from brainvote.imaging.core.volume import VoxelGrid, has_brainvote_signature, save_volumes
    from brainvote.utils.io import write_tsv

    def iter_volumes(group: FeatureGroup) -> Iterator[FloatArray]:
        flat_values = np.zeros(np.prod(group.shape), np.float32)
        indices = np.ravel_multi_index(tuple(group.voxels.T), tuple(group.shape), order="F")
        for row in group.values:
            flat_values[indices] = row
            yield flat_values

    # The image of a measure that was removed from the config would not match the new table.
    existing_images = scan_order.parent.glob("all_*_skeletonised.nii.gz")
    for path in filter(has_brainvote_signature, existing_images):
        path.unlink()
    for projection, image in zip(projections, images, strict=True):
        group = FeatureGroup.load(projection)
        grid = VoxelGrid(tuple(group.shape.tolist()), group.affine)
        save_volumes(image, grid, iter_volumes(group), (len(group.ids),))
    write_tsv(scan_order, ["id", "visit"], zip(group.ids, group.visits, strict=True))
