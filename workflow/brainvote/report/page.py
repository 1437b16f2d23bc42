"""Assembly of the report page, with its conclusions, cohort and methods sections."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup

from brainvote.experiment.presets import SELECTION_METHODS
from brainvote.features.column_audit import GroupContent
from brainvote.features.group import FeatureGroup
from brainvote.models.registry import MODELS
from brainvote.report.confounding import ConfoundingSummary, render_confounding, render_site_scores
from brainvote.report.ensemble import render_ensemble_section
from brainvote.report.formatting import render_template
from brainvote.report.imaging import render_imaging_section
from brainvote.report.importance import GroupImportance, read_group_importances, render_importance
from brainvote.report.plotting import MATPLOTLIB_STYLE
from brainvote.report.results import ReportSection, ResultTables
from brainvote.report.selection import render_selection_section
from brainvote.utils.environment import get_library_versions
from brainvote.utils.errors import format_list

_STUDY_RENDERERS = {"ensemble": render_ensemble_section, "selection": render_selection_section}
_BIBLIOGRAPHY = {
    "Ashburner, 2007": "Ashburner J (2007). A fast diffeomorphic image registration algorithm. "
    "NeuroImage 38, 95–113.",
    "Ashburner and Friston, 2000": "Ashburner J, Friston KJ (2000). Voxel-based morphometry: the "
    "methods. NeuroImage 11, 805–821.",
    "Benjamini and Hochberg, 1995": "Benjamini Y, Hochberg Y (1995). Controlling the false "
    "discovery rate: a practical and powerful approach to multiple testing. Journal of the Royal "
    "Statistical Society B 57, 289–300.",
    "Berrett et al., 2020": "Berrett TB, Wang Y, Barber RF, Samworth RJ (2020). The conditional "
    "permutation test for independence while controlling for confounders. Journal of the Royal "
    "Statistical Society B 82, 175–197.",
    "Haufe et al., 2014": "Haufe S, Meinecke F, Görgen K, et al. (2014). On the interpretation of "
    "weight vectors of linear models in multivariate neuroimaging. NeuroImage 87, 96–110.",
    "Lella et al., 2021": "Lella E, Pazienza A, Lofù D, Anglani R, Vitulano F (2021). An ensemble "
    "learning approach based on diffusion tensor imaging measures for Alzheimer's disease "
    "classification. Electronics 10, 249.",
    "Li and Li, 2019": "Li F, Li F (2019). Propensity score weighting for causal inference with "
    "multiple treatments. Annals of Applied Statistics 13, 2389–2415.",
    "Li et al., 2018": "Li F, Morgan KL, Zaslavsky AM (2018). Balancing covariates via propensity "
    "score weighting. Journal of the American Statistical Association 113, 390–400.",
    "Nadeau and Bengio, 2003": "Nadeau C, Bengio Y (2003). Inference for the generalization error. "
    "Machine Learning 52, 239–281.",
    "Smith et al., 2006": "Smith SM, Jenkinson M, Johansen-Berg H, et al. (2006). Tract-based "
    "spatial statistics: voxelwise analysis of multi-subject diffusion data. NeuroImage 31, "
    "1487–1505.",
    "Smith et al., 2014": "Smith MR, Martinez T, Giraud-Carrier C (2014). An instance level "
    "analysis of data complexity. Machine Learning 95, 225–256.",
    "Tsamardinos et al., 2018": "Tsamardinos I, Greasidou E, Borboudakis G (2018). Bootstrapping "
    "the out-of-sample predictions for efficient and accurate cross-validation. Machine Learning "
    "107, 1895–1922.",
    "Westfall and Young, 1993": "Westfall PH, Young SS (1993). Resampling-Based Multiple Testing. "
    "Wiley.",
    "Zien et al., 2009": "Zien A, Krämer N, Sonnenburg S, Rätsch G (2009). The feature importance "
    "ranking measure. ECML PKDD 2009, 694–709.",
}


class CitationTracker:
    """Formats in-text citations for a template, and records them for the reference list."""

    def __init__(self) -> None:
        self._cited: set[str] = set()

    def __call__(self, name: str) -> str:
        """Record the work with the short `name`, and return its in-text citation."""
        self._cited.add(_BIBLIOGRAPHY[name])
        return f"({name})"

    @property
    def references(self) -> list[str]:
        """The full references of the cited works, in alphabetical order."""
        return sorted(self._cited)


def render_conclusions(
    contrast_index: int,
    sections: Sequence[ReportSection],
    confounding: ConfoundingSummary,
    importances_by_section: Sequence[Sequence[GroupImportance]],
    overview: Mapping[str, Any],
) -> Markup:
    """Render the top of the page for one contrast: each study's conclusion, and its checks.

    `sections`, `confounding` and `importances_by_section` belong to the contrast at
    `contrast_index` in `overview`.
    """
    primary_sections = [
        section
        for section in sections
        if section.balancing == overview["studies"][section.study]["balancing"][0]
    ]
    return render_template(
        "conclusions.html",
        contrast_index=contrast_index,
        contrast=overview["contrasts"][contrast_index],
        sections=sections,
        primary_sections=primary_sections,
        confounding=confounding,
        importances_by_section=importances_by_section,
        non_imaging_groups=[
            group["name"]
            for group in overview["groups"]
            if group["content"] != GroupContent.IMAGING
        ],
        **overview,
    )


def render_cohort_section(
    overview: Mapping[str, Any], derived_paths: Mapping[str, Mapping[str, str]]
) -> Markup:
    """Render the classes, exclusions, covariates, clusters and groups.

    `derived_paths` has the files of each imaging group.
    """
    groups = [
        _add_feature_metadata(group, **derived_paths[group["name"]])
        if group["name"] in derived_paths
        else group
        for group in overview["groups"]
    ]
    return render_template("cohort.html", **{**overview, "groups": groups})


def _add_feature_metadata(
    metadata: Mapping[str, Any], features: str, atlas: str = ""
) -> dict[str, Any]:
    """Complete an imaging group's `metadata` from the paths of its `features` and its `atlas`."""
    group, notes = FeatureGroup.load(Path(features)), []
    if atlas:
        with np.load(atlas) as archive:
            notes = archive["notes"].tolist()
    return {
        **metadata,
        "width": len(group.names),
        "first_names": "" if len(group.voxels) else format_list(group.names),
        "gaps": int(np.isnan(group.values).sum()),
        "notes": metadata["notes"] + notes,
    }


