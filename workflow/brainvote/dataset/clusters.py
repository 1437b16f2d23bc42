"""Clusters of dependent subjects, such as relatives and rescans, which no split may separate."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from brainvote.dataset.cells import MISSING_VALUE_CODES, is_blank, normalize_text, parse_number
from brainvote.dataset.cohort import Cohort
from brainvote.dataset.column_roles import ColumnRole, classify_column
from brainvote.utils.errors import format_list

# OAS1_0061_MR2 or sub-01_ses-2. The stem must end in a digit, since study_scan1 is a subject.
_RESCAN_ID_PATTERN = re.compile(
    r"(?P<stem>.*?\d)([_.-]((mri?|scan|rescan|retest|visit)[_-]?\d?|(ses|run)-[^\W_]+))*"
)
# A value that more subjects share than both limits is a category or a placeholder, not a family.
_MAX_FAMILY_SHARE = 0.25
_MAX_SMALL_FAMILY_SIZE = 4
_MAX_CATEGORY_COUNT = 4


@dataclass(frozen=True)
class Dependence:
    """The disjoint sets of subjects that are dependent for one `reason`."""

    reason: str
    subject_ids: list[list[str]]

    @classmethod
    def from_links(cls, reason: str, links: Iterable[Sequence[str]]) -> Self:
        """Join the overlapping sets of subject ids in `links`."""
        return cls(reason, find_connected_components(links))


@dataclass(frozen=True)
class Clusters:
    """The dependences that are known before any job, and `notes` on ignored family values."""

    dependences: list[Dependence] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def list_links(self) -> list[list[str]]:
        """List the sets of subject ids of all dependences. Sets may overlap."""
        return [ids for dependence in self.dependences for ids in dependence.subject_ids]


def find_connected_components(links: Iterable[Sequence[str]]) -> list[list[str]]:
    """Merge overlapping sets of ids, and return the sorted components of two or more."""
    components: dict[str, set[str]] = {}
    for link in links:
        members = [components.setdefault(name, {name}) for name in link]
        largest = max(members, key=len, default=set())
        for component in members:
            if component is not largest:
                components.update(dict.fromkeys(component, largest))
                largest |= component
    distinct = {id(component): component for component in components.values()}
    return sorted(sorted(component) for component in distinct.values() if len(component) > 1)


def assign_cluster_ids(subject_ids: Sequence[str], links: Iterable[Sequence[str]]) -> list[str]:
    """Return, for each of `subject_ids`, the lowest id that `links` connect it to, or itself."""
    cluster_ids = {name: ids[0] for ids in find_connected_components(links) for name in ids}
    return [cluster_ids.get(name, name) for name in subject_ids]


def find_clusters(
    cohort: Cohort, family_column: str | None, near_duplicates: Sequence[Dependence] | None
) -> Clusters:
    """Collect the dependences between the subjects of `cohort`.

    Parameters
    ----------
    cohort
        The scans that remain after all exclusions.
    family_column
        The config's `columns.family`. If `None`, family columns are detected by name.
    near_duplicates
        The dependences found in feature values, which may name excluded subjects. If `None`,
        rescans are not looked for in the ids either.
    """
    dependences, notes = [], []
    for name in cohort.sheet.header:
        if family_column and name.casefold() == family_column.casefold():
            families = _group_by_family(name, cohort)
        elif not family_column and classify_column(name) is ColumnRole.FAMILY:
            families = _group_by_family(name, cohort)
            notes += _remove_implausible_families(name, families, cohort)
        else:
            continue
        dependences.append(Dependence.from_links(f"the family column {name}", families.values()))
    if near_duplicates is not None:
        subject_ids = {scan.id for scan in cohort.scans}
        dependences.append(
            Dependence.from_links("a rescan suffix in the id", _link_rescans(cohort))
        )
        for dependence in near_duplicates:
            links = (list(subject_ids.intersection(ids)) for ids in dependence.subject_ids)
            dependences.append(Dependence.from_links(dependence.reason, links))
    return Clusters([dependence for dependence in dependences if dependence.subject_ids], notes)


def _group_by_family(name: str, cohort: Cohort) -> dict[str, list[str]]:
    """Return the subject ids by their value in the column `name`, omitting missing values."""
    families = defaultdict(set)
    for scan in cohort.scans:
        cell = scan.cells[name.casefold()]
        if not is_blank(cell) and parse_number(cell) not in MISSING_VALUE_CODES:
            families[normalize_text(cell)].add(scan.id)
    return {value: sorted(families[value]) for value in sorted(families)}


def _remove_implausible_families(
    name: str, families: dict[str, list[str]], cohort: Cohort
) -> list[str]:
    """Remove the values of a detected column that identify no family, and return a note on them."""
    subject_count = len({scan.id for scan in cohort.scans})
    max_size = max(_MAX_FAMILY_SHARE * subject_count, _MAX_SMALL_FAMILY_SIZE)
    values = [value for value, ids in families.items() if len(ids) > max_size]
    if not values:
        return []
    if len(families) <= _MAX_CATEGORY_COUNT:
        values = list(families)
    for value in values:
        del families[value]
    return [
        f"{name}: {format_list(map(repr, values))} is not read as a family, since over a quarter "
        "of the subjects share one value. To group by every value, set `columns.family`."
    ]


def _link_rescans(cohort: Cohort) -> Iterable[list[str]]:
    """Return the sets of subject ids that differ only in a rescan suffix."""
    ids_by_stem = defaultdict(list)
    for scan in cohort.scans:
        if match := _RESCAN_ID_PATTERN.fullmatch(scan.key[0]):
            ids_by_stem[match["stem"]].append(scan.id)
    return ids_by_stem.values()
