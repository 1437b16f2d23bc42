samples: participants.tsv
final_models: true
contrasts:
  - [HC, AD]
tbss:
  maps: {FA: "dti/{participant_id}_FA.nii.gz"}
  template: template.nii.gz
groups:
  tracts: {regions: FA}
ensemble: {models: [svm], balancing: [none]}
models:
  svm: {C: [1], degree: [1], gamma: []}
importance: {enabled: false}
evaluation: {protocols: [nested], folds: 2, repeats: 1, inner_folds: 2}
