"""The built-in data sets, their registration with Detectron2, and lookup by name or path."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, Metadata, MetadataCatalog
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES

from adapt.categories import Category
from adapt.data import ade20k
from adapt.data.dataset import PanopticDataset, load_panoptic_dataset
from adapt.data.formats import voc
from adapt.data.formats.class_map_description import DESCRIPTION_SUFFIXES, load_described_dataset
from adapt.data.formats.class_maps import ClassMapDataset, convert_to_stuff
from adapt.errors import InputError
from adapt.protocol import split_classes_by_step

ADE20K_DIRECTORY_NAME = "ADEChallengeData2016"
_COCO_VAL_PATHS = "coco/annotations/panoptic_val2017.json", "coco/val2017"
# Subsets of COCO's val2017, by the last digits of the image ids. Fit and tune partition train.
COCO5K_SPLITS = {
    "coco5k_train": (1, 2, 3, 4, 6, 7, 8, 9),
    "coco5k_val": (0, 5),
    "coco5k_fit": (1, 3, 4, 6, 7, 8, 9),
    "coco5k_tune": (2,),
}
BUILTIN_PATHS = {  # the JSON file and the image directory, under $DETECTRON2_DATASETS
    **{
        f"ade20k_panoptic_{split}": (
            f"{ADE20K_DIRECTORY_NAME}/ade20k_panoptic_{split}.json",
            f"{ADE20K_DIRECTORY_NAME}/images/{directory}",
        )
        for split, directory in {"train": "training", "val": "validation"}.items()
    },
    "coco_2017_train_panoptic": ("coco/annotations/panoptic_train2017.json", "coco/train2017"),
    "coco_2017_val_panoptic": _COCO_VAL_PATHS,
    **dict.fromkeys(COCO5K_SPLITS, _COCO_VAL_PATHS),
    "facades_train": ("facades/annotations/panoptic_train.json", "facades/train"),
    "facades_val": ("facades/annotations/panoptic_val.json", "facades/val"),
}
SEMANTIC_NAMES = [*ade20k.SEMANTIC_SPLITS, *voc.SEMANTIC_SPLITS]
BUILTIN_NAMES = [*BUILTIN_PATHS, *voc.VOC_SPLITS, *SEMANTIC_NAMES]
# By the first word of a name. Other data sets' categories are read from their files.
_CATEGORIES = {
    "ade20k": ade20k.CATEGORIES,
    "coco": COCO_CATEGORIES,
    "coco5k": COCO_CATEGORIES,
    "voc": voc.CATEGORIES,
}


def get_datasets_root() -> Path:
    return Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()


def load_dataset(name: str, image_root: str = "") -> PanopticDataset:
    """Load a built-in data set, a registered one, a panoptic JSON file or a class-map YAML file.

    Detectron2's `register_coco_panoptic` and `register_class_map_dataset` register names.
    A non-empty `image_root` replaces the data set's default image directory.
    """
    custom_image_root = Path(image_root) if image_root else None
    if name in ade20k.SEMANTIC_SPLITS:
        ade20k_root = get_datasets_root() / ADE20K_DIRECTORY_NAME
        return ade20k.load_ade20k_semantic(ade20k_root, name, custom_image_root)
    if name in voc.SEMANTIC_SPLITS:
        return voc.load_voc_semantic(get_datasets_root(), name, custom_image_root)
    if name in MetadataCatalog and hasattr(MetadataCatalog.get(name), "class_map_yaml"):
        description_path = Path(MetadataCatalog.get(name).class_map_yaml)
        return load_described_dataset(description_path, custom_image_root)
    if name.lower().endswith(DESCRIPTION_SUFFIXES):
        return load_described_dataset(Path(name), custom_image_root)
    if name in voc.VOC_SPLITS:
        dataset: PanopticDataset = voc.load_voc(get_datasets_root(), name)
        return replace(dataset, image_root=Path(image_root)) if image_root else dataset
    path, default_image_root, panoptic_root = _resolve_paths(name)
    image_directory = custom_image_root or default_image_root
    dataset = _load_cached(path, image_directory, panoptic_root, path.stat().st_mtime_ns)
    if not dataset.categories or not len(dataset):
        raise InputError(f"{path} lists no {'annotations' if dataset.categories else 'categories'}")
    if not dataset.image_root.is_dir():
        raise InputError(
            f"the images of {path} are not in {dataset.image_root}; "
            "set DATASETS.TRAIN_IMAGES or DATASETS.TEST_IMAGES to their directory"
        )
    return _select_coco5k_split(dataset, name) if name in COCO5K_SPLITS else dataset


def get_model_classes(cfg: CfgNode) -> list[list[Category]]:
    """Return MODEL.CLASSES or, if it is empty, the classes of DATASETS.TRAIN up to CONT.TASK."""
    if cfg.MODEL.CLASSES:
        return list(cfg.MODEL.CLASSES)
    name = cfg.DATASETS.TRAIN[0]
    categories = _get_static_categories(name)
    categories = categories or load_dataset(name, cfg.DATASETS.TRAIN_IMAGES).categories
    return select_step_classes(cfg, categories, name)


def select_step_classes(
    cfg: CfgNode, categories: Sequence[Category], source: object
) -> list[list[Category]]:
    """Return the classes of steps 0 to CONT.TASK, from the `categories` of data set `source`."""
    continual_cfg = cfg.CONT
    classes_by_step = split_classes_by_step(
        categories, continual_cfg.ORDER, continual_cfg.BASE_CLS, continual_cfg.INC_CLS
    )
    if len(classes_by_step) <= continual_cfg.TASK:
        raise InputError(
            f"CONT.TASK is {continual_cfg.TASK}, but the {len(categories)} classes of {source} "
            f"end at step {len(classes_by_step) - 1}"
        )
    return classes_by_step[: continual_cfg.TASK + 1]


def build_metadata(classes: Sequence[Category]) -> Metadata:
    """Return Detectron2 metadata in which things and stuff share the indices of `classes`."""
    names, colors = [c["name"] for c in classes], [c["color"] for c in classes]
    thing_indices, stuff_indices = (
        {c["id"]: index for index, c in enumerate(classes) if bool(c["isthing"]) == is_thing}
        for is_thing in (True, False)
    )
    return Metadata(
        thing_classes=names,
        stuff_classes=names,
        thing_colors=colors,
        stuff_colors=colors,
        thing_dataset_id_to_contiguous_id=thing_indices,
        stuff_dataset_id_to_contiguous_id=stuff_indices,
    )


def register_builtin_datasets() -> None:
    """Add the built-in names to `DatasetCatalog`, except those that are there, such as COCO's."""
    for name in BUILTIN_NAMES:
        if name not in DatasetCatalog:
            DatasetCatalog.register(name, partial(_load_dataset_dicts, name))
            evaluator_type = "sem_seg" if name in SEMANTIC_NAMES else "coco_panoptic_seg"
            MetadataCatalog.get(name).set(evaluator_type=evaluator_type, label_divisor=1000)
            if categories := _get_static_categories(name):
                _update_metadata(name, categories)


