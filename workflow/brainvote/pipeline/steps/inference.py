"""Steps for prediction: writing the model file, and the quality metrics of new scans."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from brainvote.pipeline import paths
from brainvote.pipeline.step import COHORT_IMAGE_RESOURCES, Settings, Wildcards, step
from brainvote.pipeline.steps.references import (
    get_fa_quality_settings,
    get_map_quality_settings,
    save_fa_quality,
    save_map_quality,
)
from brainvote.pipeline.steps.tbss import ScanMaps

if TYPE_CHECKING:
    import pandas as pd

    from brainvote.inference.model_file import TrainedModel
    from brainvote.pipeline.imaging_plan import StagePlan
    from brainvote.pipeline.plan import Plan
    from brainvote.validation.inputs import Study

# The config keys that a model file stores, by stage. The other keys identify subjects or are
# specific to one machine, and a file that may come from anywhere must not name an executable.
_STORED_STAGE_KEYS = {
    "tbss": ("engine", "maps", "dwi", "skeleton", "threshold", "aligned", "min_fit", "max_loss"),
    "vbm": ("engine", "t1", "maps", "voxel_size", "min_fit"),
}


class FinalModel(TypedDict):
    """A trained predictor's path, its classes, and the key columns of its rows in the tables."""

    branch: dict[str, str]
    classes: list[str]
    predictor: Path


def get_reference_paths(
    plan: Plan, dartel_directory: str = paths.DARTEL_DIRECTORY
) -> dict[str, str]:
    """Map the model file's key of each cohort reference to the path where the rules expect it."""
    from brainvote.imaging.vbm.spm_installation import DARTEL_TEMPLATE_FILENAMES

    references = {
        f"atlas/{name}": paths.ATLAS.format(group=name)
        for name in plan.list_imaging_groups("regions")
    }
    if plan.tbss.measures:
        references |= {f"tbss/{Path(path).name}": path for path in plan.tbss.skeleton_paths}
        if plan.tbss.registers_scans:
            references["tbss/template"] = paths.FA_TEMPLATE
    if plan.vbm.measures:
        references["vbm/mean"] = paths.MEAN_GM
        references["vbm/grey"] = paths.GM_MASK
        references["vbm/brain"] = paths.BRAIN_MASK
    if plan.vbm.engine == "spm":
        for name in DARTEL_TEMPLATE_FILENAMES:
            references[f"dartel/{name}"] = f"{dartel_directory}/{name}"
    return references


def list_model_inputs(plan: Plan, wildcards: Wildcards) -> list[str]:
    """List the files that the settings of `write_model_file` refer to."""
    # The DARTEL rule declares only its directory as an output.
    references = (
        paths.DARTEL_DIRECTORY if path.startswith(paths.DARTEL_DIRECTORY) else path
        for path in get_reference_paths(plan).values()
    )
    return [
        *map(paths.PREDICTOR.format_map, plan.iter_primary_branches()),
        *(stage.quality_metrics_path for stage in plan.stages.values()),
        *dict.fromkeys(references),
    ]


def select_stored_config(study: Study) -> dict[str, Any]:
    """Return the part of the config that the model file keeps."""
    from brainvote.config.loading import get_section, list_used_groups
    from brainvote.features.registry import COVARIATE_SOURCES_KEY, select_stored_settings

    config = study.config
    stored: dict[str, Any] = {key: config[key] for key in ("columns", "classes", "contrasts")}
    stored["columns"] = {role: name for role, name in config["columns"].items() if role != "family"}
    stored["groups"] = {
        name: select_stored_settings(config["groups"][name]) for name in list_used_groups(config)
    }
    for stage, keys in _STORED_STAGE_KEYS.items():
        section = get_section(config, stage)
        stored[stage] = {key: section[key] for key in keys if key in section}
    confound_names = {confound.name.casefold() for confound in study.covariates.confounds}
    for name, group in study.groups.items():
        if columns := [c for c in group.added_columns if c.casefold() in confound_names]:
            stored.setdefault(COVARIATE_SOURCES_KEY, {})[name] = columns
    return stored


def _get_model_settings(plan: Plan, wildcards: Wildcards) -> Settings:
    study, covariates = plan.study, plan.study.covariates
    digests_by_scan = [*study.tbss.digests.values(), *study.vbm.digests.values()]
    return {
        "config": select_stored_config(study),
        "confounds": [
            {
                "name": confound.name,
                "levels": confound.levels,
                "signed": bool((confound.encode(confound.get_cells(study.cohort.scans)) < 0).any()),
            }
            for confound in covariates.confounds
        ],
        "uses_vbm_tiv": covariates.uses_vbm_tiv,
        "sites": covariates.site.levels if covariates.site else [],
        "final_models": [
            FinalModel(
                branch=branch | {"contrast": plan.contrasts[branch["contrast"]].name},
                classes=list(plan.contrasts[branch["contrast"]].classes),
                predictor=Path(paths.PREDICTOR.format_map(branch)),
            )
            for branch in plan.iter_primary_branches()
        ],
        "references": get_reference_paths(plan),
        "quality_paths": {name: stage.quality_metrics_path for name, stage in plan.stages.items()},
        "image_digests": sorted(digest for scan in digests_by_scan for digest in scan.values()),
    }


