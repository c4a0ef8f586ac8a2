_BASE_: ../base.yaml
OUTPUT_DIR: output/ade20k/50-20
CONT: {BASE_CLS: 50, INC_CLS: 20}
SOLVER: {BASE_LR: 0.0002} # step 0 keeps 0.0001
