# MiB's class splits and backbone, with the Mask2Former schedule of configs/voc.
_BASE_: ../voc/base.yaml
DATASETS:
  TRAIN: [voc_2012_semantic_train_aug]
  TEST: [voc_2012_semantic_val]
CONT: {SIMCIS: {SCORE_THRESHOLD: 0.0}} # semantic inference sums over all queries
MODEL:
  BACKBONE: {WEIGHTS: timm/resnet101.tv_in1k}
  RESNETS: {DEPTH: 101}