def register_class_map_dataset(name: str, description_path: str | Path) -> None:
    """Add the data set that a class-map YAML file describes to `DatasetCatalog`, as `name`."""
    DatasetCatalog.register(name, partial(_load_dataset_dicts, name))
    path = Path(description_path).absolute()
    MetadataCatalog.get(name).set(evaluator_type="sem_seg", class_map_yaml=str(path))


def _load_dataset_dicts(name: str) -> list[dict[str, Any]]:
    """Return Detectron2's standard dicts, and set the metadata that depends on the files."""
    dataset = load_dataset(name)
    categories = sorted(dataset.categories, key=lambda category: category["id"])
    _update_metadata(name, categories, image_root=str(dataset.image_root))
    if is_coco_format := name in BUILTIN_PATHS:
        paths = {"panoptic_root": dataset.panoptic_root, "panoptic_json": dataset.path}
        if name in COCO5K_SPLITS:  # Detectron2's evaluator would expect all images of that file
            del paths["panoptic_json"]
        _update_metadata(name, categories, **{key: str(path) for key, path in paths.items()})
    ignore_label = (
        dataset.get_detectron2_ignore_label() if isinstance(dataset, ClassMapDataset) else None
    )
    if ignore_label is not None:
        _update_metadata(name, categories, ignore_label=ignore_label)
    labels = {
        category["id"]: {"category_id": index, "isthing": bool(category["isthing"])}
        for index, category in enumerate(categories)
    }
    records = []
    for index, image_id in enumerate(dataset.image_ids):
        segments = zip(*(column.tolist() for column in dataset.get_segments(index)), strict=True)
        record: dict[str, Any] = {
            "file_name": str(dataset.get_image_path(index)),
            "image_id": image_id,
            "segments_info": [
                {"id": segment_id, "iscrowd": int(is_crowd), **labels[category_id]}
                for segment_id, category_id, is_crowd, _ in segments
            ],
        }
        if dataset.sizes[index].all():
            record["height"], record["width"] = dataset.sizes[index].tolist()
        if is_coco_format:
            record["pan_seg_file_name"] = str(dataset.get_panoptic_path(index))
        if ignore_label is not None:
            record["sem_seg_file_name"] = str(dataset.get_panoptic_path(index))
        records.append(record)
    return records


