_BASE_: ../base.yaml
OUTPUT_DIR: output/coco5k/joint
CONT: {BASE_CLS: 0} # all classes in one step
