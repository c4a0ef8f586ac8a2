_BASE_: ../base.yaml
OUTPUT_DIR: output/facades/6-1
CONT: {BASE_CLS: 6, INC_CLS: 1}