def render_methods_section(
    overview: Mapping[str, Any],
    imaging: Mapping[str, Any],
    has_importance: bool,
    has_added_value: bool,
) -> Markup:
    """Render a methods paragraph and its references from the settings that ran."""
    # This job's library versions can differ from those of the process that launched it.
    versions = imaging["versions"] | get_library_versions()
    studies = overview["studies"]
    methods = [SELECTION_METHODS[name] for name in studies.get("selection", {}).get("methods", [])]
    ensemble_models = studies.get("ensemble", {}).get("models", [])
    fitted_models = {*ensemble_models, *(method.model_name for method in methods)}
    return render_template(
        "methods.html",
        **{**imaging, **overview, "versions": versions},
        has_importance=has_importance,
        has_added_value=has_added_value,
        cite=CitationTracker(),
        methods=methods,
        model_descriptions=[MODELS[name].description for name in ensemble_models],
        tuned_models=[
            name for name, entry in MODELS.items() if entry.has_grid and name in fitted_models
        ],
    )


def render_report(
    tables: ResultTables,
    sections: Sequence[ReportSection],
    overview: Mapping[str, Any],
    imaging: Mapping[str, Any],
    importance_directory: Path,
    figure_directory: Path,
) -> str:
    """Return the self-contained HTML of the report.

    Parameters
    ----------
    tables
        The unfiltered result tables.
    sections
        The result of `build_sections`.
    overview
        The result of `validation.overview.build_overview`.
    imaging
        The settings, paths and software versions of the imaging stages that ran.
    importance_directory
        The directory of the importance tables and maps.
    figure_directory
        An existing directory, in which each figure is also saved as PNG and SVG.
    """
    all_importances = list(read_group_importances(importance_directory, sections))
    contrast_parts = []
    with matplotlib.rc_context(MATPLOTLIB_STYLE):
        for contrast_index, contrast in enumerate(overview["contrasts"]):
            contrast_sections = [
                section for section in sections if section.contrast == contrast["name"]
            ]
            importances = [
                groups
                for groups in all_importances
                if groups[0].section.contrast == contrast["name"]
            ]
            confounding = ConfoundingSummary(tables, contrast, overview)
            contrast_parts.append(
                {
                    "name": contrast["name"],
                    "conclusions": render_conclusions(
                        contrast_index, contrast_sections, confounding, importances, overview
                    ),
                    "confounding": render_confounding(confounding, overview),
                    "site_scores": render_site_scores(contrast_sections, contrast)
                    if overview["site"]
                    else "",
                    "importance": [
                        render_importance(groups, importance_directory, figure_directory)
                        for groups in importances
                    ],
                    "sections": [
                        (section, _STUDY_RENDERERS[section.study](section, figure_directory))
                        for section in contrast_sections
                    ],
                }
            )
        imaging_section = render_imaging_section(imaging, figure_directory)
    return render_template(
        "page.html",
        contrasts=contrast_parts,
        studies=overview["studies"],
        imaging=imaging,
        imaging_section=imaging_section,
        cohort_section=render_cohort_section(overview, imaging["derived"]),
        methods_section=render_methods_section(
            overview,
            imaging,
            has_importance=bool(all_importances),
            has_added_value=not tables.added_value.empty,
        ),
        version=version("brainvote"),
    )
