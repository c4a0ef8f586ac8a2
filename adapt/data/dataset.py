"""A data set in COCO panoptic format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from operator import attrgetter
from os.path import getsize, join
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from adapt.categories import Category, has_placeholder_name
from adapt.data.formats.coco_schema import (
    Box,
    CocoFile,
    ImageEntry,
    check_unique,
    load_json,
    parse_categories,
)
from adapt.data.labels.report import LabelReport
from adapt.data.segments import MAX_SEGMENTS, SegmentTable, check_segment_ids
from adapt.errors import InputError
from adapt.utils.image_io import IdMap, RGBImage, read_id_map, read_image


@dataclass(frozen=True, eq=False)
class PanopticDataset:
    """Annotations stored in NumPy arrays, which forked workers share without copy-on-write."""

    path: Path
    image_root: Path
    panoptic_root: Path
    categories: list[Category]
    image_ids: list[int | str]
    image_names: NDArray[np.str_]  # "" if the JSON has no `images`, as in prediction files
    png_names: NDArray[np.str_]
    sizes: NDArray[np.int64]  # [num_images, 2] height and width; 0 if unspecified
    all_segments: SegmentTable
    segment_offsets: NDArray[np.int64]  # [num_images + 1] start rows in `all_segments`
    is_fully_annotated: bool = True  # false if some categories may be present but unlabelled
    unannotated_images: Sequence[ImageEntry] = ()  # in `images`, but not part of the data set
    background_id: int | None = None  # the category that unlearned classes are relabelled as
    # The ids of the images that are known to have no objects. Every step trains on them.
    negative_ids: frozenset[int | str] = frozenset()
    report: LabelReport | None = None  # from reading a user's labels
    # The box of each model-labelled segment, by its image id and segment id.
    prompt_boxes: Mapping[tuple[int | str, int], Box] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.image_ids)

    def get_segments(self, index: int) -> SegmentTable:
        rows = slice(self.segment_offsets[index], self.segment_offsets[index + 1])
        return SegmentTable(*(column[rows] for column in self.all_segments))  # type: ignore[arg-type]

    @property
    def segment_image_indices(self) -> NDArray[np.int64]:
        """Return the image index of each row of `all_segments`."""
        return np.repeat(np.arange(len(self)), np.diff(self.segment_offsets))

    def list_class_images(self, category_id: int) -> NDArray[np.int64]:
        """Return the sorted indices of the images with a non-crowd segment of that class."""
        segments = self.all_segments
        rows = np.flatnonzero((segments.category_ids == category_id) & ~segments.is_crowd)
        return np.unique(np.searchsorted(self.segment_offsets, rows, side="right") - 1)

    def list_negative_indices(self) -> NDArray[np.int64]:
        return np.flatnonzero([image_id in self.negative_ids for image_id in self.image_ids])

    def count_model_labelled(self) -> int:
        """Return the number of segments whose mask a model made from a box."""
        image_ids = set(self.image_ids)
        return sum(image_id in image_ids for image_id, _ in self.prompt_boxes)

    def select_images(self, indices: Sequence[int] | NDArray[np.int64]) -> "PanopticDataset":
        """Return the subset with the images at `indices`, in increasing index order."""
        is_selected = np.isin(np.arange(len(self)), indices)
        rows = is_selected[self.segment_image_indices]
        return replace(
            self,
            image_ids=list(compress(self.image_ids, is_selected)),
            image_names=self.image_names[is_selected],
            png_names=self.png_names[is_selected],
            sizes=self.sizes[is_selected],
            all_segments=SegmentTable(*(column[rows] for column in self.all_segments)),  # type: ignore[arg-type]
            segment_offsets=np.cumsum([0, *np.diff(self.segment_offsets)[is_selected]]),
        )

    def relabel_unseen_classes(self, seen_ids: Sequence[int]) -> "PanopticDataset":
        """Return the labels for a model that has only `seen_ids`. Panoptic ones are unchanged."""
        return self

    def get_image_path(self, index: int) -> Path:
        return self.image_root / self.image_names[index]

    def list_image_paths(self) -> list[Path]:
        return [self.image_root / name for name in self.image_names.tolist()]

    def get_panoptic_path(self, index: int) -> Path:
        return self.panoptic_root / self.png_names[index]

    def read_id_map(self, index: int) -> IdMap:
        """Return the segment id of each pixel of image `index`, as [H, W] with 0 for void."""
        return read_id_map(self.get_panoptic_path(index))

    def check_id_map(self, index: int, id_map: IdMap) -> tuple[list[int], list[int]]:
        """Apply `check_segment_ids` to the [H, W] `id_map` of image `index`."""
        return check_segment_ids(
            id_map, self.get_segments(index), self.categories, self.get_panoptic_path(index)
        )

    def read_sample(self, index: int) -> tuple[RGBImage, IdMap]:
        """Return the validated [H, W, 3] image and [H, W] id map."""
        id_map = self.read_id_map(index)
        self.check_id_map(index, id_map)
        return self.read_matching_image(index, id_map), id_map

    def read_matching_image(self, index: int, id_map: IdMap) -> RGBImage:
        """Return image `index`, which must have the size of `id_map`."""
        image_path = self.get_image_path(index)
        image = read_image(image_path)
        if image.shape[:2] != id_map.shape:
            raise InputError(
                f"{image_path} is {image.shape[1]} x {image.shape[0]}, but its labels "
                f"{self.get_panoptic_path(index)} are {id_map.shape[1]} x {id_map.shape[0]}"
            )
        return image

    def check_image_names(self, indices: NDArray[np.int64]) -> None:
        if len(unnamed_indices := indices[self.image_names[indices] == ""]):
            image_id = self.image_ids[unnamed_indices[0]]
            raise InputError(f"{self.path}: `images` lacks image {image_id!r}")

    def get_file_sizes(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the byte sizes of the images at `indices`, then of their PNGs. All must exist."""
        self.check_image_names(indices)
        # `os.path.join` on strings is several times faster than building `Path` objects.
        columns = (
            (str(self.image_root), self.image_names),
            (str(self.panoptic_root), self.png_names),
        )
        paths = (
            join(root, name)  # noqa: PTH118
            for root, names in columns
            for name in names[indices].tolist()
        )
        try:
            return np.array(list(map(getsize, paths)), np.int64)
        except FileNotFoundError as error:
            raise InputError(f"{self.path} refers to {error.filename}, which is missing") from None


