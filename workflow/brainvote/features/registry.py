"""The `FeatureSource` protocols and the registry `SOURCES`.

A group's `settings` are its section under `groups` in the config. They contain exactly one key of
`SOURCES`, which selects the source.

The registry holds metadata and imports each implementation on demand. It is excluded from code
hashes, so adding an entry reruns no job; a job that reads features hashes `SourceEntry.module`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol, cast

if TYPE_CHECKING:
    from brainvote.dataset.cohort import Cohort
    from brainvote.dataset.scan import Scan
    from brainvote.features.group import FeatureLayout
    from brainvote.features.source_data import SourceData


class FeatureSource(Protocol):
    """The origin of a group's features. An implementation is constructed without arguments."""

    def list_stored_keys(self, settings: Mapping[str, Any]) -> Sequence[str]:
        """Return the keys that a model file keeps. Their values must identify no subject."""

    def describe_source(self, settings: Mapping[str, Any]) -> str:
        """Return a one-line description for the console and the report."""


class FileSource(FeatureSource, Protocol):
    """A source that reads features from the user's files.

    Attributes
    ----------
    path_keys
        Keys whose relative paths `brainvote predict` resolves against its search directories.
    overridable_keys
        Keys that `brainvote predict --sources` may set. They must affect no feature's definition.
    is_table
        Whether the files may hold measurements that do not come from scans, such as test scores.
    """

    path_keys: Sequence[str]
    overridable_keys: Sequence[str]
    is_table: bool

    def list_sheet_columns(self, settings: Mapping[str, Any]) -> list[str]:
        """Return the sample sheet columns whose cells fill the source's path patterns."""

    def resolve_settings(
        self, name: str, settings: Mapping[str, Any], columns: Mapping[str, str], cohort: "Cohort"
    ) -> dict[str, Any]:
        """Return the settings whose defaults depend on the group's `name` or on its files.

        They are added to `settings` before reading, so that the check, the job and the model file
        agree on them.
        """

    def read_features(
        self, settings: Mapping[str, Any], columns: Mapping[str, str], scans: Sequence["Scan"]
    ) -> "SourceData":
        """Read the features of a study's scans.

        Parameters
        ----------
        settings
            The group's section of the config.
        columns
            The config's `columns`: the names of the id, visit and label columns.
        scans
            Scans to read. In a job, their cells are limited to `list_sheet_columns`.

        Returns
        -------
        SourceData
            Also lists the missing scans and the errors that did not prevent reading.

        Raises
        ------
        InputError
            If nothing can be read.
        """

    def read_new_features(
        self,
        settings: Mapping[str, Any],
        columns: Mapping[str, str],
        scans: Sequence["Scan"],
        layout: "FeatureLayout",
    ) -> "SourceData":
        """Read the features of new subjects, as `read_features` does for a study.

        The result has exactly the features in `layout`, or else an error. A scan's values must
        not depend on the other scans.
        """


class DerivedSource(FeatureSource, Protocol):
    """A source whose features jobs compute from the images of an imaging stage.

    Attributes
    ----------
    feature_count
        Number of features, or 0 if it depends on the images.
    """

    feature_count: int

    def validate_measure(self, measure: str) -> None:
        """Raise `InputError` if the source is undefined for a map that its stage provides."""


@dataclass(frozen=True)
class SourceEntry:
    """The metadata of one source.

    Attributes
    ----------
    module, class_name
        Location of the implementation.
    example
        Minimal settings, shown in error messages and in the manual.
    is_voxelwise
        Whether each feature is a voxel.
    stages
        Imaging stages whose maps a `DerivedSource` accepts; empty for a `FileSource`.
    """

    module: str
    class_name: str
    example: str
    is_voxelwise: bool = False
    stages: tuple[str, ...] = ()


# An optional entry of a model file's config: by group, the confounds that its source provided.
COVARIATE_SOURCES_KEY = "covariate_sources"

_DERIVED_MODULE = "brainvote.features.derived_groups"

SOURCES = {
    "table": SourceEntry("brainvote.features.tables", "TableSource", "{table: fa.csv}"),
    "freesurfer": SourceEntry(
        "brainvote.features.freesurfer", "FreeSurferSource", "{freesurfer: ..., measure: volume}"
    ),
    "cat12": SourceEntry("brainvote.features.cat12", "Cat12Source", "{cat12: ..., atlas: ...}"),
    "maps": SourceEntry(
        "brainvote.features.maps", "MapSource", "{maps: ..., mask: ...}", is_voxelwise=True
    ),
    "tbss": SourceEntry(
        _DERIVED_MODULE, "SkeletonSource", "{tbss: FA}", is_voxelwise=True, stages=("tbss",)
    ),
    "regions": SourceEntry(
        _DERIVED_MODULE, "RegionSource", "{regions: GM}", stages=("vbm", "tbss")
    ),
    "texture": SourceEntry(_DERIVED_MODULE, "TextureSource", "{texture: GM}", stages=("vbm",)),
    "voxels": SourceEntry(
        _DERIVED_MODULE, "VoxelSource", "{voxels: GM}", is_voxelwise=True, stages=("vbm",)
    ),
}


def get_source_name(settings: Mapping[str, Any]) -> str:
    """Return the key of `SOURCES` in a group's `settings`."""
    for name in SOURCES:
        if name in settings:
            return name
    raise ValueError(f"settings={dict(settings)} has none of the source keys {list(SOURCES)}.")


def get_source_entry(settings: Mapping[str, Any]) -> SourceEntry:
    """Return the registry entry that a group's `settings` select."""
    return SOURCES[get_source_name(settings)]


def is_file_based(settings: Mapping[str, Any]) -> bool:
    """Return whether a group's `settings` select a `FileSource`."""
    return not get_source_entry(settings).stages


def load_source(settings: Mapping[str, Any]) -> FeatureSource:
    """Import and construct the source that a group's `settings` select."""
    entry = get_source_entry(settings)
    return getattr(import_module(entry.module), entry.class_name)()


def load_file_source(settings: Mapping[str, Any]) -> FileSource:
    """Load the source of a group for which `is_file_based` is true."""
    return cast(FileSource, load_source(settings))


def load_derived_source(settings: Mapping[str, Any]) -> DerivedSource:
    """Load the source of a group for which `is_file_based` is false."""
    return cast(DerivedSource, load_source(settings))


def select_stored_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of a group's `settings` that a model file keeps, sorted by key."""
    keys = load_source(settings).list_stored_keys(settings)
    return {key: settings[key] for key in sorted(keys) if key in settings}