def _update_metadata(name: str, categories: Sequence[Category], **values: object) -> None:
    # `Metadata.set` would reject new values after a change of $DETECTRON2_DATASETS.
    vars(MetadataCatalog.get(name)).update(build_metadata(categories).as_dict(), **values)


def _get_static_categories(name: str) -> list[Category] | None:
    categories = _CATEGORIES.get(name.partition("_")[0]) if name in BUILTIN_NAMES else None
    return convert_to_stuff(categories) if categories and name in SEMANTIC_NAMES else categories


def _select_coco5k_split(dataset: PanopticDataset, name: str) -> PanopticDataset:
    """Return the images of COCO's val2017 `dataset` that belong to the split `name`."""
    indices = []
    for index, image_id in enumerate(dataset.image_ids):
        if not isinstance(image_id, int):
            raise InputError(f"{dataset.path}: {name} needs integer image ids, got {image_id!r}")
        if image_id % 10 in COCO5K_SPLITS[name]:
            indices.append(index)
    if not indices:
        raise InputError(
            f"{dataset.path} has no image of {name}, whose ids end in one of {COCO5K_SPLITS[name]}"
        )
    return dataset.select_images(indices)


def _resolve_paths(name: str) -> tuple[Path, Path | None, Path | None]:
    """Return the JSON file, and the image and PNG directories if they are not the defaults."""
    if name in BUILTIN_PATHS:
        path, image_root = (get_datasets_root() / part for part in BUILTIN_PATHS[name])
        if not path.is_file():
            raise InputError(
                f"data set {name} needs {path}, which is missing. Set DETECTRON2_DATASETS to the "
                "directory that contains your data sets; datasets/README.md says how to get each"
            )
        # COCO unpacks its PNGs beside their JSON; Detectron2's guide moves them one level up.
        panoptic_root = path.parent.parent / path.stem
        return path, image_root, panoptic_root if panoptic_root.is_dir() else None
    if name in MetadataCatalog and hasattr(metadata := MetadataCatalog.get(name), "panoptic_json"):
        return Path(metadata.panoptic_json), Path(metadata.image_root), Path(metadata.panoptic_root)
    if not Path(name).is_file():
        raise InputError(f"data set {name} is not a file, and not one of {BUILTIN_NAMES}")
    return Path(name), None, None


@lru_cache(maxsize=2)  # every step of a protocol reads the same two files
def _load_cached(
    path: Path, image_root: Path | None, panoptic_root: Path | None, modification_time: int
) -> PanopticDataset:
    return load_panoptic_dataset(path, image_root, panoptic_root)
