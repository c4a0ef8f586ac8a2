"""The classes and test sizes of the official Mask2Former models, which their weights lack."""

import logging
import re
from pathlib import Path
from typing import Any

import msgspec
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

from adapt.categories import Category
from adapt.data import ade20k
from adapt.data.formats.coco_schema import CategoryEntry, load_json, parse_categories
from adapt.errors import InputError

logger = logging.getLogger(__name__)
_DATASETS_BY_CLASS_COUNT = {
    150: "ade20k",
    133: "coco",
    80: "coco",
    19: "cityscapes",
    8: "cityscapes",
    65: "mapillary",
}
_TEST_SIZES = {  # INPUT.MIN_SIZE_TEST and INPUT.MAX_SIZE_TEST
    "ade20k": (640, 2560),
    "coco": (800, 1333),
    "cityscapes": (1024, 2048),
    "mapillary": (2048, 2048),
}
_ADE20K_SEMANTIC_TEST_SIZE = 512, 2048  # below Swin-B; Swin-B and Swin-L keep the panoptic size
_SWIN_B_EMBED_DIM = 128
_SEMANTIC_FILE_HASHES = (  # of the model zoo's model_final_HASH.pkl
    *("500878", "0d68be", "5274a6", "011c6d", "503e96", "7e47bf", "6b4a3a"),  # ADE20K
    *("cc1b1f", "257ce8", "2d58d4", "fa26ae", "1c6b65", "17c1ee"),  # Cityscapes
    *("6c66d0", "90ee2d"),  # Mapillary Vistas
)


class _Categories(msgspec.Struct):
    categories: list[CategoryEntry]


def is_semantic_source(source: str) -> bool:
    """Return whether the name of `source` identifies weights for semantic segmentation.

    Their tensors have the same shapes as those of a panoptic model.
    """
    path = Path(source)
    if path.stem.removeprefix("model_final_") in _SEMANTIC_FILE_HASHES:
        return True
    # The model zoo's layout is DATASET/TASK/CONFIG/FILE, and the innermost task name applies.
    tokens = re.findall(
        r"[a-z]+", "/".join(path.parts[-3:] if path.is_file() else [path.name]).lower()
    )
    task_names = [token for token in tokens if token in ("semantic", "panoptic", "instance")]
    return task_names[-1:] == ["semantic"]


def select_categories(
    class_count: int, categories_path: Path | None, names: list[str], source: str
) -> list[Category]:
    """Return the classes in the classifier's order. `names` come from a transformers config."""
    if categories_path:
        categories = parse_categories(
            categories_path, load_json(categories_path, _Categories).categories
        )
        if len(categories) != class_count:
            raise InputError(
                f"{categories_path} lists {len(categories)} categories, "
                f"but {source} has {class_count}"
            )
        return sorted(categories, key=lambda category: category["id"])
    coco_categories = [Category(**c) for c in COCO_CATEGORIES]  # type: ignore[typeddict-item]
    names = [name for name in names if not name.startswith("LABEL_")]  # transformers' placeholders
    for candidates, dataset_name in (
        (ade20k.CATEGORIES, "ade20k"),
        (coco_categories, "coco"),
        (coco_categories[:80], "coco"),
    ):
        # Projects list different synonyms, so not every name has to match.
        match_count = sum(
            c["name"][:3] == name[:3] for c, name in zip(candidates, names, strict=False)
        )
        if len(candidates) == class_count and match_count >= 0.8 * len(names):
            logger.info(
                "Assuming the %d classes of %s; to override them, pass --classes",
                class_count,
                dataset_name,
            )
            return candidates
    raise InputError(
        f"{source} has {class_count} classes that are not ADE20K's or COCO's. Pass --classes a "
        "JSON file whose `categories`, in id order, each have an `id`, a `name` and `isthing`"
    )


def get_dataset_name(categories: list[Category]) -> str | None:
    """Return the dataset name of the official models with this class count, if any."""
    is_generic_count = len(categories) == 8 and all(c["name"] != "rider" for c in categories)
    return None if is_generic_count else _DATASETS_BY_CLASS_COUNT.get(len(categories))


def get_test_size(
    dataset_name: str | None, is_semantic: bool, swin_embed_dim: int
) -> dict[str, Any]:
    """Return the official test size as config values. `swin_embed_dim` is 0 for a ResNet."""
    sizes = _TEST_SIZES[dataset_name or "ade20k"]
    if dataset_name == "ade20k" and is_semantic and swin_embed_dim < _SWIN_B_EMBED_DIM:
        sizes = _ADE20K_SEMANTIC_TEST_SIZE
    return {"INPUT.MIN_SIZE_TEST": sizes[0], "INPUT.MAX_SIZE_TEST": sizes[1]}
