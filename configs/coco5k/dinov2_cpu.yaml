# The dinov2_cpu preset, sized for coco5k.
_BASE_: ../presets/dinov2_cpu.yaml
CONT: {BASE_ITERS: 4000, ITERS_PER_CLASS: 25}
INPUT: {KEEP_EMPTY_TARGETS: false} # no view is cropped, so only resizing empties a mask
MODEL:
  MASK_FORMER:
    NUM_OBJECT_QUERIES: 48 # 99.8% of the training images have at most this many segments
    TEST: {OBJECT_MASK_THRESHOLD: 0.5, OVERLAP_THRESHOLD: 0.6}
SOLVER: {OPTIMIZER: MUON, BASE_LR: 0.002, AMP: {ENABLED: true}}
