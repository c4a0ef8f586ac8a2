"""PASCAL VOC 2012 as a panoptic or semantic data set, read from its original directory layout."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from adapt.categories import Category, generate_color
from adapt.data.dataset import PanopticDataset
from adapt.data.formats.class_maps import ClassMapDataset, load_class_maps
from adapt.data.segments import SegmentTable
from adapt.errors import InputError
from adapt.utils.file_io import read_bytes
from adapt.utils.image_io import IdMap, read_label_image, run_length_encode
from adapt.utils.threads import get_cpu_count

logger = logging.getLogger(__name__)

CLASS_NAMES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair"),
    *("cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
CATEGORIES = [
    Category(id=i, name=name, isthing=int(i > 0), color=generate_color(i) if i else [64, 64, 64])
    for i, name in enumerate(CLASS_NAMES)
]
VOC_SPLITS = {  # the image list, and whether SBD's images are added where present
    "voc_2012_panoptic_train": ("train", False),
    "voc_2012_panoptic_train_aug": ("train", True),
    "voc_2012_panoptic_val": ("val", False),
}
SEMANTIC_SPLITS = {name.replace("panoptic", "semantic"): s for name, s in VOC_SPLITS.items()}
CLASS_DIRECTORY, OBJECT_DIRECTORY = "SegmentationClass", "SegmentationObject"
SBD_DIRECTORY = "SegmentationClassAug"
IGNORE_VALUE = 255


class VOCDataset(PanopticDataset):
    """`panoptic_root` is the VOC2012 directory, and `png_names` are relative to it."""

    def read_id_map(self, index: int) -> IdMap:
        return _read_id_map(self.get_panoptic_path(index))


def load_voc(datasets_root: Path, name: str) -> VOCDataset:
    """Load the split `name`, a key of `VOC_SPLITS`. Nothing is written under `datasets_root`."""
    root, (split, use_sbd) = _find_root(datasets_root, name), VOC_SPLITS[name]
    return _build_dataset(root, split, _list_png_names(root, split, use_sbd, OBJECT_DIRECTORY))


def load_voc_semantic(
    datasets_root: Path, name: str, image_root: Path | None = None
) -> ClassMapDataset:
    """Load the split `name`, a key of `SEMANTIC_SPLITS`, with class 0 as its background."""
    root, (split, use_sbd) = _find_root(datasets_root, name), SEMANTIC_SPLITS[name]
    png_names = _list_png_names(root, split, use_sbd, CLASS_DIRECTORY)
    return load_class_maps(
        _get_list_path(root, split),
        image_root or root / "JPEGImages",
        root,
        dict(enumerate(CATEGORIES)),
        [IGNORE_VALUE],
        background_id=0,
        file_names=[(f"{Path(png_name).stem}.jpg", png_name) for png_name in png_names],
    )


def _find_root(datasets_root: Path, name: str) -> Path:
    candidate_roots = datasets_root / "VOC2012", datasets_root / "VOCdevkit" / "VOC2012"
    root = next((path for path in candidate_roots if path.is_dir()), None)
    if root is None:
        raise InputError(
            f"data set {name} needs {candidate_roots[0]} or {candidate_roots[1]}, and both are "
            "missing. Set DETECTRON2_DATASETS to the directory that contains it; "
            "see datasets/README.md"
        )
    return root.absolute()


def _list_png_names(root: Path, split: str, use_sbd: bool, directory: str) -> tuple[str, ...]:
    """Return the split's PNGs in `directory` and then SBD's, relative to `root`."""
    stems = _read_image_list(root, split)
    png_names = [f"{directory}/{stem}.png" for stem in stems]
    if use_sbd and (root / SBD_DIRECTORY).is_dir():
        # SBD also labels VOC's validation images, which must be excluded from training.
        excluded_stems = {*stems, *_read_image_list(root, "val")}
        sbd_stems = {path.stem for path in (root / SBD_DIRECTORY).glob("[!.]*.png")}
        png_names += [f"{SBD_DIRECTORY}/{stem}.png" for stem in sorted(sbd_stems - excluded_stems)]
    return tuple(png_names)


def _get_list_path(root: Path, split: str) -> Path:
    return root / "ImageSets" / "Segmentation" / f"{split}.txt"


def _read_image_list(root: Path, split: str) -> list[str]:
    path = _get_list_path(root, split)
    stems = read_bytes(path).decode("utf-8-sig", errors="replace").split()
    if not stems:
        raise InputError(f"{path} lists no images")
    return list(dict.fromkeys(stems))


@lru_cache(maxsize=2)  # every step of a protocol loads the same two splits
def _build_dataset(root: Path, split: str, png_names: tuple[str, ...]) -> VOCDataset:
    if sbd_count := sum(name.startswith(SBD_DIRECTORY) for name in png_names):
        logger.info("Adding %d training images from %s", sbd_count, root / SBD_DIRECTORY)
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        sizes, tables = zip(*pool.map(_read_segments, (root / n for n in png_names)), strict=True)
    ids, categories, areas = np.concatenate(tables, axis=1)
    stems = [Path(name).stem for name in png_names]
    return VOCDataset(
        path=_get_list_path(root, split),
        image_root=root / "JPEGImages",
        panoptic_root=root,
        categories=CATEGORIES,
        image_ids=[*stems],
        image_names=np.array([f"{stem}.jpg" for stem in stems]),
        png_names=np.array(png_names),
        sizes=np.array(sizes, np.int64),
        all_segments=SegmentTable(
            ids, categories, np.zeros(len(ids), bool), areas.astype(np.float64)
        ),
        segment_offsets=np.cumsum([0, *(table.shape[1] for table in tables)]),
    )


def _read_segments(path: Path) -> tuple[tuple[int, ...], NDArray[np.int64]]:
    """Return an image's size, and the id, category id and area of its segments as [3, N]."""
    is_sbd = path.parent.name == SBD_DIRECTORY
    class_path = path if is_sbd else path.parent.with_name(CLASS_DIRECTORY) / path.name
    id_map, class_map = _read_id_map(path), _read_index_map(class_path)
    if class_map.shape != id_map.shape:
        raise InputError(f"{path} has shape {id_map.shape}, but {class_path} has {class_map.shape}")
    run_starts, run_lengths = run_length_encode(id_map, class_map)
    pairs = id_map.ravel()[run_starts].astype(np.int64) * 256 + class_map.ravel()[run_starts]
    is_labelled = pairs >= 256
    pairs, inverse = np.unique(pairs[is_labelled], return_inverse=True)
    ids, categories = np.divmod(pairs, 256)
    if (categories >= len(CLASS_NAMES)).any():
        raise InputError(
            f"{class_path} has the class index {categories.max()} inside a segment of {path}; "
            f"expected 0 to {len(CLASS_NAMES) - 1}"
        )
    if len(duplicate_ids := ids[1:][np.diff(ids) == 0]):
        raise InputError(
            f"object {duplicate_ids[0] - 1} of {path} has several classes in {class_path}"
        )
    areas = np.bincount(inverse, run_lengths[is_labelled]).astype(np.int64)
    return id_map.shape, np.stack([ids, categories, areas])


def _read_id_map(path: Path) -> IdMap:
    """Return [H, W] segment ids: 0 for ignored pixels, 1 for background, and 2... for objects."""
    index_map = _read_index_map(path)
    if path.parent.name == OBJECT_DIRECTORY:
        return (index_map + 1) % (IGNORE_VALUE + 1)
    # SBD's PNGs have classes only, so each connected component of a class is an instance.
    id_map, last_id = (index_map == 0).astype(np.int32), 1
    for class_index in np.setdiff1d(
        index_map.ravel()[run_length_encode(index_map)[0]], [0, IGNORE_VALUE]
    ):
        label_count, regions = cv2.connectedComponents((index_map == class_index).view(np.uint8))
        id_map += np.where(regions > 0, regions + last_id, 0)
        last_id += label_count - 1
    return id_map


def _read_index_map(path: Path) -> IdMap:
    index_map = read_label_image(path)
    if index_map.ndim != 2 or index_map.dtype != np.uint8:
        raise InputError(
            f"{path} is not an 8-bit palette or grayscale PNG, which VOC labels require"
        )
    return index_map.astype(np.int32)
