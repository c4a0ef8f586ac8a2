# The base model that `adapt learn` trains on a GPU: the starter model, at twice the resolution.
_BASE_: starter_cpu.yaml
CONT: {BASE_ITERS: 20000}
INPUT:
  IMAGE_SIZE: 512
  MIN_SIZE_TRAIN: [512]
  MAX_SIZE_TRAIN: 512
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 512
