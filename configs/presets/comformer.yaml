# CoMFormer's published recipe, which its fine-tuning, MiB and PLOP baselines share.
CONT: {LR_FACTOR: 0.5}
SOLVER: {IMS_PER_BATCH: 8, BASE_LR: 0.0001}
MODEL:
  MASK_FORMER:
    RECIPE: comformer
    TEST: {OBJECT_MASK_THRESHOLD: 0.0, OVERLAP_THRESHOLD: 0.0}
