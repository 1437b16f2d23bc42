"""The `cat12` source: regional values from CAT12's catROI and catROIs XML files."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from brainvote.features.region_statistics import (
    RegionStatistics,
    RegionStatisticsSource,
    parse_statistic,
)
from brainvote.utils.errors import InputError, format_list
from brainvote.utils.xml_reader import read_xml

# Grey matter volume for a volume atlas, and thickness for a surface atlas.
_DEFAULT_MEASURES = ("Vgm", "thickness")
_FILENAME_PREFIX_PATTERN = re.compile("^catROIs?_")
# MATLAB's notation for a column vector, [1;2], or a row vector, [1 2].
_VECTOR_ITEM_PATTERN = re.compile(r"[^\[\];\s]+")


class Cat12Source(RegionStatisticsSource):
    """The `FileSource` with the keys `cat12`, `atlas`, `measure`, `columns` and `ignore`."""

    source_key = "cat12"
    path_keys = overridable_keys = (source_key,)

    def list_stored_keys(self, settings: Mapping[str, Any]) -> Sequence[str]:
        """Omit `columns` and `ignore`, since the feature layout lists the regions."""
        return ("cat12", "atlas", "measure")

    def describe_source(self, settings: Mapping[str, Any]) -> str:
        """Return the path pattern, the atlas and any measure."""
        details = " ".join(settings[key] for key in ("atlas", "measure") if key in settings)
        return f"{settings['cat12']} ({details})"

    def read_statistics(self, path: Path, settings: Mapping[str, Any]) -> RegionStatistics:
        """Read one measure of one atlas, and the TIV in ml from the scan's report, if any."""
        regions = read_roi_file(path, settings["atlas"], settings.get("measure"))
        statistics = RegionStatistics(regions, files=[path])
        if report_path := _find_report(path):
            statistics.files.append(report_path)
            # The log that follows can hold characters that XML forbids. `subjectratings` has a
            # `vol_TIV` too, which is a grade.
            report = read_xml(report_path, last_tag="subjectmeasures")
            if text := report.findtext("subjectmeasures/vol_TIV"):
                statistics.tiv = parse_statistic(text, f"{report_path}: vol_TIV")
        return statistics


def read_roi_file(path: Path, atlas: str, measure: str | None = None) -> dict[str, float]:
    """Read the value of each region from the catROI or catROIs file at `path`.

    Parameters
    ----------
    path
        The XML file.
    atlas, measure
        Element names, in any letter case. `measure` defaults to Vgm, or else thickness.

    Raises
    ------
    InputError
        If the file is invalid, or lacks the atlas or the measure.
    """
    atlases = [item for item in read_xml(path) if item.find("names") is not None]
    if not atlases:
        raise InputError(f"{path} has no atlas. Give `cat12` the catROI or catROIs files.")
    element = _select_element(atlases, [atlas], "atlas", path)
    measures = [measure] if measure else _DEFAULT_MEASURES
    vector = _select_element(element.findall("data/*"), measures, "measure", path)
    names = [" ".join((item.text or "").split()) for item in element.findall("names/item")]
    location = f"{path}: {element.tag} {vector.tag}"
    values = [parse_statistic(t, location) for t in _VECTOR_ITEM_PATTERN.findall(vector.text or "")]
    if len(values) != len(names):
        raise InputError(
            f"{location} has {len(values)} values for {len(names)} regions. Restore the file, or "
            "list the scan under `exclude`."
        )
    regions: dict[str, float] = {}
    used_names: set[str] = set()
    for number, (name, value) in enumerate(zip(names, values, strict=True), start=1):
        # An atlas may give several regions one name.
        while not name or name.casefold() in used_names:
            name = f"{name}_{number}"
        used_names.add(name.casefold())
        regions[name] = value
    return regions


def _select_element(
    elements: Sequence[Element], tags: Sequence[str], key: str, path: Path
) -> Element:
    """Return the element with the first of `tags` that occurs, which the group's `key` sets."""
    for tag in tags:
        for element in elements:
            if element.tag.casefold() == tag.casefold():
                return element
    raise InputError(
        f"{path} has no {key} '{tags[0]}'. Set the group's `{key}` to one of: "
        f"{format_list(element.tag for element in elements)}."
    )


def _find_report(roi_path: Path) -> Path | None:
    """Find the scan's cat_*.xml: in `report` beside `label`, or beside the ROI file."""
    filename, substitution_count = _FILENAME_PREFIX_PATTERN.subn("cat_", roi_path.name)
    candidates = (roi_path.parent.parent / "report" / filename, roi_path.with_name(filename))
    return next(filter(Path.is_file, candidates), None) if substitution_count else None