def get_default_image_root(path: Path) -> Path:
    return path.absolute().parent.parent / path.stem.removeprefix("panoptic_")


def sample_evenly(image_indices: NDArray[np.int64], limit: int) -> list[int]:
    """Return at most `limit` evenly spaced entries of `image_indices`."""
    rows = np.linspace(0, len(image_indices) - 1, min(limit, len(image_indices)))
    return list(image_indices[rows.round().astype(int)].tolist())


def load_panoptic_dataset(
    path: Path, image_root: Path | None = None, panoptic_root: Path | None = None
) -> PanopticDataset:
    """Load the COCO panoptic JSON file `path`.

    The default directories follow COCO's layout: for annotations/panoptic_X.json, `image_root` is
    X/ and `panoptic_root` is annotations/panoptic_X/.
    """
    coco_file = load_json(path, CocoFile)
    annotations = coco_file.annotations
    if any(a.segments_info is None or a.file_name is None for a in annotations):
        raise InputError(
            f"{path} appears to be COCO instance JSON, not COCO panoptic JSON: "
            "its annotations lack `segments_info` or `file_name`"
        )
    check_unique(path, "image id", (image.id for image in coco_file.images))
    images_by_id: dict[int | str, ImageEntry] = {image.id: image for image in coco_file.images}
    if any(a.image_id not in images_by_id for a in annotations):  # exporters mix 1 and "1"
        image_ids_by_string = {str(image_id): image_id for image_id in images_by_id}
        for annotation in annotations:
            if (image_id := annotation.image_id) not in images_by_id:
                annotation.image_id = image_ids_by_string.get(str(image_id), image_id)
    check_unique(path, "annotations for image", (a.image_id for a in annotations))
    images = [
        images_by_id.pop(a.image_id) if a.image_id in images_by_id else ImageEntry(a.image_id, "")
        for a in annotations
    ]
    segments_per_image = [a.segments_info or [] for a in annotations]
    segments = list(chain.from_iterable(segments_per_image))

    def build_column(name: str, dtype: type) -> NDArray[Any]:
        return np.fromiter(map(attrgetter(name), segments), dtype, len(segments))

    dataset = PanopticDataset(
        path=path,
        image_root=image_root or get_default_image_root(path),
        panoptic_root=panoptic_root or path.with_suffix(""),
        categories=parse_categories(path, coco_file.categories),
        image_ids=[a.image_id for a in annotations],
        image_names=np.array([image.file_name for image in images], str),
        png_names=np.array([a.file_name for a in annotations], str),
        sizes=np.array(
            [(image.height or 0, image.width or 0) for image in images], np.int64
        ).reshape(-1, 2),
        all_segments=SegmentTable(
            build_column("id", np.int64),
            build_column("category_id", np.int64),
            build_column("iscrowd", np.bool_),
            build_column("area", np.float64),
        ),
        segment_offsets=np.cumsum([0, *map(len, segments_per_image)]),
        unannotated_images=list(images_by_id.values()),
        prompt_boxes={
            (annotation.image_id, segment.id): segment.prompt_box
            for annotation, image_segments in zip(annotations, segments_per_image, strict=True)
            for segment in image_segments
            if segment.prompt_box
        },
    )
    _check_segments(dataset)
    # CoMFormer's and ECLIPSE's ADE20K files list "void" first, which would shift every step.
    used_ids = dataset.all_segments.category_ids
    classes = [c for c in dataset.categories if not has_placeholder_name(c) or c["id"] in used_ids]
    return replace(dataset, categories=classes)


def _check_segments(dataset: PanopticDataset) -> None:
    ids, categories, _, _ = dataset.all_segments
    image_indices = dataset.segment_image_indices

    def reject_segments(is_invalid: NDArray[np.bool_], reason: str) -> None:
        if is_invalid.any():
            row = is_invalid.argmax()
            image_id = dataset.image_ids[image_indices[row]]
            cause = reason.format(category=categories[row])
            raise InputError(f"{dataset.path}: segment {ids[row]} of image {image_id!r} {cause}")

    indices_in_image = np.arange(len(ids)) - dataset.segment_offsets[image_indices]
    reject_segments(
        indices_in_image >= MAX_SEGMENTS, f"exceeds the limit of {MAX_SEGMENTS} per image"
    )
    reject_segments((ids < 1) | (ids >= 256**3), "needs an id from 1 to 256^3 - 1")
    keys = image_indices * 256**3 + ids
    sorted_keys = np.sort(keys)
    reject_segments(np.isin(keys, sorted_keys[1:][np.diff(sorted_keys) == 0]), "is listed twice")
    if category_ids := [category["id"] for category in dataset.categories]:
        reject_segments(~np.isin(categories, category_ids), "has the unlisted category {category}")
