_BASE_: ../base.yaml
OUTPUT_DIR: output/facades/8-2
CONT: {BASE_CLS: 8, INC_CLS: 2}
