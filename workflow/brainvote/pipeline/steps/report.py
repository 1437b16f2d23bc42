"""Steps of rules/report.smk: the result tables and the report."""

from __future__ import annotations

import csv
import gc
import json
from pathlib import Path
from shutil import copyfileobj
from typing import TYPE_CHECKING, Any

from brainvote.pipeline import paths
from brainvote.pipeline.step import Resources, Settings, Wildcards, step
from brainvote.utils.io import write_atomically, write_tsv

if TYPE_CHECKING:
    from brainvote.pipeline.plan import Plan

_MAX_EXPORTED_FEATURE_COUNT = 10_000


@step()
def export_features(groups: list[Path], tables: Path) -> None:
    """Write each small feature group as a TSV file in the directory `tables`."""
    import numpy as np

    from brainvote.features.group import FeatureGroup

    tables.mkdir(parents=True, exist_ok=True)
    for path in groups:
        with np.load(path) as archive:
            if len(archive["names"]) > _MAX_EXPORTED_FEATURE_COUNT:
                continue
        group = FeatureGroup.load(path)
        scans = zip(group.ids, group.visits, group.values, strict=True)
        rows = ([subject_id, visit, *values] for subject_id, visit, values in scans)
        write_tsv(tables / f"{path.stem}.tsv", ["id", "visit", *group.names], rows)


def _get_concatenation_settings(plan: Plan, wildcards: Wildcards) -> Settings:
    names = [*paths.TABLE_NAMES_BY_STUDY["selection"], "permutations"]
    unused_tables = set(map(paths.get_table_path, names)) - set(plan.list_table_paths())
    return {
        # A setting as well as an input, because Snakemake does not track the order of inputs.
        "ordered_parts": plan.list_table_parts(),
        # The model file holds scores from the previous tables.
        "stale_outputs": [*sorted(unused_tables), paths.MODEL],
    }


@step(_get_concatenation_settings)
def concatenate_tables(
    ordered_parts: list[Path], tables: list[Path], stale_outputs: list[Path]
) -> None:
    """Remove `stale_outputs`, and write each table from the parts that have its file name."""
    for path in stale_outputs:
        path.unlink(missing_ok=True)
    for table in tables:
        headers = {part: _read_header(part) for part in ordered_parts if part.name == table.name}
        # Contrasts with different classes have different probability columns.
        columns = list(dict.fromkeys(name for header in headers.values() for name in header))
        with (
            write_atomically(table) as temporary_path,
            temporary_path.open("w", encoding="utf-8", newline="") as destination,
        ):
            writer = csv.DictWriter(destination, columns, delimiter="\t", lineterminator="\n")
            writer.writeheader()
            for part, header in headers.items():
                with part.open(encoding="utf-8", newline="") as source:
                    source.readline()
                    if header == columns:
                        copyfileobj(source, destination)
                    else:
                        writer.writerows(csv.DictReader(source, header, delimiter="\t"))


def _read_header(path: Path) -> list[str]:
    with path.open(encoding="utf-8", newline="") as file:
        return next(csv.reader(file, delimiter="\t"))


def list_imaging_inputs(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the imaging files that the report reads, and the stages' final outputs."""
    files = [path for group in _locate_imaging_groups(plan).values() for path in group.values()]
    files += _locate_voxel_groups(plan).values()
    files += [t_map["file"] for t_map in _list_t_maps(plan)]
    files += plan.tbss.skeleton_paths if plan.tbss.measures else []
    for stage in plan.stages.values():
        files += [stage.quality_metrics_path, *stage.list_targets()]
    return files


def _locate_imaging_groups(plan: Plan) -> dict[str, dict[str, str]]:
    return {
        name: {"features": paths.FEATURES.format(group=name)}
        | ({"atlas": paths.ATLAS.format(group=name)} if group.kind == "regions" else {})
        for name, group in plan.study.imaging_groups.items()
    }


def _locate_voxel_groups(plan: Plan) -> dict[str, str]:
    return {name: paths.FEATURES.format(group=name) for name in plan.t_test_voxel_groups}


def _list_t_maps(plan: Plan) -> list[dict[str, Any]]:
    return [
        {
            "file": paths.T_MAP.format(
                study="selection", contrast=stem, cohort="everyone", group=group
            ),
            "stem": f"t-map-{stem}-{group}",
            "group": group,
            "classes": contrast.classes,
        }
        for stem, contrast in plan.contrasts.items()
        for group in plan.t_test_region_groups
    ]


def _get_report_settings(plan: Plan, wildcards: Wildcards) -> Settings:
    from brainvote.validation.overview import build_overview
    from brainvote.validation.provenance import get_software_versions

    imaging: dict[str, Any] = {
        **{name: stage.get_report_metadata() for name, stage in plan.stages.items()},
        "regions": _list_t_maps(plan),
        "derived": _locate_imaging_groups(plan),
        "voxelwise": _locate_voxel_groups(plan),
        "versions": get_software_versions(plan.study),
    }
    if plan.t_test_region_groups or plan.t_test_voxel_groups:
        groups = {"groups": plan.t_test_voxel_groups, "regional": plan.t_test_region_groups}
        imaging["t_test"] = plan.config["selection"]["t_test"] | groups
    return {"overview": build_overview(plan.study), "imaging": imaging}


@step(_get_report_settings, resources=Resources(memory_mb=2000, minutes=10))
def write_report(
    tables: list[Path],
    importance: Path,
    near_duplicates: list[Path],
    figures: Path,
    page: Path,
    misclassified: Path,
    overview: dict[str, Any],
    imaging: dict[str, Any],
) -> None:
    """Write the report, its figures and the table of misclassified subjects."""
    from brainvote.report.page import render_report
    from brainvote.report.performance import build_misclassified_table
    from brainvote.report.results import ResultTables, build_sections
    from brainvote.report.selection import with_voxel_coordinates

    # Plotting triggers many garbage collections, which need not traverse the libraries' objects.
    gc.freeze()
    figures.mkdir(parents=True, exist_ok=True)
    dependences = (json.loads(path.read_bytes()) for path in near_duplicates)
    overview["clusters"] += [dependence for dependence in dependences if dependence["subject_ids"]]
    results = with_voxel_coordinates(ResultTables.read(tables), imaging["voxelwise"])
    sections = build_sections(results, overview)
    html = render_report(results, sections, overview, imaging, importance, figures)
    subjects = build_misclassified_table(sections)
    write_tsv(misclassified, list(subjects), subjects.itertuples(index=False))
    with write_atomically(page) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")
