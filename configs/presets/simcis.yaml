# SimCIS's published recipe for ADE20K 100-10. The studies override it for other protocols.
CONT: {METHOD: simcis, LR_FACTOR: 0.5, ITERS_PER_CLASS: 1000}
SOLVER: {IMS_PER_BATCH: 8, BASE_LR: 0.0001, POLY_LR_POWER: 0.0, LR_MILESTONES: [0.85, 0.95]}
MODEL:
  MASK_FORMER:
    TEST: {OBJECT_MASK_THRESHOLD: 0.0} # CONT.SIMCIS.SCORE_THRESHOLD selects the queries
