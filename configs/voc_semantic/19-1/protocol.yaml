_BASE_: ../base.yaml
OUTPUT_DIR: output/voc_semantic/19-1
CONT: {BASE_CLS: 20, INC_CLS: 1} # background and 19 classes
