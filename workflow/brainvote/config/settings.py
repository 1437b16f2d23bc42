"""The types of a resolved config, as `resolve_config` returns it.

They mirror workflow/schemas/config.schema.yaml, which holds the defaults and the documentation. A
key is `NotRequired` if it has no default and the user may omit it.
"""

from typing import Any, Literal, NotRequired, TypedDict

AtlasSpace = Literal["mni152", "maps"]


class ValueRange(TypedDict, total=False):
    """A closed interval in `keep`."""

    min: float
    max: float


# A group's keys depend on its source, which defines them; see `features.registry`.
GroupSettings = dict[str, Any]


class DwiSettings(TypedDict):
    """`tbss.dwi`: path patterns of the raw diffusion data."""

    image: str
    bval: str
    bvec: str
    mask: NotRequired[str]


class TbssSettings(TypedDict):
    """`tbss`: diffusion preprocessing."""

    engine: Literal["builtin", "fsl"]
    maps: NotRequired[dict[str, str]]
    dwi: NotRequired[DwiSettings]
    template: NotRequired[str]
    skeleton: NotRequired[str]
    tube_mask: NotRequired[str]
    threshold: float
    aligned: bool
    accept: list[str]
    min_fit: float
    max_loss: float


class SpmSettings(TypedDict):
    """`vbm.spm`: the SPM installation."""

    runner: Literal["matlab", "standalone", "octave"]
    path: NotRequired[str]
    runtime: NotRequired[str]
    program: NotRequired[str]
    templates: NotRequired[str]


class VbmSettings(TypedDict):
    """`vbm`: T1 preprocessing."""

    engine: Literal["builtin", "spm"]
    t1: NotRequired[str]
    maps: NotRequired[dict[str, str]]
    mask: NotRequired[str]
    voxel_size: float
    spm: SpmSettings
    accept: list[str]
    min_fit: float


class EnsembleSettings(TypedDict):
    """`ensemble`: the ensemble study. `repeats` is resolved from `evaluation.repeats`."""

    groups: list[str]
    configurations: NotRequired[list[list[str]]]
    models: list[str]
    balancing: list[str]
    repeats: int


class TTestSettings(TypedDict):
    """`selection.t_test`: the univariate filter for regions and voxels."""

    smoothing: float
    p: float
    fraction: float
    voxels: int


class SelectionSettings(TypedDict):
    """`selection`: the selection study. `repeats` is resolved from `evaluation.repeats`."""

    groups: list[str]
    k: list[int]
    methods: list[str]
    balancing: list[str]
    t_test: TTestSettings
    repeats: int


class ImportanceSettings(TypedDict):
    """`importance`: feature importance maps and rankings."""

    enabled: bool
    atlas: NotRequired[str]
    labels: NotRequired[str]
    atlas_space: NotRequired[AtlasSpace]


class EvaluationSettings(TypedDict):
    """`evaluation`: cross-validation and permutation tests."""

    protocols: list[Literal["nested", "paper"]]
    folds: int
    repeats: NotRequired[int]
    inner_folds: int
    permutations: int
    cluster_rescans: bool
    seed: int


class Config(TypedDict):
    """A validated config with all defaults filled in. At least one study is present."""

    samples: str
    # The sample sheet column of each role, such as `id` or `label`.
    columns: dict[str, str]
    keep: dict[str, list[str] | ValueRange]
    exclude: list[str]
    classes: dict[str, list[str]]
    missing: Literal["stop", "drop"]
    confounds: list[str]
    covariates: NotRequired[list[str]]
    contrasts: list[list[str]]
    groups: dict[str, GroupSettings]
    tbss: TbssSettings
    vbm: VbmSettings
    ensemble: NotRequired[EnsembleSettings]
    selection: NotRequired[SelectionSettings]
    importance: ImportanceSettings
    models: dict[str, dict[str, list[Any]]]
    final_models: bool
    evaluation: EvaluationSettings
