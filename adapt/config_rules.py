"""The types, ranges and limits of config values."""

import math
import re
import reprlib
from collections.abc import Callable
from typing import Any

from adapt.errors import InputError

Rule = tuple[Callable[[Any], bool], str]  # a predicate and its description for error messages


def _create_choice_rule(*choices: object) -> Rule:
    return (lambda value: value in choices), f"one of {list(choices)}"


def _is_positive_int(value: object) -> bool:
    return type(value) is int and value > 0


def _is_class_threshold(pair: object) -> bool:
    match pair:
        case [str(), int() | float() as threshold]:
            return 0 <= threshold <= 1
    return False


_POSITIVE: Rule = (lambda value: value > 0), "positive"
_FRACTION: Rule = (lambda value: 0 <= value <= 1), "between 0 and 1"
_NON_NEGATIVE: Rule = (lambda value: value >= 0), "non-negative"
_UNCONSTRAINED: Rule = (lambda _: True), ""
_TRACKERS = ["wandb", "mlflow"]
_LAYER_NAMES = ["cross_attention", "self_attention", "ffn"]
_RULES: dict[str, Rule] = {  # by key suffix regex; other numbers must be non-negative
    "CONT.MODE": _create_choice_rule("overlap", "disjoint"),
    "CONT.FUSION": _create_choice_rule("qlf", "plf", "none"),
    "RECIPE": _create_choice_rule("stock", "comformer", "eclipse"),
    "DELTAS": (lambda value: [*map(type, value)] == [float] * 2, "a list of 2 floats"),
    "MILESTONES": (
        lambda value: all(type(v) is float and 0 < v < 1 for v in value),
        "a list of fractions between 0 and 1",
    ),
    "TRACKERS": (lambda value: all(v in _TRACKERS for v in value), f"a subset of {_TRACKERS}"),
    "UPDATED_CLASSES": (
        lambda value: all(type(v) is int and v >= 0 for v in value),
        "a list of class indices",
    ),
    "CLASS_THRESHOLDS": (
        lambda value: all(map(_is_class_threshold, value)),
        "a list of [class name, threshold from 0 to 1] pairs",
    ),
    "KD_WEIGHT": (lambda value: value is None or value >= 0, "non-negative"),
    "VOTE_IOU": (lambda value: value is None or 0 < value <= 1, "in (0, 1]"),
    "RANDOM_FLIP": _create_choice_rule("horizontal", "none"),
    "SOLVER.OPTIMIZER": _create_choice_rule("ADAMW", "MUON"),
    "RESNETS.DEPTH": _create_choice_rule(10, 18, 34, 50, 101, 152),
    "RESNETS.NORM": _create_choice_rule("FrozenBN", "BN"),
    "CONT.TRAINABLE": (
        lambda value: all(v in _LAYER_NAMES for v in value),
        f"a subset of {_LAYER_NAMES}",
    ),
    "INC_CLS": (
        lambda value: all(map(_is_positive_int, value if isinstance(value, list) else [value])),
        "a positive integer or a list of positive integers",
    ),
    "DEPTHS|NUM_HEADS": (
        lambda value: [*map(_is_positive_int, value)] == [True] * 4,
        "a list of 4 positive integers",
    ),
    "MIN_SIZE_TRAIN": (
        lambda value: all(map(_is_positive_int, value)),
        "a list of sizes in pixels",
    ),
    "DATASETS.(TRAIN|TEST)": (lambda value: [*map(type, value)] == [str], "a list of 1 data set"),
    "PIXEL_(MEAN|STD)": (lambda value: [*map(type, value)] == [float] * 3, "a list of 3 floats"),
    "HIDDEN_DIM": (lambda value: value > 0 and value % 32 == 0, "a multiple of 32"),
    "OVERSAMPLE_RATIO": (lambda value: value >= 1, "at least 1"),
    "THRESHOLD|SAMPLE_RATIO|PATH_RATE|DROPOUT": _FRACTION,
    "TILE_SIZE": _NON_NEGATIVE,
    r"_SIZE|_SIZE_T\w+|_SCALE|_DIM|FEEDFORWARD": _POSITIVE,
    "NHEADS|QUERIES|DEC_LAYERS|POINTS|CHANNELS|PROMPTS|ACCUMULATE|LR_FACTOR": _POSITIVE,
    "PER_BATCH|BASE_LR|BASE_ITERS|PER_CLASS|CLIP_VALUE|CHECKPOINT_PERIOD": _POSITIVE,
    "OBJECTNESS_POWER": _POSITIVE,
}
_MAX_VALUES = {  # by key suffix regex
    "(DEC|ENC)_LAYERS|DEPTHS": 100,
    "WINDOW_SIZE": 32,
    "CHANNELS|EMBED_DIM|NUM_HEADS": 512,
    "(HIDDEN|MASK)_DIM|QUERIES|PROMPTS": 2048,
    "IMAGE_SIZE|MIN_SIZE_T(EST|RAIN)": 4096,
    "FEEDFORWARD": 32_768,
    "NUM_POINTS": 1_000_000,
}
_ALTERNATIVE_TYPES = {"CONT.INC_CLS": list, "CONT.ORDER": str}


def validate_value(key: str, value: Any, default: Any, source: object) -> None:
    """Raise an `InputError` that names `source` and `key` if `value` is not allowed for `key`."""
    value_type = get_value_type(default)
    default_rule = _NON_NEGATIVE if value_type in (int, float) else _UNCONSTRAINED
    predicate, requirement = _find_by_suffix(_RULES, key) or default_rule
    limit = _find_by_suffix(_MAX_VALUES, key)
    if type(value) not in (value_type, type(default), _ALTERNATIVE_TYPES.get(key)):
        requirement = f"of type {value_type.__name__}"
    elif predicate(value) and (not isinstance(value, float) or math.isfinite(value)):
        if not limit or max(value if value_type is list else [value], default=0) <= limit:
            return
        requirement = f"within the limit of {limit}"
    raise InputError(f"{source}: {key} must be {requirement}, not {reprlib.repr(value)}")


def _find_by_suffix[Value](table: dict[str, Value], key: str) -> Value | None:
    return next((value for suffix, value in table.items() if re.search(f"({suffix})$", key)), None)


def get_value_type(default: Any) -> type:
    """Return the type of a key with the value `default`, which is float if `default` is None."""
    return float if default is None else type(default)
