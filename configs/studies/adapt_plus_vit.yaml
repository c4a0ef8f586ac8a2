# ADAPT+ on a frozen DINOv2, without each of its parts. The first variant is that of voc_dinov2.
protocols: [voc/10-1]
variants:
  adapt_plus: &shared
    presets: [dinov2_cpu]
    changes: {voc/10-1: {CONT.BASE_ITERS: 1000, CONT.METHOD: adapt_plus}}
  class_specific: {<<: *shared, keys: {CONT.ADAPT_PLUS.CLASS_AGNOSTIC: false}}
  no_adapter: {<<: *shared, keys: {CONT.ADAPT_PLUS.TOKEN_ADAPTER: false}}
  no_correction: {<<: *shared, keys: {CONT.ADAPT_PLUS.MASK_CORRECTION: false}}
