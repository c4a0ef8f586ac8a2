# COCO's protocols on val2017 alone. Images whose id is a multiple of 5 are for validation.
_BASE_: ../coco/base.yaml
DATASETS:
  TRAIN: [coco5k_train]
  TEST: [coco5k_val]
