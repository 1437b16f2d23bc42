# What every rule file uses. The including Snakefile defines `plan`.
from functools import partial

from brainvote.pipeline import paths
from brainvote.pipeline.workflow import (
    BRAINVOTE_ENVIRONMENT,
    ECHOED_STEP_COMMAND,
    FSL_ENVIRONMENT,
    SPM_ENVIRONMENT,
    STEP_COMMAND,
    add_interpreter_to_path,
    build_step_params,
    build_step_resources,
    match_any,
)

add_interpreter_to_path()
get_step_params = partial(build_step_params, plan)
get_step_resources = partial(build_step_resources, plan)
tbss, vbm = plan.tbss, plan.vbm
TBSS_ENVIRONMENT = FSL_ENVIRONMENT if tbss.uses_fsl else BRAINVOTE_ENVIRONMENT


wildcard_constraints:
    group="[^/]+",
    scan="[^/]+",
    measure="[A-Za-z0-9]+",
    stage="tbss|vbm",
