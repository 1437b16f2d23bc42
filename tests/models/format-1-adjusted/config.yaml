samples: participants.tsv
final_models: true
columns: {site: site}
confounds: [age, sex]
contrasts:
  - [HC, MCI, AD]
groups:
  tracts: {table: tracts.csv}
  scores: {table: scores.csv}
  voxels: {maps: "maps/{participant_id}.nii.gz", mask: mask.nii.gz}
ensemble: {groups: [tracts, scores], models: [forest], balancing: [weights]}
selection: {groups: [scores, voxels], k: [0, 1], balancing: [weights], t_test: {voxels: 4}}
models:
  svm: {C: [1], degree: [2], gamma: []}
  forest: {trees: [5]}
importance: {enabled: false}
evaluation: {protocols: [nested], folds: 2, repeats: 1, inner_folds: 2}
