"""`adapt merge` and `adapt classes`: join, list, rename and remove a model's classes."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from adapt.categories import Category, adopt_categories, find_classes, normalize_name
from adapt.checkpoint.compatibility import check_finished, get_trunk_config
from adapt.checkpoint.heads import StoredHead, Weights, join_heads, split_heads
from adapt.checkpoint.serialization import (
    Checkpoint,
    check_output_path,
    load_checkpoint,
    save_checkpoint,
)
from adapt.checkpoint.tensor_files import compute_weights_digest
from adapt.errors import InputError
from adapt.steps import (
    TrainedClass,
    get_size_limits,
    group_heads,
    list_categories,
    list_head_classes,
    list_predicted_ids,
    read_steps,
    write_steps,
)
from adapt.thresholds import get_class_thresholds, replace_class_thresholds

COMMAND_KEY = "command"  # in the `sources` of an edited checkpoint


def describe_classes(cfg: CfgNode) -> list[dict[str, Any]]:
    """Return a row for each class. Its size and threshold are those of its latest head."""
    rows: dict[int, dict[str, Any]] = {
        category["id"]: {key: category[key] for key in ("name", "id", "isthing")}
        | {"step": step, "heads": 0, "images": 0}
        for step, classes in enumerate(cfg.MODEL.CLASSES)
        for category in classes
    }
    heads = group_heads(read_steps(cfg))
    for head, ids in zip(heads, list_predicted_ids(heads), strict=True):
        head_cfg = head[-1].cfg
        for trained, category_id in zip(list_head_classes(head), ids, strict=True):
            if category_id is not None:
                row = rows[category_id]
                counts = row["images"], trained.image_count
                row["heads"] += 1
                row["images"] = None if None in counts else sum(counts)
                row["size"], row["max_size"] = get_size_limits(head_cfg)
                row["tile_size"] = head_cfg.INPUT.TILE_SIZE or None
                row["threshold"] = get_class_thresholds(head_cfg).get(
                    row["name"], head_cfg.MODEL.MASK_FORMER.TEST.OBJECT_MASK_THRESHOLD
                )
    return list(rows.values())


def edit_classes(
    path: Path, removed_names: Sequence[str], renames: Sequence[Sequence[str]], output_path: Path
) -> CfgNode:
    """Write the model at `path` without `removed_names`, and with `renames` of (old, new) names."""
    _check_output_path(output_path, "classes", [path])
    checkpoint = _load_finished_checkpoint(path)
    classes = list_categories(checkpoint.cfg)
    removed_ids = {c["id"] for c in find_classes(removed_names, classes, "--remove")}
    names = {c["id"]: c["name"] for c in classes if c["id"] not in removed_ids}
    if not names:
        raise InputError(f"--remove would leave {path} without a class")
    unedited_ids = set(names)
    renamed_classes = find_classes([old for old, _ in renames], classes, "--rename")
    for category, (old_name, new_name) in zip(renamed_classes, renames, strict=True):
        if category["id"] not in unedited_ids:
            raise InputError(f"--rename {old_name}: that class is already removed or renamed")
        unedited_ids.remove(category["id"])
        names[category["id"]] = normalize_name(new_name)
    all_names = [*map(normalize_name, names.values())]
    for old_name, new_name in renames:
        if not normalize_name(new_name) or all_names.count(normalize_name(new_name)) > 1:
            raise InputError(f"--rename {old_name}: {new_name!r} is empty, or another class's name")

    def edit_class(trained: TrainedClass) -> TrainedClass:
        if trained.is_removed or trained.category["id"] in removed_ids:
            return replace(trained, is_removed=True)
        return replace(trained, category=trained.category | {"name": names[trained.category["id"]]})

    trunk, heads = split_heads(checkpoint)
    heads = [
        _replace_classes(head, map(edit_class, list_head_classes(head.steps))) for head in heads
    ]
    return _save_model(output_path, "classes", checkpoint.cfg, trunk, heads)


def merge_models(paths: Sequence[Path], output_path: Path) -> CfgNode:
    """Write a model with the heads of all `paths`. The order of `paths` does not affect it.

    Classes are matched by name. The model with the most classes comes first, and keeps its ids.
    A head that several models have, such as that of a common base model, is included once.
    """
    _check_output_path(output_path, "merge", paths)
    checkpoints = sorted(map(_load_finished_checkpoint, paths), key=_get_merge_order)
    trunk, _ = split_heads(checkpoints[0])
    classes: list[Category] = []
    copies_by_digest: dict[str, list[StoredHead]] = defaultdict(list)
    replaced_outputs: dict[str, set[int]] = defaultdict(set)
    for checkpoint in checkpoints:
        own_trunk, heads = split_heads(checkpoint)
        _check_same_trunk(checkpoints[0], trunk, checkpoint, own_trunk)
        category_by_id = _adopt_classes(checkpoint, classes)
        classes += [category for category in category_by_id.values() if category not in classes]
        for head, ids in zip(heads, list_predicted_ids([h.steps for h in heads]), strict=True):
            digest, head_classes = compute_weights_digest(head.weights), []
            for output, trained in enumerate(list_head_classes(head.steps)):
                if not trained.is_removed:
                    category = category_by_id[trained.category["id"]]
                    trained = TrainedClass(category, trained.image_count)
                    # A replacement applies to its own model's heads, so it becomes a removal.
                    if ids[output] is None:
                        replaced_outputs[digest].add(output)
                head_classes.append(trained)
            copies_by_digest[digest].append(_replace_classes(head, head_classes))
    heads = [_join_copies(c, replaced_outputs[digest]) for digest, c in copies_by_digest.items()]
    return _save_model(output_path, "merge", checkpoints[0].cfg, trunk, heads)


def _join_copies(copies: Sequence[StoredHead], replaced_outputs: Container[int]) -> StoredHead:
    """Return one head with the classes that any of its `copies` has, except the replaced ones."""
    classes = []
    versions_by_output = zip(*(list_head_classes(copy.steps) for copy in copies), strict=True)
    for output, versions in enumerate(versions_by_output):
        if len(names := sorted({v.category["name"] for v in versions if not v.is_removed})) > 1:
            raise InputError(
                f"the models share a head, in which one class is named both {names[0]!r} and "
                f"{names[1]!r}; give it one name with `adapt classes --rename`"
            )
        trained = min(versions, key=lambda version: version.is_removed)
        classes.append(replace(trained, is_removed=True) if output in replaced_outputs else trained)
    return _replace_classes(copies[0], classes)


def _get_merge_order(checkpoint: Checkpoint) -> tuple[int, list[str], str]:
    names = [category["name"] for category in list_categories(checkpoint.cfg)]
    return -len(names), names, checkpoint.digest


def _adopt_classes(checkpoint: Checkpoint, classes: Sequence[Category]) -> dict[int, Category]:
    """Return, by id, what each class of `checkpoint` is in a model that has `classes`."""
    own_classes = list_categories(checkpoint.cfg)
    adopted_classes = adopt_categories(own_classes, classes, checkpoint.path)
    for own, adopted in zip(own_classes, adopted_classes, strict=True):
        if bool(own["isthing"]) != bool(adopted["isthing"]):
            kinds = ("a thing", "stuff") if own["isthing"] else ("stuff", "a thing")
            raise InputError(
                f"{own['name']!r} is {kinds[0]} in {checkpoint.path}, but {kinds[1]} in another "
                "model; rename one of them with `adapt classes --rename`"
            )
    return {own["id"]: adopted for own, adopted in zip(own_classes, adopted_classes, strict=True)}


def _check_same_trunk(
    first: Checkpoint, first_trunk: Weights, other: Checkpoint, other_trunk: Weights
) -> None:
    first_values, other_values = get_trunk_config(first.cfg), get_trunk_config(other.cfg)
    for values in (first_values, other_values):  # a tag after the dot names only the weights
        values["MODEL.TIMM.NAME"] = values.get("MODEL.TIMM.NAME", "").partition(".")[0]
    causes = [
        f"{key} is {value!r} and {other_values[key]!r}"
        for key, value in first_values.items()
        if other_values.get(key, value) != value
    ]
    if compute_weights_digest(first_trunk) != compute_weights_digest(other_trunk):
        causes.append("their weights differ")
    if causes:
        raise InputError(
            f"{first.path} and {other.path} have different trunks: {causes[0]}. Models can be "
            "merged if they were trained on one frozen ViT, or with adapt_plus from one base model"
        )


def _replace_classes(head: StoredHead, classes: Iterable[TrainedClass]) -> StoredHead:
    """Return `head` with one of `classes` for each of its outputs, which keep their thresholds."""
    remaining = iter(classes)
    steps = [replace(s, classes=tuple(islice(remaining, len(s.classes)))) for s in head.steps]
    pairs = zip(list_head_classes(head.steps), list_head_classes(steps), strict=True)
    names = {old.category["name"]: new.category["name"] for old, new in pairs if not new.is_removed}
    for index, step in enumerate(steps):
        thresholds = get_class_thresholds(step.cfg).items()
        steps[index] = replace_class_thresholds(
            step, {names[n]: t for n, t in thresholds if n in names}
        )
    return head._replace(steps=steps)


def _load_finished_checkpoint(path: Path) -> Checkpoint:
    checkpoint = load_checkpoint(path)
    check_finished(checkpoint)
    return checkpoint


def _check_output_path(path: Path, command: str, input_paths: Sequence[Path]) -> None:
    if path.resolve() in map(Path.resolve, input_paths):
        raise InputError(f"--out {path} is also an input; choose another output path")
    check_output_path(path, command, {COMMAND_KEY: command})


def _save_model(
    path: Path, command: str, cfg: CfgNode, trunk: Weights, heads: Iterable[StoredHead]
) -> CfgNode:
    """Save those of `heads` that still have a class, and return their config."""
    heads = [h for h in heads if not all(c.is_removed for c in list_head_classes(h.steps))]
    cfg = write_steps(cfg, [step for head in heads for step in head.steps])
    weights = join_heads(cfg, trunk, [head.weights for head in heads])
    save_checkpoint(path, cfg, weights, {COMMAND_KEY: command})
    return cfg
