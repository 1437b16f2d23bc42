if vbm.engine == "builtin":

    rule prepare_priors:
        """Prepare the ICBM152 priors once for all scans."""
        output:
            priors=paths.TISSUE_PRIORS,
        log: "logs/prepare_priors.log"
        params: **get_step_params("prepare_priors")
        resources: **get_step_resources("prepare_priors")
        conda: BRAINVOTE_ENVIRONMENT
        shell: STEP_COMMAND

    rule normalize_scan:
        """Segment, register and modulate one T1 scan."""
        input:
            priors=paths.TISSUE_PRIORS,
        output:
            maps=vbm.map_patterns,
            metrics=paths.VBM_SCAN_METRICS,
        log: "logs/normalize_scan/{scan}.log"
        params: **get_step_params("normalize_scan")
        resources: **get_step_resources("normalize_scan")
        conda: BRAINVOTE_ENVIRONMENT
        shell: STEP_COMMAND


if vbm.engine == "spm":

    rule segment_with_spm:
        """Run SPM's Segment on a copy of one T1 scan."""
        output:
            segmentation=directory(paths.SPM_SEGMENTATION),
        log: "logs/segment_with_spm/{scan}.log"
        params: **get_step_params("segment_with_spm")
        resources: **get_step_resources("segment_with_spm")
        conda: SPM_ENVIRONMENT
        shell: STEP_COMMAND

    rule create_dartel_template:
        """Create DARTEL's templates from the cohort, or copy the user's."""
        input:
            segmentations=expand(paths.SPM_SEGMENTATION, scan=list(vbm.dartel_indices)),
        output:
            templates=directory(paths.DARTEL_DIRECTORY),
        log: "logs/create_dartel_template.log"
        params: **get_step_params("create_dartel_template")
        resources: **get_step_resources("create_dartel_template")
        conda: SPM_ENVIRONMENT
        shell: STEP_COMMAND

    rule normalize_with_spm:
        """Warp one scan to MNI space with DARTEL, and modulate it."""
        input:
            segmentation=paths.SPM_SEGMENTATION,
            templates=paths.DARTEL_DIRECTORY,
        output:
            maps=vbm.map_patterns,
            metrics=paths.VBM_SCAN_METRICS,
        log: "logs/normalize_with_spm/{scan}.log"
        params: **get_step_params("normalize_with_spm")
        resources: **get_step_resources("normalize_with_spm")
        conda: SPM_ENVIRONMENT
        shell: STEP_COMMAND


if vbm.engine:

    rule collect_tissue_metrics:
        """Collect each scan's quality metrics and tissue volumes."""
        input:
            scan_metrics=vbm.expand_scans(paths.VBM_SCAN_METRICS),
        output:
            quality=vbm.quality_metrics_path,
            volumes=paths.TISSUE_VOLUMES,
        log: "logs/collect_tissue_metrics.log"
        params: **get_step_params("collect_tissue_metrics")
        resources: **get_step_resources("collect_tissue_metrics")
        conda: BRAINVOTE_ENVIRONMENT
        shell: STEP_COMMAND
