# The Snakefile of `brainvote predict`, which has checked the new scans and extracted the study's
# references to the working directory. It omits references.smk, so that those stay fixed.
from brainvote.pipeline.plan import Plan
from brainvote.validation.snapshot import load_study
from brainvote.pipeline.snakemake_adapter import WorkflowAdapter
from brainvote.pipeline.steps.inference import get_new_quality_path, list_prediction_targets
from brainvote.pipeline.workflow import install_run_hooks

plan = Plan(load_study())
install_run_hooks(WorkflowAdapter(workflow), plan.study, list_prediction_targets(plan))


rule all:
    input:
        list_prediction_targets(plan),
    default_target: True


include: "common.smk"
include: "tbss.smk"
include: "vbm.smk"
include: "features.smk"


if tbss.measures:

    rule compute_new_fa_quality:
        """Compare each new FA map with the study's template and mean."""
        input:
            mean=paths.MEAN_FA,
            aligned=tbss.list_aligned_fa_paths(*tbss.scans),
            template=tbss.select_if_registered(paths.FA_TEMPLATE),
            diagnostics=tbss.list_registration_outputs(paths.REGISTRATION_DIAGNOSTICS),
        output:
            quality=get_new_quality_path(tbss),
        log: "logs/compute_new_fa_quality.log"
        params: **get_step_params("compute_new_fa_quality")
        resources: **get_step_resources("compute_new_fa_quality")
        conda: BRAINVOTE_ENVIRONMENT
        shell: STEP_COMMAND


if vbm.measures and not vbm.engine:

    rule compute_new_map_quality:
        """Compare each new grey-matter map with the study's mean."""
        input:
            mean=paths.MEAN_GM,
        output:
            quality=get_new_quality_path(vbm),
        log: "logs/compute_new_map_quality.log"
        params: **get_step_params("compute_new_map_quality")
        resources: **get_step_resources("compute_new_map_quality")
        conda: BRAINVOTE_ENVIRONMENT
        shell: STEP_COMMAND
