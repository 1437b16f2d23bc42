from brainvote.pipeline.steps import evaluation, experiment, importance


rule describe_classes:
    """Compare the classes' demographics, and score a model of the demographics alone."""
    input:
        splits=paths.FULL_COHORT_SPLITS,
        volumes=plan.bind(evaluation.list_described_volumes),
    output:
        tables=expand(paths.CLASS_TABLE, table=paths.CLASS_TABLE_NAMES, allow_missing=True),
    log: "logs/describe_classes/{study}/{contrast}.log"
    params: **get_step_params("describe_classes")
    resources: **get_step_resources("describe_classes")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule evaluate_branch:
    """Combine, score and test every configuration of one branch."""
    input:
        predictions=plan.bind(evaluation.list_prediction_paths),
        subsets=plan.bind(evaluation.list_subset_paths),
        splits=plan.bind(experiment.get_splits_path),
        inner_splits=paths.INNER_SPLITS,
        covariates=paths.COVARIATES,
    output:
        tables=expand(paths.BRANCH_TABLE, table=paths.BRANCH_TABLE_NAMES, allow_missing=True),
    log: "logs/evaluate_branch/{study}/{contrast}/{protocol}-{balancing}.log"
    params: **get_step_params("evaluate_branch")
    resources: **get_step_resources("evaluate_branch")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule run_permutations:
    """Run the nested experiment, t-tests included, on a batch of label permutations."""
    input:
        groups=plan.bind(experiment.list_study_features),
        splits=paths.FULL_COHORT_SPLITS,
        covariates=paths.COVARIATES,
        t_test_inputs=plan.bind(evaluation.list_t_test_inputs),
    output:
        null_scores=paths.NULL_SCORES,
    log: "logs/run_permutations/{study}/{contrast}/{balancing}-{batch}.log"
    params: **get_step_params("run_permutations")
    resources: **get_step_resources("run_permutations")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule compute_p_values:
    """Compare the scores with their permutation distribution, and update the conclusion."""
    input:
        summary=paths.NESTED_SUMMARY,
        untested_conclusions=paths.NESTED_CONCLUSIONS,
        splits=paths.FULL_COHORT_SPLITS,
        covariates=paths.COVARIATES,
        batches=plan.bind(evaluation.list_null_score_paths),
    output:
        tables=expand(
            paths.PERMUTATION_TABLE, table=paths.PERMUTATION_TABLE_NAMES, allow_missing=True
        ),
    log: "logs/compute_p_values/{study}/{contrast}/{balancing}.log"
    params: **get_step_params("compute_p_values")
    resources: **get_step_resources("compute_p_values")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule compute_importance:
    """Rank and map each group's features, from its classifier's stored outputs."""
    input:
        results=plan.bind(importance.list_importance_inputs),
    output:
        directory=directory(paths.IMPORTANCE_DIRECTORY),
    log: "logs/compute_importance.log"
    params: **get_step_params("compute_importance")
    resources: **get_step_resources("compute_importance")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND
