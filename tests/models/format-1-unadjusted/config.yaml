samples: participants.tsv
final_models: true
contrasts:
  - [HC, AD]
groups:
  tracts: {table: tracts.csv}
  scores: {table: scores.csv}
ensemble: {models: [mlp], balancing: [iht]}
selection: {k: [0, 1], balancing: [none]}
models:
  svm: {C: [1], degree: [], gamma: [1]}
  forest: {trees: [5]}
  mlp: {activation: [tanh], layers: [2], units: [3]}
importance: {enabled: false}
evaluation: {protocols: [nested], folds: 2, repeats: 1, inner_folds: 2}
