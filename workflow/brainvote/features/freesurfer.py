"""The `freesurfer` source: the stats files in FreeSurfer's or FastSurfer's subject directories."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from brainvote.dataset.cohort import Cohort, find_scan_files
from brainvote.dataset.table_reader import translate_read_errors
from brainvote.features.column_selection import ETIV_NAME, unify_freesurfer_name
from brainvote.features.region_statistics import (
    MissingStatisticsError,
    RegionStatistics,
    RegionStatisticsSource,
    parse_statistic,
)
from brainvote.utils.errors import InputError, format_list

# FastSurfer writes only the later ones if it runs without its surface module.
_SEGMENTATION_FILENAMES = ("aseg.stats", "aseg.VINN.stats", "aseg+DKT.stats")
# In order of preference. FastSurfer writes only the second by default.
_DEFAULT_PARCELLATIONS = ("aparc", "aparc.DKTatlas")
_HEMISPHERES = ("lh", "rh")
# By `measure`: the column of a parcellation's stats file, and the hemisphere's total in its header.
_SURFACE_FIELDS = {
    "thickness": ("ThickAvg", "MeanThickness"),
    "area": ("SurfArea", "WhiteSurfArea"),
    "volume": ("GrayVol", ""),
}
_RESTORE_HINT = "Restore the file, or list the scan under `exclude`."

# Every subject has the same few hundred names.
_unify_name = lru_cache(maxsize=4096)(unify_freesurfer_name)


@dataclass
class StatsFile:
    """The contents of a stats file, under FreeSurfer 7's names.

    Attributes
    ----------
    regions
        The value of each row in one column.
    measures
        The value of each `# Measure` line.
    """

    regions: dict[str, float] = field(default_factory=dict)
    measures: dict[str, float] = field(default_factory=dict)


class FreeSurferSource(RegionStatisticsSource):
    """The `FileSource` with the keys `freesurfer`, `measure`, `parcellation`, and `columns`."""

    source_key = "freesurfer"
    path_keys = overridable_keys = (source_key,)

    def list_stored_keys(self, settings: Mapping[str, Any]) -> Sequence[str]:
        """Omit `columns` and `ignore`, since the feature layout lists the regions."""
        return ("freesurfer", "measure", "parcellation")

    def describe_source(self, settings: Mapping[str, Any]) -> str:
        """Return the path pattern, the parcellation and the measure."""
        parcellation = settings.get("parcellation", "aseg")
        return f"{settings['freesurfer']} ({parcellation} {_get_measure(settings)})"

    def resolve_settings(
        self, name: str, settings: Mapping[str, Any], columns: Mapping[str, str], cohort: Cohort
    ) -> dict[str, Any]:
        """Choose one default parcellation for all scans, since the two share region names."""
        if _get_measure(settings) == "volume" and "parcellation" not in settings:
            return {}
        directories = find_scan_files(settings["freesurfer"], cohort.scans)[0].values()
        if "parcellation" in settings:
            _require_parcellation(directories, settings["parcellation"])
            return {}
        available = (
            parcellation
            for parcellation in _DEFAULT_PARCELLATIONS
            if any(_find_file(path, _list_filenames("lh", parcellation)) for path in directories)
        )
        return {"parcellation": next(available, _DEFAULT_PARCELLATIONS[0])}

    def read_statistics(self, path: Path, settings: Mapping[str, Any]) -> RegionStatistics:
        """Read the segmentation's volumes, or both hemispheres of `parcellation`."""
        if "parcellation" in settings:
            return _read_parcellation(path, settings["parcellation"], _get_measure(settings))
        stats_path = _require_file(path, _SEGMENTATION_FILENAMES)
        stats = read_stats_file(stats_path, "Volume_mm3")
        tiv = stats.measures.get(ETIV_NAME)
        return RegionStatistics(stats.regions, stats.measures, tiv, [stats_path])


def _get_measure(settings: Mapping[str, Any]) -> str:
    """Return the group's `measure` in lower case; raise `InputError` if it is unknown."""
    measure = settings.get("measure", "volume")
    if measure.casefold() not in _SURFACE_FIELDS:
        raise InputError(f"`measure` is '{measure}'. Give volume, thickness or area.")
    return measure.casefold()


def _require_parcellation(directories: Collection[Path], parcellation: str) -> None:
    """Raise `InputError` if the subject `directories` have only other parcellations."""
    if any(_find_file(path, _list_filenames("lh", parcellation)) for path in directories):
        return
    if available := {
        path.stem.removeprefix("lh.")
        for directory in directories
        for path in _get_stats_directory(directory).glob("lh.*.stats")
    }:
        raise InputError(
            f"`parcellation` is '{parcellation}', but no scan has lh.{parcellation}.stats. "
            f"Their stats directories have: {format_list(sorted(available))}."
        )


