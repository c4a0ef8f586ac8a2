_BASE_: ../base.yaml
OUTPUT_DIR: output/voc_semantic/15-1
CONT: {BASE_CLS: 16, INC_CLS: 1} # background and 15 classes
