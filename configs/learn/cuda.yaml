# The base model that `adapt learn` trains on a GPU, if an override sets the architecture.
CONT: {BASE_ITERS: 40000}
SOLVER: {IMS_PER_BATCH: 4}
MODEL:
  MASK_FORMER:
    # Short schedules give low scores, and a user's classes rarely cover the image.
    TEST: {OBJECT_MASK_THRESHOLD: 0.5, OVERLAP_THRESHOLD: 0.5, SEMANTIC_VOID: true}
