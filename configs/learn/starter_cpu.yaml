# The base model that `adapt learn` trains without a GPU. It starts from the starter model's weights.
_BASE_: ../presets/dinov2_cpu.yaml
CONT: {ITERS_PER_CLASS: 600}
MODEL:
  MASK_FORMER:
    TEST: {OBJECT_MASK_THRESHOLD: 0.5, OVERLAP_THRESHOLD: 0.5} # short schedules give low scores
