from brainvote.pipeline.steps import experiment
from brainvote.pipeline.steps.features import list_computed_maps


wildcard_constraints:
    study="ensemble|selection",
    contrast="[^/]+",
    cohort="everyone|undersampled|sites",
    protocol="nested|paper|leave-site-out",
    balancing="none|iht|weights",
    model="[^/]+",
    batch="[0-9]+",


ruleorder: undersample_folds > make_inner_splits


rule make_outer_splits:
    """Assign a contrast's scans to outer folds, at random or by site."""
    input:
        volumes=plan.bind(experiment.list_confound_volumes),
        near_duplicates=plan.bind(experiment.list_study_near_duplicates),
    output:
        splits=paths.OUTER_SPLITS,
    wildcard_constraints:
        cohort="everyone|sites",
    log: "logs/make_outer_splits/{study}/{contrast}/{cohort}.log"
    params: **get_step_params("make_outer_splits")
    resources: **get_step_resources("make_outer_splits")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule make_covariate_terms:
    """Encode the covariates of a contrast's evaluation. No model depends on them."""
    input:
        volumes=plan.bind(experiment.list_covariate_volumes),
    output:
        covariates=paths.COVARIATES,
    log: "logs/make_covariate_terms/{study}/{contrast}.log"
    params: **get_step_params("make_covariate_terms")
    resources: **get_step_resources("make_covariate_terms")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule undersample_cohort:
    """IHT under `paper`: undersample once, and split the remaining scans."""
    input:
        full_splits=paths.FULL_COHORT_SPLITS,
        groups=plan.bind(experiment.list_study_features),
    output:
        splits=paths.UNDERSAMPLED_SPLITS,
    log: "logs/undersample_cohort/{study}/{contrast}.log"
    params: **get_step_params("undersample_cohort")
    resources: **get_step_resources("undersample_cohort")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule undersample_folds:
    """IHT under the other protocols: undersample each training set, and draw its inner folds."""
    input:
        splits=plan.bind(experiment.get_splits_path),
        groups=plan.bind(experiment.list_study_features),
    output:
        inner_splits=paths.INNER_SPLITS,
    wildcard_constraints:
        protocol="nested|leave-site-out",
        balancing="iht",
    log: "logs/undersample_folds/{study}/{contrast}/{protocol}-{balancing}.log"
    params: **get_step_params("undersample_folds")
    resources: **get_step_resources("undersample_folds")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule make_inner_splits:
    """Draw the inner folds of any other protocol and balancing."""
    input:
        splits=plan.bind(experiment.get_splits_path),
    output:
        inner_splits=paths.INNER_SPLITS,
    log: "logs/make_inner_splits/{study}/{contrast}/{protocol}-{balancing}.log"
    params: **get_step_params("make_inner_splits")
    resources: **get_step_resources("make_inner_splits")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule compute_gram_matrices:
    """Compute one group's Gram matrices, for every pipeline that can use them."""
    input:
        group=paths.FEATURES,
        splits=paths.OUTER_SPLITS,
    output:
        grams=paths.GRAM_MATRICES,
    log: "logs/compute_gram_matrices/{study}/{contrast}/{cohort}-{group}.log"
    params: **get_step_params("compute_gram_matrices")
    resources: **get_step_resources("compute_gram_matrices")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule select_regions:
    """Select a group's regions by a t-test, on each training set and on all scans."""
    input:
        computed_maps=plan.bind(list_computed_maps),
        brain_mask=paths.BRAIN_MASK,
        atlas=paths.ATLAS,
        splits=paths.OUTER_SPLITS,
    output:
        feature_mask=paths.FEATURE_MASK,
        t_map=paths.T_MAP,
    wildcard_constraints:
        group=match_any(plan.t_test_region_groups),
    log: "logs/select_regions/{study}/{contrast}/{cohort}-{group}.log"
    params: **get_step_params("select_regions")
    resources: **get_step_resources("select_regions")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule select_voxels:
    """Select a group's voxels by a t-test, on each training set and on all scans."""
    input:
        group=paths.FEATURES,
        splits=paths.OUTER_SPLITS,
    output:
        feature_mask=paths.FEATURE_MASK,
    wildcard_constraints:
        group=match_any(plan.t_test_voxel_groups),
    log: "logs/select_voxels/{study}/{contrast}/{cohort}-{group}.log"
    params: **get_step_params("select_voxels")
    resources: **get_step_resources("select_voxels")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule select_features:
    """Run a slow selector, such as RF-AUC-Cor, for every fold and every candidate."""
    input:
        groups=plan.bind(experiment.list_study_features),
        masks=plan.bind(experiment.list_mask_paths),
        splits=plan.bind(experiment.get_splits_path),
        inner_splits=paths.INNER_SPLITS,
    output:
        subsets=paths.SUBSETS,
    # These are the longest jobs, and others depend on them.
    priority: 1
    log: "logs/select_features/{study}/{contrast}/{protocol}-{balancing}-{group}-{model}.log"
    params: **get_step_params("select_features")
    resources: **get_step_resources("select_features")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule cross_validate:
    """Tune and test one pipeline over all folds."""
    input:
        features=plan.bind(experiment.list_pipeline_features),
        masks=plan.bind(experiment.list_mask_paths),
        subsets=plan.bind(experiment.list_pipeline_subsets),
        splits=plan.bind(experiment.get_splits_path),
        inner_splits=paths.INNER_SPLITS,
    output:
        predictions=paths.PREDICTIONS,
    log: "logs/cross_validate/{study}/{contrast}/{protocol}-{balancing}-{group}-{model}.log"
    params: **get_step_params("cross_validate")
    resources: **get_step_resources("cross_validate")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule train_models:
    """Train one study's final models for one contrast, on all scans."""
    input:
        groups=plan.bind(experiment.list_study_features),
        masks=plan.bind(experiment.list_mask_paths),
        splits=paths.FULL_COHORT_SPLITS,
    output:
        predictor=paths.PREDICTOR,
    log: "logs/train_models/{study}/{contrast}.log"
    params: **get_step_params("train_models")
    resources: **get_step_resources("train_models")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND
