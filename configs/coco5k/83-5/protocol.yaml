_BASE_: ../base.yaml
OUTPUT_DIR: output/coco5k/83-5
CONT: {BASE_CLS: 83, INC_CLS: 5}
