# ADAPT and ADAPT+ beside SimCIS and BalConpas on ADE20K, each under its published recipe.
protocols: [ade20k/100-5, ade20k/100-10, ade20k/100-50]
variants:
  balconpas: {presets: [balconpas]}
  balconpas_r: {presets: [balconpas_r]}
  simcis:
    presets: [simcis]
    changes:
      ade20k/100-5:
        CONT.SIMCIS: {VIRTUAL_PER_IMAGE: 5, DISTILL_LAST_LAYER: true, SCORE_THRESHOLD: 0.25}
      ade20k/100-50:
        CONT.SIMCIS: {VIRTUAL_PER_IMAGE: 0, SCORE_THRESHOLD: 0.2}
        SOLVER.LR_MILESTONES: [0.8, 0.9]
  adapt: {}
  adapt_plus: {keys: {CONT.METHOD: adapt_plus}}
  joint: {protocols: [ade20k/joint]}
