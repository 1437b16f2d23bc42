"""The overview of a study's cohort, groups and settings, for the console and the report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from brainvote.config.loading import list_enabled_studies, list_used_groups
from brainvote.dataset.covariates import TIV_COLUMN
from brainvote.dataset.sample_sheet import Contrast
from brainvote.features.column_audit import GroupContent
from brainvote.features.registry import load_file_source, load_source
from brainvote.utils.errors import format_list
from brainvote.validation.inputs import Study

_LISTED_CLUSTER_COUNT = 3


def build_overview(study: Study) -> dict[str, Any]:
    """Summarize `study` as a JSON-serializable dictionary, whose keys the report templates use."""
    cohort, config, covariates = study.cohort, study.config, study.covariates
    confound_names = [confound.name for confound in covariates.confounds]
    confound_names += [TIV_COLUMN] if covariates.uses_vbm_tiv else []
    site_name = covariates.site.name if covariates.site else None
    scan_counts = Counter(scan.label for scan in cohort.scans)
    subject_counts = Counter(label for label, _ in {(scan.label, scan.id) for scan in cohort.scans})
    return {
        "contrasts": [_describe_contrast(study, contrast) for contrast in study.contrasts],
        "confounds": confound_names,
        "site": site_name,
        "covariates": covariates.evaluated_names,
        "detected_covariates": [
            name
            for name in covariates.evaluated_names
            if "covariates" not in config and name not in (*confound_names, site_name)
        ],
        "baseline_covariates": covariates.baseline_names,
        "covariate_notes": covariates.notes,
        "clusters": list(map(asdict, study.clusters.dependences)),
        "cluster_notes": study.clusters.notes,
        "classes": {
            name: {"scans": scan_counts[name], "people": subject_counts[name]}
            for name in scan_counts
        },
        "people": len({scan.id for scan in cohort.scans}),
        "left_out": cohort.exclusions,
        "groups": [_describe_group(study, name) for name in list_used_groups(config)],
        "studies": {name: config[name] for name in list_enabled_studies(config)},
        "evaluation": config["evaluation"],
        "grids": config["models"],
    }


def _describe_contrast(study: Study, contrast: Contrast) -> dict[str, Any]:
    """Describe a contrast, with the subject count of each site and the test sites of each fold."""
    site_names = []
    if site := study.covariates.site:
        site_indices = site.get_level_indices(site.get_cells(contrast.scans))
        site_names = [site.levels[index] for index in site_indices]
    site_subjects = {
        (name, scan.id) for name, scan in zip(site_names, contrast.scans, strict=False)
    }
    return {
        "name": contrast.name,
        "classes": contrast.classes,
        "protocols": study.list_protocols(contrast),
        "sites": Counter(sorted(name for name, _ in site_subjects)),
        "site_folds": _list_fold_sites(study.site_folds.get(contrast.name, []), site_names),
    }


def _list_fold_sites(fold_indices: Sequence[int], site_names: Sequence[str]) -> list[list[str]]:
    """List each fold's test sites, without those of a few scans that followed their cluster."""
    counts = Counter(zip(fold_indices, site_names, strict=False))
    main_folds = {name: fold for (fold, name), _ in reversed(counts.most_common())}
    return [
        sorted(name for name, fold in main_folds.items() if fold == fold_index)
        or sorted(name for fold, name in counts if fold == fold_index)
        for fold_index in sorted(set(fold_indices))
    ]


def _describe_group(study: Study, name: str) -> dict[str, Any]:
    """Describe a group. The report reads the counts of a derived group from its job's output."""
    settings = study.config["groups"][name]
    source = load_source(settings).describe_source(settings)
    description: dict[str, Any] = {"name": name, "source": source}
    if derived := study.imaging_groups.get(name):
        notes = study.vbm.notes.get(derived.measure, []) if derived.stage == "vbm" else []
        stage_groups = (
            key for key, group in study.imaging_groups.items() if group.stage == derived.stage
        )
        if name == next(stage_groups):
            notes = [*getattr(study, derived.stage).orientation_notes, *notes]
        return description | {"content": GroupContent.IMAGING.value, "width": None, "notes": notes}
    group = study.groups[name]
    return description | {
        "content": group.content,
        "is_table": load_file_source(settings).is_table,
        "width": group.feature_count,
        "first_names": group.feature_name_preview,
        "gaps": group.missing_count,
        "notes": group.notes,
    }


def format_overview(overview: dict[str, Any]) -> str:
    """Format the result of `build_overview` as the lines that are printed before a run."""
    lines = [
        f"Class {name}: {counts['scans']} scans of {counts['people']} participants"
        for name, counts in overview["classes"].items()
    ]
    lines += [
        f"Excluded rows: {len(scans)}, {reason}" for reason, scans in overview["left_out"].items()
    ]
    if overview["confounds"]:
        lines.append(f"Regressed out: {', '.join(overview['confounds'])}")
    lines.append(f"Covariates of the adjusted AUC: {', '.join(overview['covariates']) or 'none'}")
    if overview["baseline_covariates"]:
        lines.append(f"Baseline of added value: {', '.join(overview['baseline_covariates'])}")
    lines += overview["covariate_notes"]
    lines += map(_format_dependence, overview["clusters"])
    lines += overview["cluster_notes"]
    if overview["site"]:
        lines += map(_format_site_summary, overview["contrasts"])
    for group in overview["groups"]:
        size = f"{group['width']:,}" if group["width"] else f"from {{{group['source']}}}"
        lines += [f"Features in {group['name']}: {size}", *group["notes"]]
    return "\n".join(lines)


def _format_dependence(dependence: dict[str, Any]) -> str:
    """Format the size of the clusters that one reason gives, and their first members."""
    clusters = dependence["subject_ids"]
    omitted_count = len(clusters) - _LISTED_CLUSTER_COUNT
    members = "; ".join(map(format_list, clusters[:_LISTED_CLUSTER_COUNT]))
    return (
        f"Grouped by {dependence['reason']}: {sum(map(len, clusters))} participants in "
        f"{len(clusters)} cluster{'s' * (len(clusters) != 1)} that no split separates ({members}"
        + (f"; and {omitted_count:,} more)" if omitted_count > 0 else ")")
    )


def _format_site_summary(contrast: dict[str, Any]) -> str:
    """Format the site counts and the leave-site-out folds of one contrast."""
    parts = [f"Sites in {contrast['name']}: {len(contrast['sites'])}"]
    if fold_count := len(contrast["site_folds"]):
        parts.append(f"leave-site-out has {fold_count} folds")
    else:
        parts.append("too few have every class for leave-site-out")
    return "; ".join(parts)
