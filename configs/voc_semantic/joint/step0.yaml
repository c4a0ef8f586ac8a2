_BASE_: ../base.yaml
OUTPUT_DIR: output/voc_semantic/joint
CONT: {BASE_CLS: 0} # all classes in one step
