# ADE20K's semantic labels on a frozen DINOv2, at 128 pixels for a CPU. The base step is one epoch,
# and every run has 3,250 iterations in all.
protocols: [ade20k_semantic/100-10, ade20k_semantic/100-5]
variants:
  adapt:
    presets: [dinov2_cpu]
    keys: &reduced
      CONT: {BASE_ITERS: 2500, ITERS_PER_CLASS: 15, CACHE.VIEWS: 1}
      INPUT:
        IMAGE_SIZE: 128
        MIN_SIZE_TRAIN: [128]
        MAX_SIZE_TRAIN: 128
        MIN_SIZE_TEST: 128
        MAX_SIZE_TEST: 128
  adapt_plus: {presets: [dinov2_cpu], keys: {<<: *reduced, CONT.METHOD: adapt_plus}}
  balconpas_r:
    presets: [dinov2_cpu]
    keys:
      <<: *reduced
      CONT.METHOD: balconpas
      CONT.LR_FACTOR: 0.5
      CONT.BALCONPAS.MEMORY_IMAGES: 300
  joint:
    presets: [dinov2_cpu]
    protocols: [ade20k_semantic/joint]
    keys: *reduced
    changes: {ade20k_semantic/joint: {CONT.BASE_ITERS: 3250}}
