# The second stage of the starter model `coco`: more queries, and crops of images of several sizes.
# It continues from the joint model of dinov2_cpu, which is its MODEL.WEIGHTS.
_BASE_: dinov2_cpu.yaml
CONT: {BASE_ITERS: 1100, CACHE: {VIEWS: 1}}
INPUT: {MIN_SIZE_TRAIN: [], MIN_SCALE: 1.0, MAX_SCALE: 2.0}
MODEL: {MASK_FORMER: {NUM_OBJECT_QUERIES: 100}}
SOLVER: {BASE_LR: 0.001}
