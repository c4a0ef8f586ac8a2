# BalConpas's published recipe, without a memory.
CONT: {METHOD: balconpas, LR_FACTOR: 0.5, ITERS_PER_CLASS: 1000}
SOLVER: {IMS_PER_BATCH: 8, BASE_LR: 0.0001}
