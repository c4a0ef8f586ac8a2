# Table 1: all methods on ADE20K.
protocols: [ade20k/100-5, ade20k/100-10, ade20k/100-50, ade20k/50-10, ade20k/50-20, ade20k/50-50]
variants:
  finetune: {presets: [comformer], keys: {CONT.METHOD: finetune}}
  mib: {presets: [comformer], keys: {CONT.METHOD: mib}}
  plop: {presets: [comformer], keys: {CONT.METHOD: plop}}
  comformer: {presets: [comformer], keys: {CONT.METHOD: comformer}}
  eclipse:
    presets: [eclipse]
    changes:
      ade20k/100-5: {CONT.ITERS_PER_CLASS: 2400, CONT.ECLIPSE.LOGIT_MANI_DELTAS: [0.4, 0.6]}
      ade20k/100-50: {CONT.ECLIPSE.LOGIT_MANI_DELTAS: [-0.4, -0.6]}
      ade20k/50-20: &half {CONT.BASE_ITERS: 80000, MODEL.MASK_FORMER.NUM_OBJECT_QUERIES: 50}
      ade20k/50-10: {<<: *half, CONT.ITERS_PER_CLASS: 2400}
      ade20k/50-50: {<<: *half, CONT.ITERS_PER_CLASS: 2400, CONT.ECLIPSE.LOGIT_MANI_DELTAS: [0.5, -0.4]}
  adapt: {}
  joint: {protocols: [ade20k/joint]}
