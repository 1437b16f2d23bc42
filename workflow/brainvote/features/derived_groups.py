"""The sources whose features jobs compute from TBSS or VBM images, and their validation."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from brainvote.config.loading import list_used_groups
from brainvote.config.settings import Config
from brainvote.features.atlas import list_label_files, load_atlas
from brainvote.features.registry import (
    get_source_entry,
    get_source_name,
    is_file_based,
    load_derived_source,
)
from brainvote.features.texture_names import TEXTURE_FEATURE_NAMES
from brainvote.imaging.core.volume import VoxelGrid
from brainvote.imaging.tbss.diffusion import list_available_measures, list_input_maps
from brainvote.imaging.vbm.validation import list_available_maps
from brainvote.utils.disk_cache import compute_files_digest, load_or_compute
from brainvote.utils.errors import InputError, format_suggestion, prefix_errors
from brainvote.utils.hashing import compute_code_hash
from brainvote.utils.io import ArrayRecord, list_image_files
from brainvote.utils.typing import IntArray, StrArray

_STAGE_CONFIG_EXAMPLES = {
    "tbss": "`tbss: {maps: ...}`",
    "vbm": "`vbm: {t1: ...}` or `vbm: {maps: ...}`",
}


class BaseDerivedSource:
    """Defaults for a `DerivedSource`. A subclass sets `stored_keys`."""

    stored_keys: tuple[str, ...]
    feature_count = 0

    def list_stored_keys(self, settings: Mapping[str, Any]) -> Sequence[str]:
        """Return `stored_keys`."""
        return self.stored_keys

    def describe_source(self, settings: Mapping[str, Any]) -> str:
        """Return all settings, as in the config."""
        return ", ".join(f"{key}: {value}" for key, value in settings.items())

    def validate_measure(self, measure: str) -> None:
        """Accept every measure."""


class SkeletonSource(BaseDerivedSource):
    """The `tbss` source: a diffusion measure at each voxel of the skeleton."""

    stored_keys = ("tbss",)


class RegionSource(BaseDerivedSource):
    """The `regions` source: a tissue volume, or a skeleton mean, in each region of an atlas."""

    # A model file embeds the resampled atlas, so it needs none of the atlas's keys.
    stored_keys = ("regions",)

    def validate_measure(self, measure: str) -> None:
        """Reject T1 intensities, which do not sum to a volume."""
        if measure == "T1":
            raise InputError("the T1 image has no volume to sum. Give GM, WM or CSF.")


class TextureSource(BaseDerivedSource):
    """The `texture` source: the co-occurrence features of a VBM map."""

    stored_keys = ("texture", "levels")
    feature_count = len(TEXTURE_FEATURE_NAMES)


class VoxelSource(BaseDerivedSource):
    """The `voxels` source: each brain voxel of a VBM map, optionally smoothed."""

    stored_keys = ("voxels", "smoothing")


@dataclass(frozen=True)
class DerivedGroup:
    """The metadata of a group with a `DerivedSource`.

    Attributes
    ----------
    source
        The group's section of the config.
    kind
        The source's key in `SOURCES`.
    stage
        The imaging stage that provides the maps: "tbss" or "vbm".
    measure
        Name of the map, in the stage's spelling.
    feature_count
        Number of features, or 0 if it is unknown until a job has run.
    files, atlas_digest
        As in `ValidatedAtlas`; empty if the group names no atlas.
    """

    source: Mapping[str, Any]
    kind: str
    stage: str
    measure: str
    feature_count: int = 0
    files: list[Path] = field(default_factory=list)
    atlas_digest: str = ""


def find_derived_groups(config: Config, errors: list[str]) -> dict[str, DerivedGroup]:
    """Resolve the stage and measure of each derived group that a study uses.

    A group whose measure is unavailable is omitted from the result and added to `errors`.
    """
    measures_by_stage = {
        "tbss": list_available_measures(list_input_maps(config["tbss"])),
        "vbm": list_available_maps(config["vbm"]),
    }
    groups = {}
    for name in list_used_groups(config):
        settings = config["groups"][name]
        if is_file_based(settings):
            continue
        with prefix_errors(f"Group {name}", errors):
            stage, measure = _resolve_measure(settings, measures_by_stage)
            source = load_derived_source(settings)
            source.validate_measure(measure)
            groups[name] = DerivedGroup(
                settings, get_source_name(settings), stage, measure, source.feature_count
            )
    return groups


def _resolve_measure(
    settings: Mapping[str, Any], measures_by_stage: Mapping[str, list[str]]
) -> tuple[str, str]:
    """Return the stage and the spelling of the measure that `settings` names in any letter case."""
    key, stages = get_source_name(settings), get_source_entry(settings).stages
    requested = settings[key]
    choices = [(stage, measure) for stage in stages for measure in measures_by_stage[stage]]
    if not choices:
        examples = ", or ".join(_STAGE_CONFIG_EXAMPLES[stage] for stage in stages)
        raise InputError(f"`{key}: {requested}` needs images. Add {examples}.")
    for stage, measure in choices:
        if measure.casefold() == requested.casefold():
            return stage, measure
    measures = [measure for _, measure in choices]
    if requested.upper() == "AD" and "LD" in measures:
        raise InputError(f"axial diffusivity is called LD here. Write `{key}: LD`.")
    raise InputError(
        f"`{key}` names '{requested}', which has no map. {format_suggestion(requested, measures)}"
    )


@dataclass(frozen=True)
class ValidatedAtlas:
    """The metadata of an atlas: its number of regions, its files and a digest of their bytes."""

    region_count: int = 0
    files: list[Path] = field(default_factory=list)
    atlas_digest: str = ""


@dataclass(frozen=True)
class _AtlasMetadata(ArrayRecord):
    """The cached result of loading an atlas."""

    region_count: IntArray
    files: StrArray


def validate_atlas(settings: Mapping[str, Any], grid: VoxelGrid) -> ValidatedAtlas:
    """Load an atlas on a coarse version of `grid`, or reuse the cached result.

    Parameters
    ----------
    settings
        Config section with the key `atlas` and, optionally, `labels`.
    grid
        The grid of the maps, or an approximation of it.

    Raises
    ------
    InputError
        If the atlas is invalid or does not overlap `grid`.
    """
    coarse_grid = grid.to_coarse_grid()
    label_path = Path(settings["labels"]).expanduser() if "labels" in settings else None

    @cache
    def read_metadata() -> _AtlasMetadata:
        mask = np.ones(coarse_grid.shape, bool)
        loaded = load_atlas(settings["atlas"], coarse_grid, mask, label_path)
        return _AtlasMetadata(np.array(len(loaded.atlas.names)), np.array(loaded.files, str))

    def load_metadata(files: Sequence[Path]) -> _AtlasMetadata:
        return load_or_compute(_AtlasMetadata, files, code_hash, read_metadata, cache_name)

    path = Path(settings["atlas"]).expanduser()
    candidate_files = list_image_files(path) + list_label_files(path) if path.is_file() else []
    locations = [path, label_path, os.getenv("NILEARN_DATA")]
    cache_name = f"{locations}{coarse_grid.shape}{coarse_grid.affine.tolist()}"
    code_hash = compute_code_hash(load_atlas.__module__)
    # The list of files is cached too, since nilearn takes seconds to locate them.
    files = list(map(Path, load_metadata(candidate_files).files))
    if not all(map(Path.exists, files)):
        files = list(map(Path, read_metadata().files))
    region_count = int(load_metadata(files).region_count)
    return ValidatedAtlas(region_count, files, compute_files_digest(files))


def validate_group_atlas(group: DerivedGroup, grid: VoxelGrid) -> DerivedGroup:
    """Return `group` with the result of `validate_atlas`, if it names an atlas."""
    if "atlas" not in group.source:
        return group
    atlas = validate_atlas(group.source, grid)
    return replace(
        group, feature_count=atlas.region_count, files=atlas.files, atlas_digest=atlas.atlas_digest
    )
