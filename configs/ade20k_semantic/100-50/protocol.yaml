_BASE_: ../base.yaml
OUTPUT_DIR: output/ade20k_semantic/100-50
CONT: {BASE_CLS: 100, INC_CLS: 50, SIMCIS: {DISTILL_LAST_LAYER: false}}
