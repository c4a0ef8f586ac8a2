# The base model that `adapt learn` trains without a GPU. It starts from the starter model's weights.
_BASE_: ../presets/dinov2_cpu.yaml
CONT:
  ITERS_PER_CLASS: 600
  ADAPT_PLUS: {MASK_CORRECTION: false, SUBTRACT_FROM_STUFF: true} # a head predicts as it does alone
SOLVER:
  OPTIMIZER: MUON
  BASE_LR: 0.002
  POLY_LR_POWER: 0.0 # the weights are averaged instead
  AMP: {ENABLED: true}
MODEL:
  MASK_FORMER:
    NUM_OBJECT_QUERIES: 100
    TRAIN_NUM_POINTS: 3136 # one for each 8 x 8 pixels of a crop; fewer miss small objects
    # Short schedules give low scores, and a user's classes rarely cover the image.
    TEST: {OBJECT_MASK_THRESHOLD: 0.5, OVERLAP_THRESHOLD: 0.5, SEMANTIC_VOID: true}