def _read_parcellation(directory: Path, parcellation: str, measure: str) -> RegionStatistics:
    """Read `measure` in both hemispheres, under the column names of aparcstats2table."""
    column, total_name = _SURFACE_FIELDS[measure]
    statistics = RegionStatistics()
    for hemisphere in _HEMISPHERES:
        path = _require_file(directory, _list_filenames(hemisphere, parcellation))
        stats = read_stats_file(path, column)
        statistics.files.append(path)
        statistics.tiv = stats.measures.get(ETIV_NAME)
        for name, value in stats.regions.items():
            statistics.regions[f"{hemisphere}_{name}_{measure}"] = value
        if total_name in stats.measures:
            statistics.totals[f"{hemisphere}_{total_name}_{measure}"] = stats.measures[total_name]
    # Before version 6, only the segmentation's file has the eTIV.
    if statistics.tiv is None and (aseg_path := _find_file(directory, _SEGMENTATION_FILENAMES)):
        statistics.files.append(aseg_path)
        statistics.tiv = read_stats_file(aseg_path, "Volume_mm3").measures.get(ETIV_NAME)
    if statistics.tiv is not None:
        statistics.totals[ETIV_NAME] = statistics.tiv
    return statistics


def _list_filenames(hemisphere: str, parcellation: str) -> list[str]:
    """List the names of a parcellation's file: FreeSurfer's, FastSurfer's, and version 5's."""
    return [
        f"{hemisphere}.{prefix}{parcellation}{suffix}.stats"
        for prefix in ("", "aparc.")
        for suffix in ("", ".mapped", "40")
    ]


def _find_file(directory: Path, filenames: Sequence[str]) -> Path | None:
    """Return the first of `filenames` in a subject's stats directory, or `None`."""
    stats_directory = _get_stats_directory(directory)
    with translate_read_errors(stats_directory):
        return next(filter(Path.exists, (stats_directory / name for name in filenames)), None)


def _require_file(directory: Path, filenames: Sequence[str]) -> Path:
    """Return the result of `_find_file`, or raise `MissingStatisticsError`."""
    if path := _find_file(directory, filenames):
        return path
    if not directory.is_dir():
        raise InputError(f"{directory} is a file. Give `freesurfer` the subject's directory.")
    raise MissingStatisticsError(_get_stats_directory(directory) / filenames[0])


def _get_stats_directory(directory: Path) -> Path:
    """Return the stats directory of a subject directory, or `directory` if it is one."""
    return directory if directory.name == "stats" else directory / "stats"


def read_stats_file(path: Path, column: str) -> StatsFile:
    """Read the header measures and one `column`, such as ThickAvg, of the stats file at `path`.

    Raises
    ------
    InputError
        If the file is unreadable, truncated or malformed.
    """
    with translate_read_errors(path):
        # Only comments, which hold paths and user names, can have bytes outside ASCII.
        lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    stats, declared_row_count = StatsFile(), None
    header: list[str] = []
    for line_number, line in enumerate(lines, start=1):
        if line.startswith("# Measure ") and len(fields := line[10:].split(",")) > 3:
            # FreeSurfer 6 omits the comma between one measure's name and its description.
            name = fields[1].strip().partition(" ")[0]
            name = ETIV_NAME if _unify_name(fields[0].strip()) == ETIV_NAME else _unify_name(name)
            stats.measures[name] = parse_statistic(fields[-2], f"{path}, line {line_number}")
        elif line.startswith("# ColHeaders"):
            header = line.split()[2:]
        elif line.startswith("# NRows"):
            declared_row_count = line[7:].strip()
        elif not line.startswith("#") and (cells := line.split()):
            location = f"{path}, line {line_number}"
            if column not in header or "StructName" not in header:
                break
            if len(cells) != len(header):
                raise InputError(
                    f"{location} has {len(cells)} values for {len(header)} columns. {_RESTORE_HINT}"
                )
            name = _unify_name(cells[header.index("StructName")])
            if name in stats.regions:
                raise InputError(f"{location} repeats the region {name}. {_RESTORE_HINT}")
            stats.regions[name] = parse_statistic(cells[header.index(column)], location)
    if not stats.regions:
        raise InputError(f"{path} has no table with the column {column}. {_RESTORE_HINT}")
    if declared_row_count not in (None, str(len(stats.regions))):
        raise InputError(
            f"{path} has {len(stats.regions)} rows, but declares {declared_row_count}. "
            + _RESTORE_HINT
        )
    return stats
