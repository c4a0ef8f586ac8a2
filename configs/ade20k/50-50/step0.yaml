_BASE_: protocol.yaml
CONT: {TASK: 0}
SOLVER: {BASE_LR: 0.0001}
