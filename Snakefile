from functools import partial

from brainvote.pipeline import paths
from brainvote.pipeline.cleanup import remove_stale_files
from brainvote.pipeline.snakemake_adapter import WorkflowAdapter
from brainvote.pipeline.workflow import load_plan, install_run_hooks
from brainvote.validation.overview import build_overview, format_overview
from brainvote.validation.provenance import RunRecord

# No `configfile:` directive: it would merge the demo's config into every user's.
adapter = WorkflowAdapter(workflow)
plan = load_plan(adapter, config)
final_outputs = [*plan.list_targets(), paths.SCAN_ORDER]
install_run_hooks(adapter, plan.study, final_outputs, partial(remove_stale_files, plan))
record = RunRecord(plan.study, adapter.uses_conda)
if adapter.is_main_process:
    logger.info(format_overview(build_overview(plan.study)))


rule all:
    input:
        plan.list_targets(),
    default_target: True


include: "workflow/rules/common.smk"
include: "workflow/rules/tbss.smk"
include: "workflow/rules/vbm.smk"
include: "workflow/rules/references.smk"
include: "workflow/rules/features.smk"
include: "workflow/rules/experiment.smk"
include: "workflow/rules/evaluation.smk"
include: "workflow/rules/report.smk"


# Provenance is recorded by handlers and not by a rule, so that it triggers no rerun.
onstart:
    record.start()


onsuccess:
    is_complete = adapter.has_updated(plan.list_targets())
    record.record_success(is_complete)
    if is_complete:
        logger.info(f"Report: {Path(paths.REPORT).absolute()}")


onerror:
    record.record_failure()
