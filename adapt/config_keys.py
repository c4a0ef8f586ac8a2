"""The default value and the scope of every config key. It does not import Detectron2."""

from collections.abc import Iterator, Mapping
from enum import Flag, auto
from functools import cache
from pathlib import Path
from typing import Any

import yaml


class Scope(Flag):
    """What a key affects. Each key has exactly one of the single scopes."""

    BACKBONE = auto()  # the architecture that all steps share
    HEAD = auto()  # the architecture of a pixel decoder and a decoder
    TRAINING = auto()  # the weights that a step arrives at
    INFERENCE = auto()  # how one head predicts; training reads none of these
    OUTPUT = auto()  # how the whole model predicts
    EVALUATION = auto()
    DEVICE = auto()
    RUNTIME = auto()  # no result
    CONTENT = auto()  # classes, labels and initial weights, which are compared by content

    ARCHITECTURE = BACKBONE | HEAD
    STEP = HEAD | TRAINING | INFERENCE  # each step's record has its own values of these
    RUN = OUTPUT | EVALUATION | DEVICE | RUNTIME  # these describe no step
    PREDICTION = INFERENCE | OUTPUT | DEVICE  # these may differ from a checkpoint's values


# A key has the scope of its longest prefix here, and otherwise TRAINING.
_PREFIXES_BY_SCOPE = {
    Scope.BACKBONE: "MODEL.PIXEL_ MODEL.BACKBONE.NAME MODEL.RESNETS. MODEL.SWIN. MODEL.TIMM.",
    Scope.HEAD: """
        MODEL.SEM_SEG_HEAD. MODEL.MASK_FORMER.RECIPE MODEL.MASK_FORMER.HIDDEN_DIM
        MODEL.MASK_FORMER.NHEADS MODEL.MASK_FORMER.NUM_OBJECT_QUERIES
        MODEL.MASK_FORMER.DIM_FEEDFORWARD MODEL.MASK_FORMER.DEC_LAYERS
        CONT.SIMCIS.LEGACY_DECODER""",
    Scope.TRAINING: "MODEL.SWIN.DROP_PATH_RATE",
    Scope.INFERENCE: """
        CONT.FUSION CONT.VOTE_IOU CONT.ADAPT_PLUS. CONT.ECLIPSE.LOGIT_MANI_DELTAS
        CONT.SIMCIS.SCORE_THRESHOLD INPUT.MIN_SIZE_TEST INPUT.MAX_SIZE_TEST
        INPUT.TILE_SIZE MODEL.MASK_FORMER.TEST.""",
    Scope.OUTPUT: """
        CONT.ADAPT_PLUS.ROUTING_THRESHOLD CONT.ADAPT_PLUS.SINGLE_HEAD
        MODEL.MASK_FORMER.TEST.SEMANTIC_
        MODEL.MASK_FORMER.TEST.INSTANCE_ON TEST.AMP.""",
    Scope.EVALUATION: "DATASETS.TEST TEST.PANOPTICAPI",
    Scope.DEVICE: "MODEL.DEVICE MODEL.TRITON MODEL.CUDA_GRAPHS MODEL.TF32",
    Scope.RUNTIME: """
        OUTPUT_DIR TRACKERS INPUT.FORMAT DATALOADER. SOLVER.ACCUMULATE SOLVER.CHECKPOINT_PERIOD
        TEST.EVAL_PERIOD CONT.CACHE.MEMORY_GB CONT.CACHE.DISK_GB CONT.CACHE.TOKENS_GB""",
    Scope.CONTENT: """
        MODEL.CLASSES MODEL.STEPS MODEL.WEIGHTS CONT.WEIGHTS CONT.ORDER CONT.BASE_CLS CONT.INC_CLS
        DATASETS.TRAIN""",
}
SCOPE_BY_PREFIX = {
    prefix: scope for scope, prefixes in _PREFIXES_BY_SCOPE.items() for prefix in prefixes.split()
}


@cache
def get_scope(key: str) -> Scope:
    prefix = max(filter(key.startswith, SCOPE_BY_PREFIX), key=len, default="")
    return SCOPE_BY_PREFIX.get(prefix, Scope.TRAINING)


@cache
def get_default_values() -> dict[str, Any]:
    """Return the shared table of default values by dotted key, which `add_keys` extends."""
    return dict(
        flatten_dict(yaml.safe_load(Path(__file__).with_name("defaults.yaml").read_bytes()))
    )


def flatten_dict(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of `tree`."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_dict(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
