# Give your scheduler's command with --cluster-generic-submit-cmd.
executor: cluster-generic
jobs: 100
# The most cores that one submission takes. The jobs of a group run this many at a time.
cores: 4
local-cores: 1
scheduler: greedy
# Each retry asks for the first attempt's memory and time once more.
retries: 2
# A shared file system can be slow to show a finished job's files.
latency-wait: 60
rerun-incomplete: true
show-failed-logs: true
# Not `rules`, which would hide failed jobs too.
quiet: [host]
# Short jobs of one rule go in one submission. A group of one rule can never wait for itself.
groups:
  fit_tensors: fit_tensors
  register_scan: register_scan
  project_scan: project_scan
  normalize_scan: normalize_scan
  read_features: read_features
  extract_skeleton_features: extract_skeleton_features
  compute_tract_means: compute_tract_means
  resample_atlas: resample_atlas
  make_outer_splits: make_outer_splits
  make_covariate_terms: make_covariate_terms
  describe_classes: describe_classes
  make_inner_splits: make_inner_splits
  compute_gram_matrices: compute_gram_matrices
  cross_validate: cross_validate
  evaluate_branch: evaluate_branch
group-components:
  fit_tensors: 12
  register_scan: 20
  project_scan: 80
  normalize_scan: 20
  read_features: 4
  extract_skeleton_features: 4
  compute_tract_means: 4
  resample_atlas: 4
  make_outer_splits: 20
  make_covariate_terms: 20
  describe_classes: 8
  make_inner_splits: 20
  compute_gram_matrices: 20
  cross_validate: 16
  evaluate_branch: 12
