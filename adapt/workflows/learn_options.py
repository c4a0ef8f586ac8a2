"""The options and config overrides of `adapt learn`, and their validation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from adapt.categories import Category, find_classes
from adapt.checkpoint.serialization import Checkpoint
from adapt.config_keys import Scope, get_scope
from adapt.continual.method import get_method_class
from adapt.data.labels.tiling import check_tile_size
from adapt.errors import InputError

DEFAULT_METHOD = "adapt_plus"  # the only one that retains classes absent from a step's images
VIT_NAMES = {size: f"vit_{size}_patch14_reg4_dinov2" for size in ("small", "base")}
SIZE_KEYS = [f"INPUT.{end}_SIZE_{mode}" for end in ("MIN", "MAX") for mode in ("TRAIN", "TEST")]
QUERY_COUNT_KEY = "MODEL.MASK_FORMER.NUM_OBJECT_QUERIES"
_LIMITS = {"--size": (32, 4096), "--max-objects": (1, 2000), "--minutes": (0.01, 1e6)}
_DERIVED_KEYS = {  # key prefixes that `adapt learn` sets, with the hint for an override
    ("MODEL.WEIGHTS", "CONT.WEIGHTS", "CONT.TASK"): "pass the checkpoint as the first argument",
    ("DATASETS.",): "use --data, --images, --val and --val-images",
    ("INPUT.TILE_SIZE",): "use --tile",
    ("OUTPUT_DIR",): "use --out",
    (
        "CONT.BASE_CLS",
        "CONT.INC_CLS",
        "CONT.ORDER",
        "MODEL.CLASSES",
        "MODEL.STEPS",
    ): "--data sets the classes",
}


class LearnOptions(NamedTuple):
    """The options of `adapt learn`. None leaves a choice to the labels or the checkpoint."""

    update_names: Sequence[str] = ()
    size: int | None = None
    tile_size: int | None = None
    model_name: str | None = None  # a key of `VIT_NAMES`
    max_objects: int | None = None
    minutes: float | None = None


def check_overrides(overrides: Mapping[str, Any], checkpoint_path: Path | None) -> None:
    """Reject the overrides that `adapt learn` would otherwise ignore."""
    for key, value in overrides.items():
        hint = next((text for keys, text in _DERIVED_KEYS.items() if key.startswith(keys)), None)
        if checkpoint_path and key == "MODEL.BACKBONE.WEIGHTS":
            hint = f"the backbone's weights come from {checkpoint_path}"
        if checkpoint_path and key == "MODEL.VIT.FROZEN" and not value and adds_head(overrides):
            raise InputError(f"adapt learn does not take {key} False: earlier heads share the ViT")
        if hint and value:
            raise InputError(f"adapt learn does not take {key} {value}: {hint}")


def check_options(
    options: LearnOptions, overrides: Mapping[str, Any], previous: Checkpoint | None
) -> None:
    """Reject options that are out of range, or that contradict `overrides` or `previous`."""
    numbers = options.size, options.max_objects, options.minutes
    for (flag, (low, high)), value in zip(_LIMITS.items(), numbers, strict=True):
        if value is not None and not low <= value <= high:
            raise InputError(f"{flag} must be {low:g} to {high:g}, got {value:g}")
    if options.tile_size is not None:
        check_tile_size(options.tile_size)
    is_continued = continues_head(previous is not None, overrides)
    conflicts = {
        "--size and --tile": options.size and options.tile_size,
        "--size and an INPUT size key": options.size and has_size_overrides(overrides),
        "--minutes and SOLVER.MAX_ITER": options.minutes and "SOLVER.MAX_ITER" in overrides,
        f"--max-objects and {QUERY_COUNT_KEY}": options.max_objects
        and QUERY_COUNT_KEY in overrides,
        "--model and an architecture key": options.model_name and changes_architecture(overrides),
        "a method that adds no head and --minutes or --max-objects": is_continued
        and (options.minutes or options.max_objects),
    }
    for description, is_given in conflicts.items():
        if is_given:
            raise InputError(f"adapt learn does not take both {description}")
    if previous and options.model_name:
        model_cfg = previous.cfg.MODEL
        name = model_cfg.TIMM.NAME if model_cfg.BACKBONE.NAME == "Timm" else model_cfg.BACKBONE.NAME
        if name != VIT_NAMES[options.model_name]:
            raise InputError(
                f"--model {options.model_name} is {VIT_NAMES[options.model_name]}, but the steps "
                f"of {previous.path} share the backbone {name}"
            )


def has_size_overrides(overrides: Mapping[str, Any]) -> bool:
    keys = "INPUT.IMAGE_SIZE", "INPUT.MIN_SCALE", "INPUT.MAX_SCALE", *SIZE_KEYS
    return not overrides.keys().isdisjoint(keys)


def changes_architecture(overrides: Mapping[str, Any]) -> bool:
    """Return whether `overrides` ask for a network that the starter model's weights may not fit."""
    keys = overrides.keys() - {QUERY_COUNT_KEY}
    return any(get_scope(k) in Scope.ARCHITECTURE or k.startswith("MODEL.BACKBONE.") for k in keys)


def adds_head(overrides: Mapping[str, Any]) -> bool:
    return get_method_class(overrides.get("CONT.METHOD", DEFAULT_METHOD)).trains_own_head


def continues_head(has_previous_step: bool, overrides: Mapping[str, Any]) -> bool:
    """Return whether the step trains the previous step's head further, and so starts none."""
    return has_previous_step and not adds_head(overrides)


def resolve_updated_classes(
    names: Sequence[str], classes: Sequence[Category], overrides: Mapping[str, Any]
) -> list[Category]:
    """Return those of the model's `classes` that `--update` names."""
    if names and not (classes and adds_head(overrides)):
        raise InputError(f"--update needs a checkpoint, and CONT.METHOD {DEFAULT_METHOD}")
    matches = find_classes(names, classes, "--update")
    return [category for category in classes if category in matches]
