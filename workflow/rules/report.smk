from brainvote.pipeline.steps.inference import list_model_inputs
from brainvote.pipeline.steps.report import list_imaging_inputs


rule export_features:
    """Write the small groups as tables, in one directory so that removed groups leave none."""
    input:
        groups=plan.list_feature_paths(),
    output:
        tables=directory(paths.FEATURE_TABLE_DIRECTORY),
    log: "logs/export_features.log"
    params: **get_step_params("export_features")
    resources: **get_step_resources("export_features")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule concatenate_tables:
    """Concatenate the branches' rows into the result tables."""
    input:
        parts=plan.list_table_parts(),
    output:
        tables=plan.list_table_paths(),
    log: "logs/concatenate_tables.log"
    params: **get_step_params("concatenate_tables")
    resources: **get_step_resources("concatenate_tables")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule write_report:
    """Write the report and its figures."""
    input:
        tables=plan.list_table_paths(),
        importance=paths.IMPORTANCE_DIRECTORY,
        imaging_files=plan.bind(list_imaging_inputs),
        near_duplicates=plan.list_near_duplicate_paths(plan.study.imaging_groups),
    output:
        page=paths.REPORT,
        figures=directory(paths.FIGURE_DIRECTORY),
        misclassified=paths.get_table_path("misclassified"),
    log: "logs/write_report.log"
    params: **get_step_params("write_report")
    resources: **get_step_resources("write_report")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule write_model_file:
    """Write the final models to one file, with everything else that prediction needs."""
    input:
        groups=plan.list_feature_paths(),
        summary=paths.get_table_path("summary"),
        winners=paths.get_table_path("winners"),
        contents=plan.bind(list_model_inputs),
    output:
        model=paths.MODEL,
    log: "logs/write_model_file.log"
    params: **get_step_params("write_model_file")
    resources: **get_step_resources("write_model_file")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND
