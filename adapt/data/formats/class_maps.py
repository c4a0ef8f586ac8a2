"""Semantic data sets, whose labels are PNGs with a class value per pixel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from adapt.categories import Category
from adapt.data.dataset import PanopticDataset
from adapt.data.formats.class_map_index import load_index
from adapt.data.formats.mask_files import build_mask_entry
from adapt.data.image_search import list_file_names
from adapt.data.labels.pairing import UnpairedImage, pair_labels, remove_suffix
from adapt.data.labels.report import LabelReport
from adapt.data.segments import SegmentTable
from adapt.errors import InputError
from adapt.utils.image_io import IdMap, is_8_bit_grayscale, read_class_map

MAX_VALUE = 2**16 - 1
INVALID_ID = -1


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassMapDataset(PanopticDataset):
    """Each class in an image is one stuff segment, whose id is the category id plus 1."""

    segment_id_by_value: NDArray[np.int32]  # [MAX_VALUE + 1]; 0 for void, or INVALID_ID

    def read_id_map(self, index: int) -> IdMap:
        return self.segment_id_by_value.take(read_class_map(self.get_panoptic_path(index)))

    def relabel_unseen_classes(self, seen_ids: Sequence[int]) -> "ClassMapDataset":
        """Return a copy in which other classes are background, or void if there is none."""
        new_id = 0 if self.background_id is None else self.background_id + 1

        def relabel_ids[Id: np.integer](ids: NDArray[Id]) -> NDArray[Id]:
            is_unseen = (ids > 0) & ~np.isin(ids - 1, seen_ids)
            return np.where(is_unseen, new_id, ids).astype(ids.dtype)

        ids, _, _, areas = self.all_segments
        segments, offsets = _build_segments(
            self.segment_image_indices, relabel_ids(ids), areas, len(self)
        )
        return replace(
            self,
            all_segments=segments,
            segment_offsets=offsets,
            segment_id_by_value=relabel_ids(self.segment_id_by_value),
        )

    def get_detectron2_ignore_label(self) -> int | None:
        """Return the ignore value if Detectron2 can read the PNGs as `sem_seg_file_name`.

        It requires one ignore value, and 8-bit grayscale pixels that are contiguous class indices.
        Its `DatasetMapper` would convert a palette to luminance.
        """
        class_values = np.flatnonzero(self.segment_id_by_value > 0)
        ignore_values = np.flatnonzero(self.segment_id_by_value == 0)
        is_compatible = (
            np.array_equal(class_values, np.arange(len(self.categories)))
            and len(ignore_values) == 1
            and all(is_8_bit_grayscale(self.get_panoptic_path(i)) for i in range(len(self)))
        )
        return int(ignore_values[0]) if is_compatible else None


def load_class_maps(
    path: Path,
    image_root: Path,
    class_map_root: Path,
    category_by_value: Mapping[int, Category],
    ignore_values: Sequence[int],
    background_id: int | None = None,
    file_names: Sequence[tuple[str, str]] | None = None,
) -> ClassMapDataset:
    """Index and validate the class maps of one split. Nothing is written beside them.

    Args:
        path: The file or directory that identifies the split in messages.
        category_by_value: The class of each pixel value. Other values are errors.
        ignore_values: The values of void pixels.
        background_id: The category that classes are labelled as until a step introduces them.
        file_names: The (image, PNG) paths under the two roots; by default, all of their files.
    """
    file_names = file_names or _pair_files(image_root, class_map_root)
    image_names, png_names = zip(*file_names, strict=True)
    index = load_index(class_map_root, png_names)
    segment_id_by_value = np.full(MAX_VALUE + 1, INVALID_ID, np.int32)
    segment_id_by_value[[*category_by_value]] = [c["id"] + 1 for c in category_by_value.values()]
    segment_id_by_value[[*ignore_values]] = 0
    segment_ids = segment_id_by_value[index.values].astype(np.int64)
    if len(invalid_rows := np.flatnonzero(segment_ids == INVALID_ID)):
        row, file_count = invalid_rows[0], len(np.unique(index.image_indices[invalid_rows]))
        raise InputError(
            f"{class_map_root / png_names[index.image_indices[row]]} has the value "
            f"{index.values[row]}, which is neither one of the {len(category_by_value)} class "
            f"values ({min(category_by_value)} to {max(category_by_value)}) nor an ignore value "
            f"{[*ignore_values]}; {file_count} of {len(png_names)} PNGs have such values"
        )
    segments, offsets = _build_segments(
        index.image_indices, segment_ids, index.areas, len(png_names)
    )
    return ClassMapDataset(
        path=path,
        image_root=image_root,
        panoptic_root=class_map_root,
        categories=convert_to_stuff([*{c["id"]: c for c in category_by_value.values()}.values()]),
        image_ids=[remove_suffix(name) for name in image_names],
        image_names=np.array(image_names),
        png_names=np.array(png_names),
        sizes=index.sizes,
        all_segments=segments,
        segment_offsets=offsets,
        background_id=background_id,
        segment_id_by_value=segment_id_by_value,
    )


def convert_to_stuff(categories: Sequence[Category]) -> list[Category]:
    return [{**category, "isthing": 0} for category in categories]


def _pair_files(image_root: Path, class_map_root: Path) -> list[tuple[str, str]]:
    """Return the (image, PNG) relative paths, sorted by stem. Every file must have a partner."""
    png_names = list_file_names(class_map_root, suffixes={".png"})
    if not png_names:
        raise InputError(f"{class_map_root} contains no PNG files")
    image_names = pair_labels(
        [build_mask_entry(class_map_root, name) for name in png_names],
        image_root,
        list_file_names(image_root),
        LabelReport(class_map_root),
        UnpairedImage.ERROR,
    )
    return sorted(zip(image_names, png_names, strict=True), key=lambda pair: remove_suffix(pair[0]))


def _build_segments(
    image_indices: NDArray[np.int64],
    segment_ids: NDArray[np.int64],
    areas: NDArray[np.int64 | np.float64],
    image_count: int,
) -> tuple[SegmentTable, NDArray[np.int64]]:
    """Return the segments and their offsets, from [S] rows. Equal ids of an image are merged."""
    is_labelled, id_limit = segment_ids > 0, MAX_VALUE + 2
    keys, inverse = np.unique(
        (image_indices * id_limit + segment_ids)[is_labelled], return_inverse=True
    )
    image_indices, ids = np.divmod(keys, id_limit)
    total_areas = np.bincount(inverse, areas[is_labelled]).astype(np.float64)
    segments = SegmentTable(ids, ids - 1, np.zeros(len(ids), bool), total_areas)
    return segments, np.searchsorted(image_indices, np.arange(image_count + 1))
