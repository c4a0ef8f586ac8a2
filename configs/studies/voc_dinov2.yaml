# All methods on a frozen DINOv2, sized for a CPU. Every run has 2,000 iterations in all.
# docs/results.md says which settings were chosen on a part of the training split.
protocols: [voc/15-1, voc/10-1]
variants:
  adapt: &shared
    presets: [dinov2_cpu]
    seeds: [42, 43, 44]
    keys: {CONT.LR_FACTOR: 0.2}
    changes:
      voc/15-1: {CONT.BASE_ITERS: 1500}
      voc/10-1: {CONT.BASE_ITERS: 1000}
      voc/joint: {CONT.BASE_ITERS: 2000}
  adapt_plus: {<<: *shared, keys: {CONT.METHOD: adapt_plus}}
  finetune:
    <<: *shared
    keys: &baseline
      CONT.METHOD: finetune
      CONT.LR_FACTOR: 0.5
      MODEL.MASK_FORMER.TEST.OBJECT_MASK_THRESHOLD: 0.3
  mib: {<<: *shared, keys: {<<: *baseline, CONT.METHOD: mib}}
  mib_own_recipe:
    <<: *shared
    presets: [dinov2_cpu, comformer]
    protocols: [voc/15-1]
    keys: {CONT.METHOD: mib, CONT.VOTE_IOU: 1.0, SOLVER.BASE_LR: 0.001}
  plop: {<<: *shared, keys: {<<: *baseline, CONT.METHOD: plop}}
  comformer: {<<: *shared, keys: {<<: *baseline, CONT.METHOD: comformer}}
  eclipse: {<<: *shared, keys: {<<: *baseline, CONT.METHOD: eclipse, CONT.LR_FACTOR: 5.0}}
  balconpas: {<<: *shared, keys: {<<: *baseline, CONT.METHOD: balconpas}}
  balconpas_r:
    <<: *shared
    keys: {<<: *baseline, CONT.METHOD: balconpas, CONT.BALCONPAS.MEMORY_IMAGES: 300}
  simcis:
    <<: *shared
    keys: # it has its own token loss and query selection, and a short schedule lowers its scores
      CONT: {METHOD: simcis, LR_FACTOR: 0.05}
      CONT.SIMCIS:
        SCORE_THRESHOLD: 0.15
        TEACHER_THRESHOLD: 0.2
        TEACHER_VOTE_IOU: 0.5
        VIRTUAL_PER_IMAGE: 5
      MODEL.MASK_FORMER: {TOKEN_CLASS_WEIGHT: 0.0, TEST.OBJECT_MASK_THRESHOLD: 0.0}
  joint: {<<: *shared, protocols: [voc/joint], seeds: [42], keys: {}}
