if tbss.measures and tbss.fits_tensors:

    rule fit_tensors:
        """Fit diffusion tensors to one raw scan."""
        output:
            eigenvalues=tbss.eigenvalue_patterns,
        log: "logs/fit_tensors/{scan}.log"
        params: **get_step_params("fit_tensors")
        resources: **get_step_resources("fit_tensors")
        conda: BRAINVOTE_ENVIRONMENT
        shell: STEP_COMMAND


if tbss.measures:

    rule register_scan:
        """Erode one scan's FA and register it to the template."""
        input:
            eigenvalues=lambda wildcards: tbss.list_eigenvalue_paths(wildcards.scan),
            template=paths.FA_TEMPLATE,
        output:
            aligned=paths.ALIGNED_FA,
            warp=tbss.warp_pattern,
            diagnostics=paths.REGISTRATION_DIAGNOSTICS,
        log: "logs/register_scan/{scan}.log"
        params: **get_step_params("register_scan")
        resources: **get_step_resources("register_scan")
        conda: TBSS_ENVIRONMENT
        shell: STEP_COMMAND

    rule export_skeleton_images:
        """Write each measure as a 4D image, for randomise and FSLeyes."""
        input:
            projections=expand(paths.PROJECTION, measure=tbss.measures),
        output:
            images=expand(paths.SKELETON_STACK, measure=tbss.measures),
            scan_order=paths.SCAN_ORDER,
        log: "logs/export_skeleton_images.log"
        params: **get_step_params("export_skeleton_images")
        resources: **get_step_resources("export_skeleton_images")
        conda: BRAINVOTE_ENVIRONMENT
        shell: STEP_COMMAND


if tbss.measures and tbss.uses_fsl:

    rule project_scan:
        """Project one measure of one scan onto the skeleton, with FSL."""
        input:
            skeleton=tbss.skeleton_paths,
            eigenvalues=lambda wildcards: tbss.list_eigenvalue_paths(wildcards.scan),
            aligned=lambda wildcards: tbss.list_aligned_fa_paths(wildcards.scan),
            warp=tbss.select_if_registered(tbss.warp_pattern),
        output:
            row=paths.SCAN_PROJECTION,
        log: "logs/project_scan/{measure}/{scan}.log"
        params: **get_step_params("project_scan")
        resources: **get_step_resources("project_scan")
        conda: FSL_ENVIRONMENT
        shell: STEP_COMMAND

    rule stack_projections:
        """Stack the scans' projections of one measure."""
        input:
            skeleton=tbss.skeleton_paths,
            rows=tbss.expand_scans(paths.SCAN_PROJECTION, measure="{measure}"),
        output:
            projection=paths.PROJECTION,
        log: "logs/stack_projections/{measure}.log"
        params: **get_step_params("stack_projections")
        resources: **get_step_resources("stack_projections")
        conda: BRAINVOTE_ENVIRONMENT
        shell: STEP_COMMAND

elif tbss.measures:

    ruleorder: project_fa > project_measure

    rule project_fa:
        """Project every scan's FA in one job: a scan takes less time than starting a job."""
        input:
            skeleton=tbss.skeleton_paths,
            aligned=tbss.list_aligned_fa_paths(*tbss.scans),
        output:
            projection=paths.PROJECTION.format(measure="FA"),
            positions=paths.PROJECTION_POSITIONS,
        log: "logs/project_fa.log"
        params: **get_step_params("project_fa")
        resources: **get_step_resources("project_fa")
        conda: BRAINVOTE_ENVIRONMENT
        shell: STEP_COMMAND

    rule project_measure:
        """Sample another measure at the positions that FA's projection selected."""
        input:
            positions=paths.PROJECTION_POSITIONS,
            eigenvalues=tbss.list_eigenvalue_paths(*tbss.scans),
            warps=tbss.list_registration_outputs(tbss.warp_pattern),
        output:
            projection=paths.PROJECTION,
        log: "logs/project_measure/{measure}.log"
        params: **get_step_params("project_measure")
        resources: **get_step_resources("project_measure")
        conda: BRAINVOTE_ENVIRONMENT
        shell: STEP_COMMAND
