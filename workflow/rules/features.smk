from brainvote.pipeline.steps.features import get_mask_path, get_projection_path, list_computed_maps


rule read_features:
    """Read one group from the user's table or maps."""
    output:
        features=paths.FEATURES,
    wildcard_constraints:
        group=match_any(plan.study.groups),
    log: "logs/read_features/{group}.log"
    params: **get_step_params("read_features")
    resources: **get_step_resources("read_features")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule extract_skeleton_features:
    """Use a TBSS measure's skeleton voxels as a group."""
    input:
        projection=plan.bind(get_projection_path),
    output:
        features=paths.FEATURES,
    wildcard_constraints:
        group=match_any(plan.list_imaging_groups("tbss")),
    log: "logs/extract_skeleton_features/{group}.log"
    params: **get_step_params("extract_skeleton_features")
    resources: **get_step_resources("extract_skeleton_features")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule compute_tract_means:
    """Compute a TBSS measure's mean in each atlas region."""
    input:
        projection=plan.bind(get_projection_path),
        atlas=paths.ATLAS,
    output:
        features=paths.FEATURES,
    wildcard_constraints:
        group=match_any(plan.list_imaging_groups("regions", "tbss")),
    log: "logs/compute_tract_means/{group}.log"
    params: **get_step_params("compute_tract_means")
    resources: **get_step_resources("compute_tract_means")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule compute_tissue_volumes:
    """Compute a tissue's volume in each atlas region."""
    input:
        computed_maps=plan.bind(list_computed_maps),
        atlas=paths.ATLAS,
    output:
        features=paths.FEATURES,
    wildcard_constraints:
        group=match_any(plan.list_imaging_groups("regions", "vbm")),
    log: "logs/compute_tissue_volumes/{group}.log"
    params: **get_step_params("compute_tissue_volumes")
    resources: **get_step_resources("compute_tissue_volumes")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule extract_voxel_features:
    """Use a VBM map's smoothed voxels as a group."""
    input:
        computed_maps=plan.bind(list_computed_maps),
        mask=plan.bind(get_mask_path),
    output:
        features=paths.FEATURES,
    wildcard_constraints:
        group=match_any(plan.list_imaging_groups("voxels")),
    log: "logs/extract_voxel_features/{group}.log"
    params: **get_step_params("extract_voxel_features")
    resources: **get_step_resources("extract_voxel_features")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule compute_texture_features:
    """Compute all scans' texture features in one job: a scan takes less time than a job's start."""
    input:
        computed_maps=plan.bind(list_computed_maps),
        mask=paths.BRAIN_MASK,
    output:
        features=paths.FEATURES,
    wildcard_constraints:
        group=match_any(plan.list_imaging_groups("texture")),
    log: "logs/compute_texture_features/{group}.log"
    params: **get_step_params("compute_texture_features")
    resources: **get_step_resources("compute_texture_features")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


# These two read a stage's own outputs, and no group, so that editing a group redraws no folds.
rule find_tbss_near_duplicates:
    """Find rescans under different ids, from the FA skeletons."""
    input:
        projection=paths.PROJECTION.format(measure="FA"),
    output:
        near_duplicates=paths.NEAR_DUPLICATES.format(stage="tbss"),
    log: "logs/find_tbss_near_duplicates.log"
    params: **get_step_params("find_tbss_near_duplicates")
    resources: **get_step_resources("find_tbss_near_duplicates")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND


rule find_vbm_near_duplicates:
    """Find rescans under different ids, from the grey-matter maps."""
    input:
        computed_maps=plan.vbm.list_computed_maps("GM"),
        mask=paths.GM_MASK,
    output:
        near_duplicates=paths.NEAR_DUPLICATES.format(stage="vbm"),
    log: "logs/find_vbm_near_duplicates.log"
    params: **get_step_params("find_vbm_near_duplicates")
    resources: **get_step_resources("find_vbm_near_duplicates")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND
