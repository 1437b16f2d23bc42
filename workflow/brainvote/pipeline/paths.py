"""Path patterns of the workflow's files, relative to the study directory."""

WORK_DIRECTORY = "results/work"

# TBSS.
TBSS_DIRECTORY = "results/tbss"
FA_TEMPLATE = TBSS_DIRECTORY + "/template.nii.gz"
MEAN_FA = TBSS_DIRECTORY + "/mean_FA.nii.gz"
SKELETON_MASK = TBSS_DIRECTORY + "/mean_FA_skeleton_mask.nii.gz"
SKELETON_STACK = TBSS_DIRECTORY + "/all_{measure}_skeletonised.nii.gz"
SCAN_ORDER = TBSS_DIRECTORY + "/scans.tsv"
# The inputs of the skeleton. They are published only after quality control has passed.
UNCHECKED_MEAN_FA = WORK_DIRECTORY + "/tbss/mean_FA.nii.gz"
UNCHECKED_FA_MASK = WORK_DIRECTORY + "/tbss/mean_FA_mask.nii.gz"
EIGENVALUE = WORK_DIRECTORY + "/tbss/tensors/{scan}_{eigenvalue}.nii.gz"
ALIGNED_FA = WORK_DIRECTORY + "/tbss/scans/{scan}_FA.nii.gz"
WARP_STEM = WORK_DIRECTORY + "/tbss/scans/{scan}_warp"
REGISTRATION_DIAGNOSTICS = WORK_DIRECTORY + "/tbss/scans/{scan}_outcome.npz"
PROJECTION_POSITIONS = WORK_DIRECTORY + "/tbss/positions.npy"
SCAN_PROJECTION = WORK_DIRECTORY + "/tbss/rows/{measure}/{scan}.npy"
PROJECTION = WORK_DIRECTORY + "/tbss/projected/{measure}.npz"

# VBM.
TISSUE_MAP = "results/vbm/maps/{scan}_{measure}.nii.gz"
TISSUE_VOLUMES = "results/vbm/tissue_volumes.tsv"
MEAN_GM = "results/vbm/mean_GM.nii.gz"
GM_MASK = "results/vbm/GM_mask.nii.gz"
BRAIN_MASK = "results/vbm/brain_mask.nii.gz"
DARTEL_DIRECTORY = "results/vbm/dartel"
TISSUE_PRIORS = WORK_DIRECTORY + "/vbm/priors.npz"
SPM_SEGMENTATION = WORK_DIRECTORY + "/vbm/scans/{scan}_spm"
VBM_SCAN_METRICS = WORK_DIRECTORY + "/vbm/scans/{scan}_outcome.npz"

# Quality control.
QUALITY_METRICS = WORK_DIRECTORY + "/{stage}/review.npz"
NEW_QUALITY_METRICS = WORK_DIRECTORY + "/{stage}/new_review.npz"
QUALITY_TABLE = "results/{stage}/quality.tsv"
QUALITY_PAGE = "results/{stage}/quality.html"

# Features.
NEAR_DUPLICATES = WORK_DIRECTORY + "/{stage}/near_duplicates.json"
FEATURES = WORK_DIRECTORY + "/features/{group}.npz"
ATLAS = WORK_DIRECTORY + "/atlases/{group}.npz"

# Experiments. The studies differ in repeats and groups, so they share only the features.
_CONTRAST = WORK_DIRECTORY + "/{study}/{contrast}"
OUTER_SPLITS = _CONTRAST + "/{cohort}/splits.npz"
FULL_COHORT_SPLITS = OUTER_SPLITS.replace("{cohort}", "everyone")
UNDERSAMPLED_SPLITS = OUTER_SPLITS.replace("{cohort}", "undersampled")
GRAM_MATRICES = _CONTRAST + "/{cohort}/grams/{group}.npy"
FEATURE_MASK = _CONTRAST + "/{cohort}/masks/{group}.npz"
T_MAP = _CONTRAST + "/{cohort}/t-maps/{group}.npz"
CLASS_TABLE = _CONTRAST + "/classes/{table}.tsv"
COVARIATES = _CONTRAST + "/covariates.npz"
PREDICTOR = _CONTRAST + "/predictor.npz"
BRANCH = _CONTRAST + "/{protocol}/{balancing}"
BRANCH_KEYS = ("study", "contrast", "protocol", "balancing")
INNER_SPLITS = BRANCH + "/folds.npz"
BRANCH_TABLE = BRANCH + "/{table}.tsv"
PREDICTIONS = BRANCH + "/predictions/{group}/{model}.npz"
SUBSETS = BRANCH + "/subsets/{group}/{model}.npz"
_NESTED_BRANCH = BRANCH.replace("{protocol}", "nested")
NESTED_SUMMARY = _NESTED_BRANCH + "/summary.tsv"
NESTED_CONCLUSIONS = _NESTED_BRANCH + "/conclusions.tsv"
NULL_SCORES = _NESTED_BRANCH + "/permutations/{batch}.npz"
PERMUTATION_TABLE = _NESTED_BRANCH + "/permutations/{table}.tsv"

# Final outputs.
FEATURE_TABLE_DIRECTORY = "results/features"
IMPORTANCE_DIRECTORY = "results/importance"
FIGURE_DIRECTORY = "results/figures"
REPORT = "results/report.html"
MODEL = "results/model.npz"

CLASS_TABLE_NAMES = ("demographics", "confounds")
PERMUTATION_TABLE_NAMES = ("permutations", "conclusions")
_COMMON_TABLES = (
    *("predictions", "scores", "summary", "comparisons", "choices", "winners", "folds"),
    *("conclusions", "added_value", "scans"),
)
BRANCH_TABLE_NAMES = (*_COMMON_TABLES, "selected", "subsets", "timings")
TABLE_NAMES_BY_STUDY = {"ensemble": _COMMON_TABLES, "selection": BRANCH_TABLE_NAMES}


def get_table_path(name: str) -> str:
    """Return the path of the result table `name`."""
    # Timings differ between runs, so they are kept apart from the reproducible tables.
    return "results/timings.tsv" if name == "timings" else f"results/tables/{name}.tsv"
