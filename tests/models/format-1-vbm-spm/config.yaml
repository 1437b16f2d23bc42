samples: participants.tsv
final_models: true
contrasts:
  - [NC, AD]
vbm:
  t1: "anat/{participant_id}_T1w.nii.gz"
  voxel_size: 4
  engine: spm
  spm: {runner: octave, path: spm/spm12, program: spm/octave, templates: templates}
groups:
  volumes: {regions: GM}
ensemble: {models: [svm], balancing: [none]}
models:
  svm: {C: [1], degree: [1], gamma: []}
importance: {enabled: false}
evaluation: {protocols: [nested], folds: 2, repeats: 1, inner_folds: 2}
