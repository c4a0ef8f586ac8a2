"""Panoptic inference for a batch of query predictions."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from adapt.ops.lazy_masks import LazyMaskBatch
from adapt.ops.pixel_assignment import assign_pixels


class QueryAssignment(NamedTuple):
    """The assignment of each pixel to the query with the highest score times mask probability."""

    scores: Tensor  # [B, Q]
    classes: Tensor  # [B, Q]
    # [B, Q]: assigned pixel count / mask area, or 0 if no assigned pixel is inside the mask.
    overlap_ratios: Tensor
    codes: Tensor  # [B, H, W] from `assign_pixels`
    visible_ratios: Tensor  # [B, Q]: assigned pixels inside the mask / mask area

    def build_id_map(self, ids: Tensor) -> Tensor:
        """Return [B, H, W]: `ids` [B, Q] on assigned pixels inside the query's mask, else 0."""
        table = F.pad(ids[..., None], (1, 0)).flatten(1)
        return table.gather(1, self.codes.flatten(1)).view_as(self.codes)


class PanopticBatch(NamedTuple):
    id_maps: Tensor  # [B, H, W] int32, with 0 for void
    query_table: Tensor  # [B, Q, 4]: segment id (0 if dropped), class, score, and 1 for a thing

    def to_list(self) -> list[tuple[Tensor, list[dict[str, Any]]]]:
        """Return each image's id map and `segments_info` in Detectron2's format, with one sync."""
        return list(zip(self.id_maps, map(_list_segments, self.query_table.tolist()), strict=True))


def assign_queries(
    probabilities: Tensor,
    masks: LazyMaskBatch,
    threshold: float | Tensor,
    is_counted: Tensor | None = None,
) -> QueryAssignment:
    """Assign pixels to the queries whose top class is an object with a score above `threshold`.

    `probabilities` is [B, Q, K + 1], and a tensor `threshold` is [Q] or [B, Q]. Only the pixels in
    `is_counted` [B, H, W] count as assigned in the overlap ratios.
    """
    scores, classes = probabilities.max(-1)
    is_selected = (classes < probabilities.shape[-1] - 1) & (scores > threshold)
    codes, areas = assign_pixels(masks, scores.where(is_selected, 0), is_counted)
    outside_areas, inside_areas, mask_areas = areas.double().unbind(-1)
    overlap_ratios = ((outside_areas + inside_areas) / mask_areas).where(inside_areas > 0, 0)
    return QueryAssignment(
        scores, classes, overlap_ratios, codes, inside_areas / mask_areas.clamp(min=1)
    )


def panoptic_inference(
    assignment: QueryAssignment, is_thing: Tensor, overlap_threshold: float | Tensor
) -> PanopticBatch:
    """Run Mask2Former's panoptic inference. `is_thing` is [K].

    Queries with an overlap ratio below `overlap_threshold` are dropped.
    """
    scores, classes, overlap_ratios, *_ = assignment
    is_valid = (overlap_ratios > 0) & (overlap_ratios >= overlap_threshold)
    is_thing_query = is_thing[classes.clamp(max=len(is_thing) - 1)]
    query_indices = torch.arange(classes.shape[1], device=classes.device)
    # Queries of one stuff class merge into one segment, with the id of the first query.
    is_same_stuff = (classes[:, None] == classes[..., None]) & (is_valid & ~is_thing_query)[:, None]
    first_indices = (is_same_stuff | (query_indices[:, None] == query_indices)).byte().argmax(-1)
    ids = (is_valid & (first_indices == query_indices)).cumsum(1).gather(
        1, first_indices
    ) * is_valid
    table = torch.stack(
        [column.float() for column in (ids, classes, scores, is_thing_query)], dim=-1
    )
    return PanopticBatch(assignment.build_id_map(ids.int()), table)


def _list_segments(query_rows: list[list[float]]) -> list[dict[str, Any]]:
    segments: dict[float, dict[str, Any]] = {}
    for segment_id, label, score, is_thing in query_rows:
        if segment_id:
            segment_info = {
                "id": int(segment_id),
                "isthing": bool(is_thing),
                "category_id": int(label),
            }
            segment = segments.setdefault(segment_id, segment_info)
            segment["score"] = max(score, segment.get("score", 0.0))
    return list(segments.values())
