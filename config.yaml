# The demo: both studies on real diffusion data, 24 people with ALS and 24 controls.
samples: examples/als-tracts/subjects.csv
columns:
  id: subjectID
  label: class
contrasts:
  - [CTRL, ALS]  # the reference class, then the positive class

groups:
  FA: {table: examples/als-tracts/fa.csv}
  MD: {table: examples/als-tracts/md.csv}
  RD: {table: examples/als-tracts/rd.csv}
  LD: {table: examples/als-tracts/ad.csv}
  tracts: {table: examples/als-tracts/means.csv}

ensemble:
  groups: [FA, MD, RD, LD]
  models: [svm, forest, mlp]
  # These classes are equal. With unequal ones, omit `balancing`, so that `weights` leads.
  balancing: [none, iht]

selection:
  groups: [tracts]
  k: [0, 1, 2, 3, 4, 5]
  methods: [rf-auc-cor, all-features, pca, svm, knn-rfe-pca]
  balancing: [none, weights]

# One hidden layer, as in the reference scores in docs/performance.md.
# Leave `models` out for the default grids, which also try two.
models:
  mlp: {layers: [1]}

evaluation:
  protocols: [nested, paper]
  folds: 10
  # Left out, `repeats` is 10 for the ensemble study and 5 for the selection study.
