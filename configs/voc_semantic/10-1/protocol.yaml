_BASE_: ../base.yaml
OUTPUT_DIR: output/voc_semantic/10-1
CONT: {BASE_CLS: 11, INC_CLS: 1} # background and 10 classes
