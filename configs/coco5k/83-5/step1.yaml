_BASE_: protocol.yaml
CONT: {TASK: 1}
