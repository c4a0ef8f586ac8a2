# The main methods, and the ablations of Tables 2 and 5, on a frozen DINOv2 for a CPU. Every run has
# 5,250 iterations in all. The learning rates and the baselines' thresholds are those of voc_dinov2.
protocols: [coco5k/83-10]
variants:
  joint:
    presets: &cpu [coco5k/dinov2_cpu.yaml]
    protocols: [coco5k/joint]
    keys: {CONT.BASE_ITERS: 5250, CONT.ADAPT_PLUS.SINGLE_HEAD: true}
  adapt_plus:
    presets: *cpu
    protocols: &both [coco5k/83-10, coco5k/83-5]
    seeds: &three [42, 43, 44]
    keys: {CONT.METHOD: adapt_plus, CONT.ADAPT_PLUS.SINGLE_HEAD: true}
  adapt: {presets: *cpu, protocols: *both, seeds: *three, keys: &adapt {CONT.LR_FACTOR: 0.1}}
  plf: {presets: *cpu, seeds: *three, keys: {<<: *adapt, CONT.FUSION: plf}}
  no-fusion: {presets: *cpu, seeds: *three, keys: {<<: *adapt, CONT.FUSION: none}}
  unbiased: {presets: *cpu, keys: &unbiased {<<: *adapt, CONT.DIST.UKD: true}}
  unbiased-no-fusion: {presets: *cpu, keys: {<<: *unbiased, CONT.FUSION: none}}
  finetune:
    presets: *cpu
    keys: &baseline
      CONT.METHOD: finetune
      CONT.LR_FACTOR: 0.25
      MODEL.MASK_FORMER.TEST.OBJECT_MASK_THRESHOLD: 0.3
  comformer: {presets: *cpu, keys: {<<: *baseline, CONT.METHOD: comformer}}
  eclipse: {presets: *cpu, keys: {<<: *baseline, CONT.METHOD: eclipse, CONT.LR_FACTOR: 2.5}}
  balconpas_r:
    presets: *cpu
    keys: {<<: *baseline, CONT.METHOD: balconpas, CONT.BALCONPAS.MEMORY_IMAGES: 300}
  simcis:
    presets: *cpu
    keys: # it has its own token loss and query selection, and a short schedule lowers its scores
      CONT: {METHOD: simcis, LR_FACTOR: 0.025}
      CONT.SIMCIS:
        SCORE_THRESHOLD: 0.15
        TEACHER_THRESHOLD: 0.2
        TEACHER_VOTE_IOU: 0.5
        VIRTUAL_PER_IMAGE: 5
      MODEL.MASK_FORMER: {TOKEN_CLASS_WEIGHT: 0.0, TEST.OBJECT_MASK_THRESHOLD: 0.0}
