# The paper's schedule and class order, with Mask2Former's large-scale jitter.
DATASETS:
  TRAIN: [coco_2017_train_panoptic]
  TEST: [coco_2017_val_panoptic]
CONT:
  ORDER: coco
INPUT:
  IMAGE_SIZE: 1024
  MIN_SIZE_TRAIN: []
  MIN_SCALE: 0.1
  MAX_SCALE: 2.0
  COLOR_AUG_SSD: false
  KEEP_EMPTY_TARGETS: true # as in the official panoptic mapper
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1333
