# MiB's class splits and backbone, with the Mask2Former schedule of configs/voc.
_BASE_: ../voc/base.yaml
DATASETS:
  TRAIN: [voc_2012_semantic_train_aug]
  TEST: [voc_2012_semantic_val]
CONT:
  SIMCIS: # its semantic recipe for ADE20K 100-10
    CLASS_WEIGHT: 2.0
    DISTILL_LAST_LAYER: true
    LAST_LAYER_TEMPERATURE: 4.0
    TEACHER_THRESHOLD: 0.0
    SEMANTIC_PSEUDO_LABELS: true
    SCORE_THRESHOLD: 0.0 # semantic inference sums over all queries
MODEL:
  BACKBONE: {WEIGHTS: timm/resnet101.tv_in1k}
  RESNETS: {DEPTH: 101}
