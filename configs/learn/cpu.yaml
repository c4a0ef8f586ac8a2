# The base model that `adapt learn` trains without a GPU, if an override sets the architecture.
_BASE_: ../facades/base.yaml
CONT: {ORDER: [], BASE_ITERS: 3000}
INPUT: {MIN_SIZE_TRAIN: [160, 192, 224]}
MODEL: {MASK_FORMER: {TEST: {SEMANTIC_VOID: true}}} # a user's classes rarely cover the image
