_BASE_: ../base.yaml
OUTPUT_DIR: output/voc_semantic/15-5
CONT: {BASE_CLS: 16, INC_CLS: 5} # background and 15 classes
