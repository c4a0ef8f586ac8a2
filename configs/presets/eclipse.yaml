# ECLIPSE's published recipe for ADE20K 100-10. The studies override it for other protocols.
CONT: {METHOD: eclipse, LR_FACTOR: 5.0, ITERS_PER_CLASS: 1600}
SOLVER: {IMS_PER_BATCH: 8, BASE_LR: 0.0001}
MODEL:
  MASK_FORMER:
    RECIPE: eclipse
    TEST: {OBJECT_MASK_THRESHOLD: 0.0, OVERLAP_THRESHOLD: 0.0}
