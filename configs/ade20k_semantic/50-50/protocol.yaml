_BASE_: ../base.yaml
OUTPUT_DIR: output/ade20k_semantic/50-50
CONT: {BASE_CLS: 50, INC_CLS: 50}
