"""The segment table of a panoptic JSON file, and its validation against an id map."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from adapt.categories import Category
from adapt.errors import InputError
from adapt.utils.image_io import MAX_ID, IdMap, run_length_encode

MAX_SEGMENTS = 10_000  # per image
VOID_ID = 0  # scores ignore these pixels
# Reserved for unlabelled pixels. Unlike on void, a prediction on them is a false positive in PQ.
UNLABELED_ID = MAX_ID


class SegmentTable(NamedTuple):
    """Column arrays with a row per segment."""

    ids: NDArray[np.int64]
    category_ids: NDArray[np.int64]
    is_crowd: NDArray[np.bool_]
    areas: NDArray[np.float64]  # from the JSON file; -1 if unspecified

    @classmethod
    def from_predictions(cls, ids: ArrayLike, category_ids: ArrayLike) -> Self:
        """Return a table without crowds or recorded areas."""
        ids, category_ids = np.asarray(ids, np.int64), np.asarray(category_ids, np.int64)
        return cls(ids, category_ids, np.zeros(len(ids), bool), np.full(len(ids), -1.0))

    def list_records(self) -> list[dict[str, Any]]:
        """Return each segment's `id`, `category_id` and `iscrowd`, as in a COCO file."""
        columns = self.ids.tolist(), self.category_ids.tolist(), self.is_crowd.tolist()
        return [
            {"id": segment_id, "category_id": category_id, "iscrowd": int(is_crowd)}
            for segment_id, category_id, is_crowd in zip(*columns, strict=True)
        ]


def check_segment_ids(
    id_map: IdMap, segments: SegmentTable, categories: Sequence[Category], source: object
) -> tuple[list[int], list[int]]:
    """Raise `InputError` if the [H, W] `id_map` lacks one of `segments`.

    Returns:
        The ids that occur only in `id_map`, as after a JSON file is filtered by class, and the ids
        that are validly absent from it: segments of area 0, and stuff that things may occlude.
        Mask2Former's ADE20K script writes such stuff segments.
    """
    png_ids = set(id_map.ravel()[run_length_encode(id_map)[0]].tolist())
    json_ids = set(segments.ids.tolist())
    unlisted_ids = sorted(png_ids - json_ids - {VOID_ID, UNLABELED_ID})
    absent_ids = sorted(json_ids - png_ids)
    if absent_ids:
        is_absent = np.isin(segments.ids, absent_ids)
        is_thing = np.isin(segments.category_ids, [c["id"] for c in categories if c["isthing"]])
        may_be_occluded = ~is_thing & (is_thing & ~is_absent).any() & (not unlisted_ids)
        if (is_absent & ~may_be_occluded & (segments.areas != 0)).any():
            causes = [f"ids {unlisted_ids[:5]} are only in the PNG"] if unlisted_ids else []
            causes.append(f"ids {absent_ids[:5]} are only in the JSON")
            raise InputError(f"{source}: {'; '.join(causes)}")
    return unlisted_ids, absent_ids
