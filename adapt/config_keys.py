"""The default value of every config key, and groups of keys. It does not import Detectron2."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

# Groups of keys, by prefix.
INFERENCE_KEYS = (
    "CONT.FUSION",
    "CONT.VOTE_IOU",
    "CONT.ECLIPSE.LOGIT_MANI_DELTAS",
    "CONT.SIMCIS.SCORE_THRESHOLD",
    "INPUT.MIN_SIZE_TEST",
    "INPUT.MAX_SIZE_TEST",
    "MODEL.MASK_FORMER.TEST.",
    "TEST.AMP.",
)
EVALUATION_KEYS = (*INFERENCE_KEYS, "DATASETS.TEST", "TEST.PANOPTICAPI")
DEVICE_KEYS = ("MODEL.DEVICE", "MODEL.TRITON", "MODEL.CUDA_GRAPHS", "MODEL.TF32")
ARCHITECTURE_KEYS = (
    "MODEL.PIXEL_",
    "MODEL.BACKBONE.NAME",
    "MODEL.RESNETS.",
    *(f"MODEL.SWIN.{key}" for key in ("EMBED_DIM", "DEPTHS", "NUM_HEADS", "WINDOW_SIZE")),
    "MODEL.TIMM.",
    "MODEL.MASK_FORMER.RECIPE",
    "MODEL.SEM_SEG_HEAD.",
    *(f"MODEL.MASK_FORMER.{key}" for key in ("HIDDEN", "NHEADS", "NUM_OBJ", "DIM_", "DEC_")),
)
RUNTIME_KEYS = (
    *DEVICE_KEYS,
    "OUTPUT_DIR",
    "TRACKERS",
    "INPUT.FORMAT",
    "DATALOADER.",
    "SOLVER.ACCUMULATE",
    "SOLVER.CHECKPOINT_PERIOD",
    "TEST.EVAL_PERIOD",
    "CONT.CACHE.MEMORY_GB",
    "CONT.CACHE.DISK_GB",
    "CONT.CACHE.TOKENS_GB",
)
# These refer to inputs that are compared by content: classes, labels and initial weights.
CONTENT_HASHED_KEYS = (
    *(
        "MODEL.CLASSES",
        "MODEL.FROZEN_",
        "MODEL.UPDATED_",
        "CONT.ORDER",
        "CONT.BASE_CLS",
        "CONT.INC_CLS",
    ),
    *("DATASETS.TRAIN", "CONT.WEIGHTS", "MODEL.WEIGHTS"),
)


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
