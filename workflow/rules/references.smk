# Quality control, and the images derived from the whole cohort. predict.smk omits this file.
from brainvote.pipeline.steps.features import get_mask_path
from brainvote.pipeline.steps.references import list_atlas_targets


if "template" in tbss.references:

    rule copy_template:
        """Copy the user's FA template."""
        output:
            template=paths.FA_TEMPLATE,
        log: "logs/copy_template.log"
        params: **get_step_params("copy_template")
        resources: **get_step_resources("copy_template")
        conda: BRAINVOTE_ENVIRONMENT
        shell: STEP_COMMAND

elif tbss.measures and tbss.registers_scans:

    rule build_template:
        """Build an FA template in MNI space from a subset of the scans."""
        input:
            eigenvalues=tbss.list_eigenvalue_paths(*tbss.select_template_scans()),
        output:
            template=paths.FA_TEMPLATE,
        log: "logs/build_template.log"
        params: **get_step_params("build_template")
        resources: **get_step_resources("build_template")
        conda: BRAINVOTE_ENVIRONMENT
        shell: STEP_COMMAND


if tbss.measures:

    rule compute_mean_fa:
        """Compute the mean FA, the common mask and each scan's quality metrics."""
        input:
            aligned=tbss.list_aligned_fa_paths(*tbss.scans),
            template=tbss.select_if_registered(paths.FA_TEMPLATE),
            diagnostics=tbss.list_registration_outputs(paths.REGISTRATION_DIAGNOSTICS),
        output:
            mean=paths.UNCHECKED_MEAN_FA,
            mask=paths.UNCHECKED_FA_MASK,
            quality=tbss.quality_metrics_path,
        log: "logs/compute_mean_fa.log"
        params: **get_step_params("compute_mean_fa")
        resources: **get_step_resources("compute_mean_fa")
        conda: BRAINVOTE_ENVIRONMENT
        shell: STEP_COMMAND

    rule compute_skeleton:
        """Compute the skeleton and its distance map, after quality control."""
        input:
            mean=paths.UNCHECKED_MEAN_FA,
            mask=paths.UNCHECKED_FA_MASK,
            quality_table=ancient(tbss.quality_table_path),
        output:
            skeleton=tbss.skeleton_paths,
        log: "logs/compute_skeleton.log"
        params: **get_step_params("compute_skeleton")
        resources: **get_step_resources("compute_skeleton")
        conda: TBSS_ENVIRONMENT
        shell: STEP_COMMAND


if vbm.measures and not vbm.engine:

    rule compute_map_quality:
        """Compare each precomputed map with the cohort's mean."""
        output:
            quality=vbm.quality_metrics_path,
        log: "logs/compute_map_quality.log"
        params: **get_step_params("compute_map_quality")
        resources: **get_step_resources("compute_map_quality")
        conda: BRAINVOTE_ENVIRONMENT
        shell: STEP_COMMAND


if vbm.measures:

    rule compute_brain_masks:
        """Compute the mean grey matter and the masks, after quality control."""
        input:
            computed_maps=vbm.list_computed_maps("GM"),
            quality_table=ancient(vbm.quality_table_path),
        output:
            mean=paths.MEAN_GM,
            gm_mask=paths.GM_MASK,
            brain_mask=paths.BRAIN_MASK,
        log: "logs/compute_brain_masks.log"
        params: **get_step_params("compute_brain_masks")
        resources: **get_step_resources("compute_brain_masks")
        conda: BRAINVOTE_ENVIRONMENT
        shell: STEP_COMMAND


rule check_scan_quality:
    """Stop the run if any scan fails quality control, and name those scans."""
    input:
        quality=paths.QUALITY_METRICS,
    output:
        table=paths.QUALITY_TABLE,
    # It takes a second, and on a cluster its message would reach only a log file.
    localrule: True
    log: "logs/check_scan_quality/{stage}.log"
    params: **get_step_params("check_scan_quality")
    resources: **get_step_resources("check_scan_quality")
    conda: BRAINVOTE_ENVIRONMENT
    shell: ECHOED_STEP_COMMAND


rule resample_atlas:
    """Resample a group's atlas to the grid of its maps."""
    input:
        mask=plan.bind(get_mask_path),
        target=plan.bind(list_atlas_targets),
    output:
        atlas=paths.ATLAS,
    log: "logs/resample_atlas/{group}.log"
    params: **get_step_params("resample_atlas")
    resources: **get_step_resources("resample_atlas")
    conda: BRAINVOTE_ENVIRONMENT
    shell: STEP_COMMAND
