_BASE_: ../base.yaml
OUTPUT_DIR: output/facades/joint
CONT: {BASE_CLS: 0} # all classes in one step
