# Mask2Former's semantic recipe with ResNet-101 at 512 pixels, as in CoMFormer and ECLIPSE.
DATASETS:
  TRAIN: [ade20k_semantic_train]
  TEST: [ade20k_semantic_val]
INPUT:
  IMAGE_SIZE: 512
  MIN_SIZE_TRAIN: [256, 307, 358, 409, 460, 512, 563, 614, 665, 716, 768, 819, 870, 921, 972, 1024]
  MAX_SIZE_TRAIN: 2048
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 2048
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
  MASK_FORMER:
    TEST: {SEMANTIC_ON: true}
