# The selection study on OASIS-1's grey-matter maps. Run `python prepare.py` first.
samples: participants.tsv
keep: {age: {min: 60}}  # The young have no dementia, and would be told apart by their age.
contrasts:
  - [NC, AD]

vbm:
  maps: {GM: "{grey_matter}"}

groups:
  volumes: {regions: GM, atlas: aal}
  texture: {texture: GM}

selection:
  balancing: [weights, none]
