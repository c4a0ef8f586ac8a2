# Every config key, with the paper's ADE20K value. Names are Mask2Former's and CoMFormer's
# wherever they have one. A key that is not listed here is an error.

OUTPUT_DIR: output # the run's root; step t writes to stepT/ under it
SEED: 42
TRACKERS: [] # also send the training metrics to these: wandb, mlflow

CONT:
  # adapt, adapt_plus, finetune, mib, plop, comformer, eclipse, balconpas, simcis, or your own
  METHOD: adapt
  TASK: 0 # the step; 0 is the base step
  BASE_CLS: 0 # classes in the base step; 0 takes them all, which is joint training
  INC_CLS: 10 # classes in each later step, or a list with one number per step
  # The sequence in which classes are learned. [] is by category id. Otherwise a list of all class
  # names, or of all 1-based positions in id order, or a published order: ade20k-b ... ade20k-j, coco.
  ORDER: []
  MODE: overlap # disjoint also leaves out the images that show a future class
  BASE_ITERS: 160000
  ITERS_PER_CLASS: 400 # in later steps
  LR_FACTOR: 1.0 # on SOLVER.BASE_LR, in later steps
  WEIGHTS: "" # the previous step's checkpoint, if it is not in OUTPUT_DIR
  TRAINABLE: [cross_attention, ffn] # decoder layers that ADAPT trains; also self_attention
  FUSION: qlf # qlf, plf or none
  # Beyond the paper: at inference, a decoder's queries are merged if their masks have a higher
  # IoU than this. Null is the method's own: 0.5 in adapt_plus, and otherwise 1, which is off.
  VOTE_IOU: null
  DIST:
    KD_WEIGHT: null # the method's own: adapt 1 (10 under UKD), mib 200, plop 0.001, comformer 10,
    # balconpas 5, simcis 2. On 100-50, comformer has 5, or 0.5 for semantic labels
    ALPHA: 4.0 # Eq. 3
    GAMMA: 3.0
    UKD: false # ADAPT uses CoMFormer's unbiased distillation in place of Eq. 3, as in Table 2
    PSEUDO: true # label old classes with the teacher's segments, in the methods that do so
    PSEUDO_THRESHOLD: 0.0 # the score that they must exceed
  ADAPT_PLUS: # at inference, in a model with several heads
    MASK_CORRECTION: false # add the class statistics' log-odds at each position to a head's things
    SUBTRACT_FROM_STUFF: true # a head's accepted segments hide the stuff of other heads
    # A head runs if some position has this probability for its classes.
    ROUTING_THRESHOLD: 0.3 # 0 runs every head
    SINGLE_HEAD: false # a model of one head also votes and corrects its masks
  # Not set by users: these describe the ADAPT+ model in a checkpoint of format version 1 or 2.
  SHARED_STUDENT:
    FROZEN_STEPS: 1 # the base decoder consists of the decoders of this many steps,
    FROZEN_METHOD: "" # which this method trained
    UPDATED_CLASSES: []
    OBJECTNESS_POWER: 1.0
    TOKEN_ADAPTER: true
    MASK_CORRECTION: true
  ECLIPSE:
    NUM_PROMPTS: 10 # in each step, or one per class if that is more
    CLASS_WEIGHT: 10.0 # in later steps
    LOGIT_MANI_DELTAS: [0.4, 0.5] # for the base queries, and for the prompts
  BALCONPAS:
    MEMORY_IMAGES: 0 # 300 in BalConpas-R
  SIMCIS:
    CLASS_WEIGHT: 4.0 # of the focal loss and its matching cost; 2 in the semantic protocols
    PRIOR_PROBABILITY: 0.01 # a base class's initial score; the published 0.5 needs a long schedule
    VIRTUAL_PER_IMAGE: 1 # virtual queries
    DISTILL_LAST_LAYER: false # the selection loss also applies to the last layer,
    LAST_LAYER_TEMPERATURE: 1.0 # with its logits divided by this
    SCORE_THRESHOLD: 0.3 # at inference, on a query's highest sigmoid; 0 in the semantic protocols
    TEACHER_THRESHOLD: 0.35 # on the teacher's highest sigmoid, for pseudo-labels
    TEACHER_VOTE_IOU: 1.0 # not in SimCIS: VOTE_IOU for pseudo-labels, which a short schedule needs
    SEMANTIC_PSEUDO_LABELS: false # queries compete by their sigmoid, and a class has one segment
    # True in a checkpoint of format version 1 or 2: anchors are smallest on the finest level, and
    # voting ignores the sigmoids.
    LEGACY_DECODER: false
  CACHE: # in steps whose trunk is frozen, reuse its and the teacher's outputs; changes the recipe
    VIEWS: 0 # augmented views of each image; 0 is off, and draws a new view every time
    MEMORY_GB: 4.0 # per process; views past it go to a temporary file in the step's directory
    DISK_GB: 32.0 # per process; views past it are computed each time
    # With VIEWS, a frozen ViT's tokens are also cached in every step, and between runs.
    TOKENS_GB: 16.0 # the size limit of $XDG_CACHE_HOME/adapt/tokens; 0 is off

DATASETS: # each holds one built-in or registered name, COCO panoptic JSON or class-map YAML file
  TRAIN: [ade20k_panoptic_train]
  TEST: [ade20k_panoptic_val]
  TRAIN_IMAGES: "" # the image directory, if it is not where COCO's layout puts it
  TEST_IMAGES: ""

DATALOADER:
  NUM_WORKERS: 4 # per process; on a CPU, only cores that the model leaves free are used

