# The defaults in adapt/defaults.yaml are the paper's ADE20K recipe.
DATASETS:
  TRAIN: [ade20k_panoptic_train]
  TEST: [ade20k_panoptic_val]
INPUT: {KEEP_EMPTY_TARGETS: true} # as in the official panoptic mapper
