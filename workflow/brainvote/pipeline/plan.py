"""The plan of a checked study: the queries that several rules and steps share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from brainvote.config.loading import list_enabled_studies, list_used_groups
from brainvote.config.settings import EnsembleSettings, SelectionSettings
from brainvote.dataset.sample_sheet import Contrast
from brainvote.experiment.presets import build_experiment
from brainvote.features.duplicates import MIN_SUBJECT_COUNT
from brainvote.pipeline import paths
from brainvote.pipeline.imaging_plan import StagePlan, TbssPlan, VbmPlan
from brainvote.pipeline.step import Wildcards
from brainvote.tasks.registry import CLASSIFICATION
from brainvote.utils.io import encode_file_name
from brainvote.validation.inputs import Study

ResultT = TypeVar("ResultT")


class Plan:
    """A checked study, as the rules' input functions and the steps' settings functions see it.

    Attributes
    ----------
    stages
        The imaging stages that run, by name.
    contrasts
        The contrasts, keyed by the value of the `{contrast}` wildcard.
    studies, experiments
        The settings and the experiment of each enabled study, by name.
    task_name
        The key in `TASKS` of the contrasts' task.
    t_test_region_groups, t_test_voxel_groups
        The selection study's groups whose regions or voxels a t-test selects.
    """

    def __init__(self, study: Study) -> None:
        self.study = study
        self.config = study.config
        self.tbss, self.vbm = TbssPlan(study), VbmPlan(study)
        self.stages: dict[str, StagePlan] = {
            stage.name: stage for stage in (self.tbss, self.vbm) if stage.measures
        }
        self.contrasts: dict[str, Contrast] = {
            encode_file_name(contrast.name): contrast for contrast in study.contrasts
        }
        self.studies: dict[str, EnsembleSettings | SelectionSettings] = {
            name: self.config[name] for name in list_enabled_studies(self.config)
        }
        self.experiments = {name: build_experiment(self.config, name) for name in self.studies}
        self.task_name = CLASSIFICATION
        pooled_groups = self.config["selection"]["groups"] if "selection" in self.config else []
        self.t_test_region_groups = [
            name for name in self.list_imaging_groups("regions", "vbm") if name in pooled_groups
        ]
        self.t_test_voxel_groups = list(filter(study.is_voxelwise, pooled_groups))
        self._writes_model = self.config["final_models"] or Path(paths.MODEL).exists()

    def bind(
        self, function: Callable[["Plan", Wildcards], ResultT]
    ) -> Callable[[Wildcards], ResultT]:
        """Turn a function of the plan and the wildcards into a rule's input function."""
        return lambda wildcards: function(self, wildcards)

    def list_targets(self) -> list[str]:
        """List the outputs of a complete run."""
        model = [paths.MODEL] if self._writes_model else []
        return [paths.REPORT, *self.list_table_paths(), paths.FEATURE_TABLE_DIRECTORY, *model]

    def list_stale_outputs(self) -> list[Path]:
        """List earlier results that describe another cohort and that no job will replace."""
        return self.tbss.list_stale_outputs() + self.vbm.list_stale_outputs()

    def list_feature_paths(self) -> list[str]:
        """List the feature files of the groups that any study uses."""
        return [paths.FEATURES.format(group=name) for name in list_used_groups(self.config)]

    def list_near_duplicate_paths(self, group_names: Iterable[str]) -> list[str]:
        """List the near-duplicate scans that jobs find in the imaging stages of `group_names`."""
        subject_count = len({scan.id for scan in self.study.cohort.scans})
        if subject_count < MIN_SUBJECT_COUNT or not self.config["evaluation"]["cluster_rescans"]:
            return []
        groups = self.study.imaging_groups
        stages = {groups[name].stage for name in group_names if name in groups}
        return [paths.NEAR_DUPLICATES.format(stage=stage) for stage in sorted(stages)]

    def list_imaging_groups(self, kind: str, stage: str | None = None) -> list[str]:
        """List the names of the imaging groups of one `kind`, optionally of one `stage`."""
        return [
            name
            for name, group in self.study.imaging_groups.items()
            if group.kind == kind and stage in (group.stage, None)
        ]

    def list_atlas_targets(self, stage: str, source: Mapping[str, Any]) -> list[str]:
        """List the mean grey matter if the atlas of `source` must be registered to it.

        That is the default with SPM, whose template brain is smaller than MNI152's.
        """
        space = source.get("atlas_space", "mni152" if self.vbm.engine == "spm" else "maps")
        return [paths.MEAN_GM] if (stage, space) == ("vbm", "mni152") else []

    def iter_primary_branches(self) -> Iterator[dict[str, str]]:
        """Yield the wildcards of each study's and contrast's first branch in the report."""
        for study, contrast in product(list_enabled_studies(self.config), self.contrasts):
            yield {
                "study": study,
                "contrast": contrast,
                "protocol": self.config["evaluation"]["protocols"][0],
                "balancing": self.config[study]["balancing"][0],
            }

    def list_table_paths(self) -> list[str]:
        """List the result tables."""
        names = dict.fromkeys(Path(part).stem for part in self.list_table_parts())
        return list(map(paths.get_table_path, names))

    def list_table_parts(self) -> list[str]:
        """List the files that hold rows of a result table, in row order."""
        studies = list_enabled_studies(self.config)
        parts = []
        for study, (stem, contrast) in product(studies, self.contrasts.items()):
            keys = {"study": study, "contrast": stem}
            protocols = self.study.list_protocols(contrast)
            for protocol, balancing in product(protocols, self.config[study]["balancing"]):
                patterns = dict.fromkeys(paths.TABLE_NAMES_BY_STUDY[study], paths.BRANCH_TABLE)
                if protocol == "nested" and self.config["evaluation"]["permutations"] > 0:
                    patterns |= dict.fromkeys(
                        paths.PERMUTATION_TABLE_NAMES, paths.PERMUTATION_TABLE
                    )
                branch = keys | {"protocol": protocol, "balancing": balancing}
                parts += [
                    pattern.format(**branch, table=name) for name, pattern in patterns.items()
                ]
            if study == studies[0]:
                parts += [
                    paths.CLASS_TABLE.format(**keys, table=name) for name in paths.CLASS_TABLE_NAMES
                ]
        return parts
