_BASE_: ../base.yaml
OUTPUT_DIR: output/ade20k/50-10
CONT: {BASE_CLS: 50, INC_CLS: 10}
SOLVER: {BASE_LR: 0.0002} # step 0 keeps 0.0001
