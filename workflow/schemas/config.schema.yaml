$schema: https://json-schema.org/draft/2020-12/schema
# A key's `title` states its purpose, for the manual. Its `description` states its values, for
# the manual and for messages.
# `validation.inputs.load_config_schema` fills in the markers that end in `From` from the registries.
description: A brainvote study. Every default is written here and nowhere else.
type: object
additionalProperties: false
required: [samples, contrasts, groups]
properties:
  samples:
    title: "the [sample sheet](inputs.md)"
    description: the path of the sample sheet, which has one row for each scan
    type: string
  columns:
    title: The sheet's columns
    description: "the sheet's columns, such as {id: participant_id, label: diagnosis}"
    type: object
    default: {}
    additionalProperties: false
    properties:
      id: {title: all scans of a subject are assigned to one fold, type: string, default: participant_id, description: the column that identifies the subject}
      visit: {title: required if a subject has several scans, type: string, description: the column that distinguishes a subject's scans}
      label: {title: may differ between a subject's scans, type: string, default: diagnosis, description: the column with the class label}
      site: {title: "adds [site removal and leave-site-out](confounds.md#sites)", type: string, description: the column that names the scanner or site}
      family: {title: "subjects who share a value form a [cluster](confounds.md#clusters); by default, detected", type: string, description: the column that identifies the family}
  keep:
    title: "the rows to analyse; a range includes its bounds and excludes empty cells"
    description: "filters on the sheet's rows, such as {session_id: [bl, m12], age: {min: 60}}"
    type: object
    default: {}
    additionalProperties:
      description: "a list of values, or a range such as {min: 60, max: 90}"
      type: [array, object]
      minItems: 1
      items: {type: string}
      minProperties: 1
      additionalProperties: false
      properties:
        min: {type: number}
        max: {type: number}
  exclude:
    title: "subjects or scans to exclude; `sub-01_m12` works too"
    description: a list of subjects (sub-01) or scans (sub-01/m12) to exclude
    type: array
    default: []
    items: {type: string}
  classes:
    title: merges or renames labels
    description: "new names for labels, such as {MCI: [EMCI, LMCI]}"
    type: object
    default: {}
    additionalProperties: {type: array, minItems: 1, items: {type: string}}
  missing:
    title: "`drop` removes a scan that lacks a file or row in any group, from all groups"
    description: the policy for a scan with a missing file or table row
    type: string
    enum: [stop, drop]
    default: stop
  confounds:
    title: "[covariates to adjust for](confounds.md), fitted on training scans"
    description: a list of up to 20 sheet columns to regress out, such as [age, sex]; tiv is the intracranial volume from FreeSurfer, CAT12 or VBM
    type: array
    default: []
    maxItems: 20
    items: {type: string}
  covariates:
    title: "[what the AUC is adjusted for](confounds.md#covariates), and added value's baseline; `[]` for none"
    description: a list of up to 20 sheet columns, such as [age, sex, education]; by default the confounds, the site and the detected columns
    type: array
    maxItems: 20
    items: {type: string}
  contrasts:
    title: "the classes to discriminate; `[HC, AD]` is named `HC-vs-AD`"
    description: a list of up to 50 contrasts of 2 to 8 classes, the reference first, such as [[HC, AD]]
    type: array
    maxItems: 50
    minItems: 1
    items:
      type: array
      minItems: 2
      maxItems: 8
      items: {type: string, maxLength: 40}
  groups:
    title: Groups
    description: "named feature groups, such as {FA: {table: fa.csv}}"
    type: object
    minProperties: 1
    propertyNames:
      description: a name of up to 40 letters, digits, spaces and the signs _ . + -
      pattern: '^\w[\w .+-]{0,39}$'
    additionalProperties:
      description: one source
      type: object
      additionalProperties: false
      oneOfFrom: sources
      dependentRequired:
        maps: [mask]
        mask: [maps]
        ids: [maps]
        worksheet: [table]
        id_column: [table]
        pivot: [table]
        categorical: [table]
        missing_values: [table]
        parcellation: [freesurfer]
        labels: [atlas]
        atlas_space: [atlas]
        levels: [texture]
        smoothing: [voxels]
      dependentSchemas:
        columns: &needs_named_features
          description: "`columns` and `ignore` only with `table`, `freesurfer` or `cat12`"
          anyOf: [{required: [table]}, {required: [freesurfer]}, {required: [cat12]}]
        ignore: *needs_named_features
        measure:
          description: "`measure` only with `freesurfer` or `cat12`"
          anyOf: [{required: [freesurfer]}, {required: [cat12]}]
        atlas:
          description: "`atlas` only with `regions` or `cat12`"
          anyOf: [{required: [regions]}, {required: [cat12]}]
        cat12:
          description: "`labels` and `atlas_space` only with `regions`"
          not: {anyOf: [{required: [labels]}, {required: [atlas_space]}]}
      properties:
        table:
          title: "a source: [a feature table](inputs.md#feature-tables)"
          description: the path of a table with a row for each scan, or a list of up to 100 such paths
          type: [string, array]
          minItems: 1
          maxItems: 100
          items: {type: string}
        columns:
          title: "with `table`, `freesurfer` or `cat12`: the features"
          description: 'a list of the columns to use, as names or glob patterns ("*_thickness"); by default, all except ids, visits, demographics and labels'
          type: array
          minItems: 1
          items: {type: string}
        ignore:
          title: "with `table`, `freesurfer` or `cat12`: columns to ignore"
          description: a list of the columns that are not features, as names or glob patterns
          type: array
          items: {type: string}
        worksheet:
          title: "with `table`: the worksheet of a workbook"
          description: a worksheet's name, or a list with one for each file; by default, the only one with the id column, or the one with the group's name
          type: [string, array]
          items: {type: string}
        id_column:
          title: "with `table`: its id column"
          description: a column's name, or a list with one for each file; by default, `columns.id` or FreeSurfer's first column
          type: [string, array]
          items: {type: string}
        pivot:
          type: object
          description: "the layout of a long table, such as {columns: [tractID, nodeID], values: fa}"
          additionalProperties: false
          required: [columns, values]
          properties:
            columns:
              title: "with [a long `table`](inputs.md#long-tables): what names a feature"
              description: a list of the columns whose cells name each row's feature, such as [tractID, nodeID]
              type: array
              minItems: 1
              items: {type: string}
            values:
              title: "with a long `table`: the values"
              description: the column that holds the values, or a list of such columns
              type: array
              minItems: 1
              items: {type: string}
        categorical:
          title: "with `table`: [categories](inputs.md#categorical-and-censored-values) coded as numbers"
          description: a list of the columns that give a feature for each level, as names or glob patterns; columns of words need no listing
          type: array
          items: {type: string}
        missing_values:
          title: "with `table`: [codes](inputs.md#codes-for-missing-values) to read as empty cells"
          description: a list of the numbers that encode a missing value, such as [-1, -4]
          type: array
          maxItems: 100
          items: {type: number}
        freesurfer:
          title: "a source: [FreeSurfer's or FastSurfer's stats files](inputs.md#freesurfer-and-fastsurfer)"
          description: 'the path of each subject directory with sheet columns, in quotes ("freesurfer/{participant_id}")'
          type: string
        cat12:
          title: "a source: [CAT12's ROI files](inputs.md#cat12)"
          description: 'a path with sheet columns, in quotes ("label/catROI_{participant_id}.xml")'
          type: string
        measure:
          title: "with `freesurfer` or `cat12`: the value of each region"
          description: volume (the default), thickness or area for FreeSurfer; a measure in CAT12's file, by default Vgm or else thickness
          type: string
        parcellation:
          title: "with `freesurfer`: the cortical regions"
          description: a parcellation such as aparc, aparc.a2009s or aparc.DKTatlas; by default none for volume, which then reads aseg.stats, and otherwise aparc
          type: string
          pattern: '^[\w.+-]+$'
        maps:
          title: "a source: [maps in one space](inputs.md#maps); needs `mask`"
          description: 'a path with sheet columns, in quotes ("fa/{participant_id}.nii.gz"), or one 4D image'
          type: string
        mask: {title: "with `maps`: the voxels that are features", type: string, description: the path of an image that marks the voxels to use}
        ids:
          title: "with a 4D `maps`: the scan of each volume"
          description: the scans of a 4D image in its order, as a list or the path of a file
          type: [string, array]
          items: {type: string}
        tbss: {title: "a source: skeleton voxels from the `tbss` section", type: string, description: "the measure to sample on the skeleton, such as FA"}
        regions: {title: "a source: [one value for each region](features.md)", type: string, description: "the tissue or TBSS measure to summarise in each region"}
        atlas:
          title: "with `regions` or `cat12`: the regions"
          description: the path of a label image, or a name such as aal; by default, cubes of 20 mm. With `cat12`, an atlas in its files
          type: string
          defaultBySource: {cat12: neuromorphometrics}
        labels: {title: "with `atlas`: their names", type: string, description: the path of the file that names the atlas's regions}
        atlas_space:
          title: "with `atlas`: whether it is registered first"
          description: mni152 to register the atlas to the cohort's template, or maps if it is in the maps' space
          type: string
          enum: [mni152, maps]
        texture: {title: "a source: [texture features](features.md) from the `vbm` section", type: string, description: "the VBM image to measure: GM, WM, CSF or T1"}
        levels:
          title: "with `texture`: intensity quantisation"
          description: a number of grey levels from 2 to 32
          type: integer
          minimum: 2
          maximum: 32
          defaultBySource: {texture: 32}
        voxels: {title: "a source: every brain voxel from the `vbm` section", type: string, description: "the VBM image to use: GM, WM, CSF or T1"}
        smoothing:
          title: "with `voxels`: Gaussian smoothing"
          description: a FWHM in mm from 0 to 30
          type: number
          minimum: 0
          maximum: 30
          defaultBySource: {voxels: 0}
  tbss:
    title: "[TBSS](tbss.md)"
    description: 'the diffusion inputs and TBSS options, such as {maps: {FA: "..."}}'
    type: object
    default: {}
    additionalProperties: false
    properties:
      engine: {title: the registration and skeletonisation engine, type: string, enum: [builtin, fsl], default: builtin, description: builtin or fsl}
      maps:
        title: each scan's native maps
        description: 'a path for each map, in quotes, such as {FA: "dti/{participant_id}_FA.nii.gz"}'
        type: object
        propertyNames:
          description: a name of up to 20 letters and digits
          pattern: '^[A-Za-z0-9]{1,20}$'
        additionalProperties: &pattern
          description: 'a path with sheet columns, in quotes ("scans/{participant_id}.nii.gz")'
          type: string
        properties: {FA: *pattern, MD: *pattern, RD: *pattern, LD: *pattern, L1: *pattern, L2: *pattern, L3: *pattern}
      dwi:
        title: "instead of `maps`: scans to fit tensors to"
        description: "raw scans, as {image: ..., bval: ..., bvec: ...} and perhaps a brain mask"
        type: object
        additionalProperties: false
        required: [image, bval, bvec]
        properties: {image: *pattern, bval: *pattern, bvec: *pattern, mask: *pattern}
      template: {title: "by default, it is built from the cohort, or FMRIB58_FA with FSL", type: string, description: the path of the FA image to register to}
      skeleton: {title: "a published skeleton, such as ENIGMA's", type: string, description: the path of a skeleton to use instead of the cohort's}
      tube_mask: {title: "FSL's lower cingulum mask, or one like it", type: string, description: the path of a mask of the tracts to search as tubes}
      threshold:
        title: the skeleton threshold
        description: the minimum mean FA on the skeleton, above 0 and below 1
        type: number
        exclusiveMinimum: 0
        exclusiveMaximum: 1
        default: 0.2
      aligned: {title: whether the maps are registered already, type: boolean, default: false, description: true or false}
      accept: &accept
        title: overrides quality control
        description: a list of subjects or scans to keep although they fail quality control
        type: array
        default: []
        items: {type: string}
      min_fit: &min_fit
        title: a scan below it fails quality control
        description: the minimum correlation with the template, from 0 to 1
        type: number
        minimum: 0
        maximum: 1
        default: 0.5
      max_loss:
        title: a scan above it fails quality control
        description: the maximum fraction of white matter missing from a scan, from 0 to 1
        type: number
        minimum: 0
        maximum: 1
        default: 0.03
  vbm:
    title: "[VBM](vbm.md)"
    description: 'T1 scans, as {t1: "..."}, or precomputed maps, as {maps: {GM: "..."}}'
    type: object
    default: {}
    additionalProperties: false
    properties:
      engine: {title: the segmentation and normalisation engine, type: string, enum: [builtin, spm], default: builtin, description: builtin or spm}
      t1:
        <<: *pattern
        title: each T1 scan
      maps:
        title: "instead of `t1`: precomputed maps"
        description: 'a path for each modulated map, such as {GM: "mri/mwp1{participant_id}.nii"}'
        type: object
        additionalProperties: false
        properties: {GM: *pattern, WM: *pattern, CSF: *pattern, T1: *pattern}
      mask: {title: the voxels to analyse, type: string, description: the path of a brain mask in the maps' space}
      voxel_size:
        title: "the grid that `t1` is normalised to"
        description: the size in mm of the maps' voxels, from 1 to 4
        type: number
        minimum: 1
        maximum: 4
        default: 1.5
      spm:
        title: "[SPM](vbm-spm.md)"
        description: "the SPM installation and its runner, such as {runner: octave, path: spm12}"
        type: object
        default: {}
        additionalProperties: false
        properties:
          runner:
            title: the program that runs SPM
            description: matlab, standalone or octave
            type: string
            enum: [matlab, standalone, octave]
            default: matlab
          path: {title: the SPM installation, type: string, description: "SPM's directory, or the standalone's run_spm12.sh"}
          runtime: {title: "for `standalone`", type: string, description: the directory of the standalone's MATLAB Runtime}
          program: {title: "by default, it is searched for on the `PATH`", type: string, description: the path of matlab or octave}
          templates: {title: "by default, DARTEL builds them from the cohort", type: string, description: a directory with Template_1.nii to Template_6.nii}
      accept: *accept
      min_fit:
        <<: *min_fit
        default: 0.7
  ensemble:
    title: "The [ensemble study](methods.md)"
    description: "the ensemble study; `ensemble: {}` takes its defaults"
    type: object
    additionalProperties: false
    properties:
      groups:
        title: the groups that vote
        description: a list of up to 30 groups, whose order sets the labels; by default, all of them
        type: array
        minItems: 1
        items: {type: string}
      configurations:
        title: "[the configurations](methods.md#configurations) to evaluate; required with more than 6 groups"
        description: a list of up to 60 group subsets, such as [[FA, MD], [FA, scores]]; by default, every subset of up to 6 groups
        type: array
        maxItems: 60
        items: {type: array, minItems: 1, items: {type: string}}
      models:
        title: the candidate model families of each group
        description: a list of model families
        type: array
        minItems: 1
        uniqueItems: true
        items: {type: string, enumFrom: models}
        default: [svm, forest, mlp]
      balancing: &balancing
        title: "[class balancing](methods.md#balancing)"
        description: a list of class balancing methods; the first is primary in the report
        type: array
        minItems: 1
        uniqueItems: true
        items: {type: string, enum: [none, iht, weights]}
        default: [weights, none, iht]
  selection:
    title: "The [selection study](selection.md)"
    description: "the selection study; `selection: {}` takes its defaults"
    type: object
    additionalProperties: false
    properties:
      groups:
        title: the features to select from
        description: a list of up to 100 groups, whose features are pooled; by default, all of them
        type: array
        minItems: 1
        items: {type: string}
      k:
        title: the number of least correlated features added after each top-ranked feature
        description: a list of up to 20 values of RF-AUC-Cor's K, whole numbers from 0 to 100
        type: array
        minItems: 1
        maxItems: 20
        uniqueItems: true
        items: {type: integer, minimum: 0, maximum: 100}
        default: [0, 1, 2, 3, 4, 5]
      methods:
        title: RF-AUC-Cor and the baseline methods
        description: a list of methods
        type: array
        minItems: 1
        uniqueItems: true
        items: {type: string, enumFrom: selection_methods}
        default: [rf-auc-cor, all-features, pca, svm, knn-rfe-pca]
      balancing:
        <<: *balancing
        default: [weights, none]
      t_test:
        title: "Its [t-test](features.md)"
        description: "the test that selects regions and voxels, such as {p: 0.001, fraction: 0.05}"
        type: object
        default: {}
        additionalProperties: false
        properties:
          smoothing: {title: Gaussian smoothing before the test, type: number, minimum: 0, maximum: 30, default: 8, description: a FWHM in mm from 0 to 30}
          p: {title: the significance threshold of a voxel, type: number, exclusiveMinimum: 0, maximum: 1, default: 0.001, description: a p-value above 0}
          fraction:
            title: the selection threshold of a region
            description: the fraction of a region's voxels that must be significant, from 0 to 1
            type: number
            minimum: 0
            maximum: 1
            default: 0.05
          voxels:
            title: the voxels with the largest t statistics
            description: the number of voxels to keep from a voxelwise group, a whole number from 1
            type: integer
            minimum: 1
            default: 300
  importance:
    title: "[Importance](importance.md)"
    description: "the options for feature importance maps and rankings, such as {atlas: aal}"
    type: object
    default: {}
    additionalProperties: false
    dependentRequired:
      labels: [atlas]
      atlas_space: [atlas]
    properties:
      enabled: {title: whether it is computed, type: boolean, default: true, description: true or false}
      atlas: {title: the regions that summarise a map, type: string, description: "the path of a label image, or a name such as aal"}
      labels: {title: "with `atlas`: their names", type: string, description: the path of the file that names the atlas's regions}
      atlas_space:
        title: "with `atlas`: whether it is registered first"
        description: mni152 to register the atlas to the cohort's template, or maps if it is in the maps' space
        type: string
        enum: [mni152, maps]
  models:
    title: Grids
    description: "each family's grid, such as {svm: {C: [0.1, 1]}}"
    type: object
    default: {}
    additionalProperties: false
    properties:
      svm:
        description: a grid with at least one degree or gamma
        type: object
        default: {}
        additionalProperties: false
        anyOf: [{properties: {degree: {minItems: 1}}}, {properties: {gamma: {minItems: 1}}}]
        properties:
          C:
            title: costs
            description: a list of up to 30 costs, each above 0 and at most 1e6
            type: array
            minItems: 1
            maxItems: 30
            items: {type: number, exclusiveMinimum: 0, maximum: 1000000}
            default: [0.01, 0.1, 1, 10, 100]
          degree:
            title: polynomial kernels; 1 is linear
            description: a list of polynomial degrees from 1 to 10; [] for none
            type: array
            maxItems: 10
            items: {type: integer, minimum: 1, maximum: 10}
            default: [1, 2, 3]
          gamma:
            title: RBF kernels
            description: a list of up to 30 RBF widths above 0; [] for none
            type: array
            maxItems: 30
            items: {type: number, exclusiveMinimum: 0}
            default: [0.1, 1, 10]
      forest:
        type: object
        default: {}
        additionalProperties: false
        properties:
          trees:
            title: numbers of trees
            description: a list of up to 30 forest sizes from 1 to 5000
            type: array
            minItems: 1
            maxItems: 30
            items: {type: integer, minimum: 1, maximum: 5000}
            default: [100, 200, 500]
      mlp:
        type: object
        default: {}
        additionalProperties: false
        properties:
          activation:
            title: activation functions of the hidden layers
            description: a list of activations
            type: array
            minItems: 1
            uniqueItems: true
            items: {type: string, enum: [relu, tanh]}
            default: [relu, tanh]
          layers:
            title: depths
            description: a list of hidden-layer counts from 1 to 5
            type: array
            minItems: 1
            maxItems: 5
            items: {type: integer, minimum: 1, maximum: 5}
            default: [1, 2]
          units:
            title: widths
            description: a list of up to 10 hidden-layer sizes from 1 to 512
            type: array
            minItems: 1
            maxItems: 10
            items: {type: integer, minimum: 1, maximum: 512}
            default: [32]
      ridge:
        type: object
        default: {}
        additionalProperties: false
        properties:
          C:
            title: inverse penalties, for inner products divided by the number of features
            description: a list of up to 30 costs, each above 0 and at most 1e6
            type: array
            minItems: 1
            maxItems: 30
            items: {type: number, exclusiveMinimum: 0, maximum: 1000000}
            default: [0.01, 0.1, 1, 10, 100]
  final_models:
    title: "writes [the model file](predict.md#the-model-file)"
    description: true to train models on all subjects, for `brainvote predict`, or false
    type: boolean
    default: false
  evaluation:
    title: Evaluation
    description: "how models are scored, such as {folds: 10, repeats: 10}"
    type: object
    default: {}
    additionalProperties: false
    properties:
      protocols:
        title: "[validation protocols](methods.md#protocols)"
        description: a list of protocols
        type: array
        minItems: 1
        uniqueItems: true
        items: {type: string, enum: [nested, paper]}
        default: [nested, paper]
      folds: {title: outer folds, type: integer, minimum: 2, maximum: 50, default: 10, description: a whole number from 2 to 50}
      repeats:
        title: repetitions of the outer cross-validation
        description: a whole number from 1 to 100
        type: integer
        minimum: 1
        maximum: 100
        defaultByStudy: {ensemble: 10, selection: 5}
      inner_folds: {title: folds of the grid search, type: integer, minimum: 2, maximum: 20, default: 5, description: a whole number from 2 to 20}
      permutations: {title: "runs on [shuffled labels](confounds.md#permutations)", type: integer, minimum: 0, maximum: 10000, default: 0, description: a whole number from 0 to 10000}
      cluster_rescans: {title: "whether near-duplicate scans under different ids form a [cluster](confounds.md#clusters)", type: boolean, default: true, description: true or false}
      seed: {title: seeds every random number generator, type: integer, minimum: 0, maximum: 4294967295, default: 0, description: a whole number from 0 to 4294967295}