INPUT:
  FORMAT: RGB # the model's channel order, for Detectron2's DefaultPredictor and mappers; always RGB
  IMAGE_SIZE: 640 # training views are cropped and padded to a square of this side
  # The short side is drawn from this list. [] selects scale jitter instead: the image is fitted
  # into a square of side IMAGE_SIZE times a factor between MIN_SCALE and MAX_SCALE.
  MIN_SIZE_TRAIN: [320, 384, 448, 512, 576, 640, 704, 768, 832, 896, 960, 1024, 1088, 1152, 1216, 1280]
  MAX_SIZE_TRAIN: 2560
  MIN_SCALE: 0.1
  MAX_SCALE: 2.0
  COLOR_AUG_SSD: true
  RANDOM_FLIP: horizontal # or none
  # A segment outside the crop remains a target, with an empty mask. The paper's configs set it.
  KEEP_EMPTY_TARGETS: false
  MIN_SIZE_TEST: 640
  MAX_SIZE_TEST: 2560
  TILE_SIZE: 0 # `Predictor` segments overlapping tiles of this size at full resolution; 0 is off

MODEL:
  META_ARCHITECTURE: ContinualMask2Former
  DEVICE: auto # cuda where there is one, otherwise cpu
  TRITON: true # fused GPU kernels, given compute capability 8.0 and a C compiler
  # Replay training iterations and inference as CUDA graphs, and torch.compile long training steps.
  CUDA_GRAPHS: false # needs TRITON
  TF32: true # on a GPU, fp32 matrix products use TF32, as convolutions do in PyTorch
  WEIGHTS: "" # a checkpoint to start the base step from, or to score with --eval-only
  CLASSES: [] # derived, not set by users: the categories of each step up to this one
  STEPS: [] # derived too: a record of each step, with its own values of the keys
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: FoldedResNet # Swin, Timm, or any registered backbone with res2 to res5
    WEIGHTS: timm/resnet50.tv_in1k # pretrained weights: a Hugging Face name, a file, or "" for none
    FREEZE_AT: 0 # 1 freezes a ResNet's stem, 2 also res2, and so on
  RESNETS:
    DEPTH: 50
    STEM_OUT_CHANNELS: 64 # the stages' widths follow from it
    NORM: FrozenBN # or BN, for training from scratch; a Timm backbone follows it too
  SWIN: # Swin-T
    EMBED_DIM: 96
    DEPTHS: [2, 2, 6, 2]
    NUM_HEADS: [3, 6, 12, 24]
    WINDOW_SIZE: 7
    DROP_PATH_RATE: 0.3
  TIMM:
    NAME: convnext_tiny # a hierarchical model, or a plain ViT such as DINOv2 and DINOv3
  VIT: # for a plain ViT
    FROZEN: true # it does not train, in the base step either
    DROPOUT: 0.0 # of its tokens' channels, while the pixel decoder trains
  SEM_SEG_HEAD:
    MASK_DIM: 256
    TRANSFORMER_ENC_LAYERS: 6
    TRANSFORMER_ENC_DIM_FEEDFORWARD: 1024
  MASK_FORMER:
    RECIPE: stock # scores, masks and losses: stock, comformer or eclipse
    HIDDEN_DIM: 256 # of the pixel decoder too
    NHEADS: 8
    NUM_OBJECT_QUERIES: 100
    DIM_FEEDFORWARD: 2048
    DEC_LAYERS: 10 # predictions, so one more than the layers
    DEEP_SUPERVISION: true
    NO_OBJECT_WEIGHT: 0.1 # in the stock recipe
    CLASS_WEIGHT: 2.0
    MASK_WEIGHT: 5.0
    DICE_WEIGHT: 5.0
    TOKEN_CLASS_WEIGHT: 0.0 # beyond the paper: a base step or a head also classifies each token
    TRAIN_NUM_POINTS: 12544
    OVERSAMPLE_RATIO: 3.0
    IMPORTANCE_SAMPLE_RATIO: 0.75
    TEST:
      OBJECT_MASK_THRESHOLD: 0.8
      # [class name, threshold] pairs. Unlike OBJECT_MASK_THRESHOLD, which they override, they also
      # accept a query whose "no object" probability exceeds its score.
      CLASS_THRESHOLDS: []
      OVERLAP_THRESHOLD: 0.8
      SEMANTIC_ON: false # also return a class for every pixel, and score mIoU
      SEMANTIC_VOID: false # `Predictor` gives no class to a pixel that is in no panoptic segment
      INSTANCE_ON: false # also return overlapping instance masks, and score mask AP

SOLVER: # the learning rate is scaled by (1 - iteration / iterations) ^ POLY_LR_POWER
  OPTIMIZER: ADAMW # or, beyond the paper, MUON, which needs fewer iterations
  MAX_ITER: 0 # 0 derives it from CONT.BASE_ITERS or CONT.ITERS_PER_CLASS
  IMS_PER_BATCH: 16 # over all processes
  ACCUMULATE: 1 # micro-batches into which a process splits its images, to save memory
  BASE_LR: 0.0001
  BACKBONE_MULTIPLIER: 0.1
  POLY_LR_POWER: 0.9
  LR_MILESTONES: [] # fractions of the step at which the learning rate is also divided by 10
  WARMUP_ITERS: 0
  WEIGHT_DECAY: 0.05 # norms and embeddings have none
  CLIP_GRADIENTS:
    CLIP_VALUE: 0.01 # the largest L2 norm of all gradients together
  CHECKPOINT_PERIOD: 1000
  AMP:
    ENABLED: false # train under bf16 autocast

TEST:
  EVAL_PERIOD: 0 # also evaluate after this many iterations, for TensorBoard
  PANOPTICAPI: false # also score with panopticapi, which must be installed
  AMP:
    ENABLED: false # infer under bf16 autocast
