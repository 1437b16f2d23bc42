"""The sample sheet and what it defines: scans, cohort, contrasts and covariates."""
