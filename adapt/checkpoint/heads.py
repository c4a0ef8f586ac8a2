"""A model's weights as a trunk and a list of heads, and the initial weights of a new head."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from torch import Tensor

from adapt.categories import Category, get_category_key
from adapt.checkpoint.serialization import Checkpoint
from adapt.modeling.backbone.vit import has_plain_vit
from adapt.modeling.state_dict import add_prefix, strip_prefix
from adapt.steps import (
    MULTI_HEAD_ARCHITECTURE,
    Head,
    group_heads,
    list_head_classes,
    read_steps,
)

Weights = dict[str, Tensor]
_CLASSIFIER_KEYS = "decoder.classifier.weight", "decoder.classifier.bias"
_QUERY_KEYS = "decoder.query_feat.weight", "decoder.query_embed.weight"


class StoredHead(NamedTuple):
    steps: Head
    weights: Weights  # with the keys that they have in a model of this head alone


def split_heads(checkpoint: Checkpoint) -> tuple[Weights, list[StoredHead]]:
    """Return the weights that all heads share, and the heads.

    Heads on a ViT share the backbone. On other backbones they also share the pixel decoder.
    """
    cfg, weights = checkpoint.cfg, checkpoint.weights
    prefixes = ("backbone.",) if has_plain_vit(cfg) else ("backbone.", "pixel_decoder.")
    trunk = {key: tensor for key, tensor in weights.items() if key.startswith(prefixes)}
    head_weights = {key: tensor for key, tensor in weights.items() if key not in trunk}
    return trunk, [
        StoredHead(steps, strip_prefix(head_weights, _get_head_prefix(cfg, index)))
        for index, steps in enumerate(group_heads(read_steps(cfg)))
    ]


def join_heads(cfg: CfgNode, trunk: Weights, heads: Sequence[Weights]) -> Weights:
    """Return the state dict of the model that `cfg` describes."""
    weights = dict(trunk)
    for index, head_weights in enumerate(heads):
        weights |= add_prefix(head_weights, _get_head_prefix(cfg, index))
    return weights


def transfer_head(
    source: StoredHead, initial_weights: Mapping[str, Tensor], classes: Sequence[Category]
) -> Weights:
    """Return `initial_weights`, those of a new head for `classes`, with what `source` can supply.

    A class that `source` has keeps its classifier row. Any other starts from the mean row, which
    separates objects from "no object". Queries beyond those of `source` stay untrained.
    """
    row_by_key = {
        get_category_key(trained.category): row
        for row, trained in enumerate(list_head_classes(source.steps))
    }
    rows = [row_by_key.get(get_category_key(category), -1) for category in classes]
    weights = dict(initial_weights)
    for key in weights.keys() & source.weights:
        initial, trained = weights[key].cpu(), source.weights[key]
        if initial.shape[1:] != trained.shape[1:]:
            continue
        if key in _CLASSIFIER_KEYS:
            class_rows, no_object_row = trained.tensor_split([-1])
            class_rows = torch.cat([class_rows, class_rows.mean(0, keepdim=True)])
            weights[key] = torch.cat([class_rows[rows], no_object_row])
        elif key in _QUERY_KEYS:
            weights[key] = _resize_query_table(key, trained, len(initial))
        elif initial.shape == trained.shape:
            weights[key] = trained
    return weights


def resize_queries(weights: Mapping[str, Tensor], cfg: CfgNode) -> Weights:
    """Return the `weights` of a model of one head with the query count of `cfg`."""
    count = cfg.MODEL.MASK_FORMER.NUM_OBJECT_QUERIES
    return {
        k: _resize_query_table(k, t, count) if k in _QUERY_KEYS else t for k, t in weights.items()
    }


def _resize_query_table(key: str, trained: Tensor, count: int) -> Tensor:
    # With a seed of their own, further queries are equal in a first model and in an added step.
    generator = torch.Generator().manual_seed(_QUERY_KEYS.index(key))
    untrained = torch.randn(count, trained.shape[1], generator=generator)
    return torch.cat([trained[:count], untrained[len(trained) :]])


def _get_head_prefix(cfg: CfgNode, index: int) -> str:
    return f"heads.{index}." if cfg.MODEL.META_ARCHITECTURE == MULTI_HEAD_ARCHITECTURE else ""
