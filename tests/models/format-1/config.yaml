# The study that trained model.npz, on random numbers.
samples: participants.tsv
columns: {site: site}
confounds: [age, sex]
contrasts:
  - [HC, AD]
  - [HC, MCI, AD]
groups:
  tracts: {table: tracts.csv}
  scores: {table: scores.csv}
ensemble: {models: [mlp], balancing: [weights]}
selection: {methods: [all-features, svm, knn-rfe-pca], balancing: [none]}
models:
  svm: {C: [1], degree: [], gamma: [0.1]}
  forest: {trees: [5]}
  mlp: {activation: [relu], layers: [1], units: [3]}
evaluation: {protocols: [nested], folds: 2, repeats: 1, inner_folds: 2}