@step(_get_model_settings)
def write_model_file(
    groups: list[Path],
    summary: Path,
    winners: Path,
    model: Path,
    config: dict[str, Any],
    confounds: list[dict[str, Any]],
    uses_vbm_tiv: bool,
    sites: list[str],
    final_models: list[FinalModel],
    references: dict[str, Path],
    quality_paths: dict[str, Path],
    image_digests: list[str],
) -> None:
    """Write the final models to one file, with everything else that prediction needs."""
    from importlib.metadata import version

    import numpy as np
    import pandas as pd

    from brainvote.features.group import FeatureGroup, FeatureLayout
    from brainvote.imaging.quality_control import QualityMetrics
    from brainvote.inference.model_file import (
        CONFOUND_SCHEMA,
        ModelFile,
        hash_feature_row,
    )

    layouts, scan_hashes = {}, set(image_digests)
    for path in groups:
        group = FeatureGroup.load(path)
        layouts[path.stem] = FeatureLayout.from_group(group)
        for row in group.select_rows(group.ids, group.visits):
            scan_hashes.update(hash_feature_row(row))
    summary_table, winners_table = (
        pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False) for path in (summary, winners)
    )
    ModelFile(
        package_version=version("brainvote"),
        config=config,
        confounds=[CONFOUND_SCHEMA.decode(confound) for confound in confounds],
        uses_vbm_tiv=uses_vbm_tiv,
        site_names=sites,
        median_template_correlations={
            stage: float(np.median(QualityMetrics.load(path).fit))
            for stage, path in quality_paths.items()
        },
        scan_hashes=sorted(scan_hashes),
        trained_models=[
            _load_trained_model(final_model, summary_table, winners_table)
            for final_model in final_models
        ],
        feature_layouts=layouts,
        reference_files={role: path.read_bytes() for role, path in references.items()},
    ).save(model)


def _load_trained_model(
    final_model: FinalModel, summary: pd.DataFrame, winners: pd.DataFrame
) -> TrainedModel:
    """Load a predictor and its expected scores. The best configuration's are bias-corrected."""
    import numpy as np
    import pandas as pd

    from brainvote.inference.model_file import TrainedModel
    from brainvote.inference.serialization import deserialize_predictor

    branch = final_model["branch"]
    scores, best_scores = (
        table[(table[list(branch)] == pd.Series(branch)).all(axis=1)]
        for table in (summary, winners.assign(mean=winners["corrected"]))
    )
    expected_scores: dict[str, dict[str, list[float]]] = {}
    for row in pd.concat([scores, best_scores]).itertuples():
        values = [float(cell or "nan") for cell in (row.mean, row.ci_low, row.ci_high)]
        expected_scores.setdefault(row.configuration, {})[row.metric] = values
    with np.load(final_model["predictor"]) as arrays:
        return TrainedModel(
            study=branch["study"],
            contrast=branch["contrast"],
            class_names=final_model["classes"],
            best_configuration=best_scores["configuration"].iloc[0],
            member_descriptions=dict(zip(scores["configuration"], scores["members"], strict=True)),
            protocol=branch["protocol"],
            expected_scores=expected_scores,
            predictor=deserialize_predictor(arrays),
        )


def get_new_quality_path(stage: StagePlan) -> str:
    """Return the new scans' quality metrics. Those of T1 scans do not depend on the cohort."""
    if stage.image_kind == "t1":
        return stage.quality_metrics_path
    return paths.NEW_QUALITY_METRICS.format(stage=stage.name)


def list_prediction_targets(plan: Plan) -> list[str]:
    """List the job outputs that prediction reads."""
    features = [paths.FEATURES.format(group=name) for name in plan.study.imaging_groups]
    return [*features, *map(get_new_quality_path, plan.stages.values())]


@step(get_fa_quality_settings, resources=COHORT_IMAGE_RESOURCES)
def compute_new_fa_quality(
    mean: Path, template: Path | None, diagnostics: list[Path], quality: Path, scans: list[ScanMaps]
) -> None:
    """Compare each new FA map with the study's template and mean, not with the other new maps."""
    import numpy as np

    from brainvote.imaging.core.volume import Volume
    from brainvote.imaging.tbss.diffusion import read_measure, threshold_background
    from brainvote.imaging.tbss.quality_control import FaAccumulator

    study_mean = Volume.read(mean)

    class FixedMeanAccumulator(FaAccumulator):
        def compute_majority_mean(self) -> Volume:
            return study_mean

    accumulator = FixedMeanAccumulator(read_measure("FA", scan["files"]) for scan in scans)
    reference = threshold_background(Volume.read(template)) if template else study_mean
    thumbnails = np.zeros(len(scans), bytes)
    save_fa_quality(quality, scans, accumulator, reference, diagnostics, thumbnails)


@step(get_map_quality_settings, resources=COHORT_IMAGE_RESOURCES)
def compute_new_map_quality(
    maps: list[Path], mean: Path, quality: Path, scans: list[dict[str, str]]
) -> None:
    """Compare each new grey-matter map with the study's mean, not with the other new maps."""
    import numpy as np

    from brainvote.imaging.core.volume import Volume, compute_correlation

    study_mean = Volume.read(mean).flat_values
    correlations = [
        compute_correlation(Volume.read(path).replace_nonfinite().flat_values, study_mean)
        for path in maps
    ]
    save_map_quality(quality, scans, correlations, np.zeros(len(maps), bytes))
