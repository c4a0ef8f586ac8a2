# Table 7: COCO.
protocols: [coco/83-5, coco/83-10]
variants:
  comformer: {presets: [comformer], keys: {CONT.METHOD: comformer}}
  eclipse: # the schedule of its COCO scripts, which end before the learning rate first decays
    presets: [eclipse]
    keys:
      CONT.BASE_ITERS: 240000
      CONT.ECLIPSE.LOGIT_MANI_DELTAS: [0.5, 0.6]
      SOLVER.IMS_PER_BATCH: 16
      SOLVER.POLY_LR_POWER: 0.0
    changes:
      coco/83-10: {CONT.ITERS_PER_CLASS: 3200}
  adapt: {}
  joint: {protocols: [coco/joint]}
