# ResNet-50 at 512 pixels, with the ADE20K recipe on a shorter schedule. The paper has no VOC recipe.
DATASETS:
  TRAIN: [voc_2012_panoptic_train_aug]
  TEST: [voc_2012_panoptic_val]
CONT:
  BASE_ITERS: 20000
INPUT:
  IMAGE_SIZE: 512
  MIN_SIZE_TRAIN: [256, 320, 384, 448, 512, 576, 640, 704, 768]
  MAX_SIZE_TRAIN: 2048
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 2048
MODEL:
  MASK_FORMER:
    TEST: {SEMANTIC_ON: true}
