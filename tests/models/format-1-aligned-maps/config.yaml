samples: participants.tsv
final_models: true
contrasts:
  - [HC, AD]
tbss:
  maps: {FA: "dti/{participant_id}_FA.nii.gz", RD: "dti/{participant_id}_RD.nii.gz"}
  aligned: true
vbm:
  maps: {GM: "mri/{participant_id}_GM.nii.gz"}
groups:
  FA: {tbss: FA}
  tracts: {regions: RD, atlas: atlas.nii.gz}
  volumes: {regions: GM}
  texture: {texture: GM, levels: 8}
  grey: {voxels: GM, smoothing: 4}
ensemble: {configurations: [[FA, tracts], [volumes, texture, grey]], models: [svm], balancing: [none]}
selection: {groups: [FA, volumes, grey], methods: [svm], balancing: [none], t_test: {voxels: 5, p: 0.05}}
models:
  svm: {C: [1], degree: [1], gamma: []}
importance: {enabled: false}
evaluation: {protocols: [nested], folds: 2, repeats: 1, inner_folds: 2}
