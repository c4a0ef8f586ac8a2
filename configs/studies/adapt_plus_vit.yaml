# ADAPT+ on a frozen DINOv2, with each part of its inference changed. All variants share one
# training run, which is that of voc_dinov2.
protocols: [voc/10-1]
variants:
  adapt_plus: &shared
    presets: [dinov2_cpu]
    changes: {voc/10-1: {CONT.BASE_ITERS: 1000, CONT.METHOD: adapt_plus}}
  no_correction: {<<: *shared, keys: {CONT.ADAPT_PLUS.MASK_CORRECTION: false}}
  subtraction: {<<: *shared, keys: {CONT.ADAPT_PLUS.SUBTRACT_FROM_STUFF: true}}
  no_routing: {<<: *shared, keys: {CONT.ADAPT_PLUS.ROUTING_THRESHOLD: 0.0}}
  no_voting: {<<: *shared, keys: {CONT.VOTE_IOU: 1.0}}
