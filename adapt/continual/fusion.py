"""Dual-decoder prediction fusion (Section 3.4).

`base` holds the base decoder's predictions over the base classes, and `adapted` the current
decoder's over all classes seen. Neither fusion renormalizes the probabilities.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from adapt.continual.distillation import pad_new_classes
from adapt.structures import QueryPredictions


def fuse_queries(base: QueryPredictions, adapted: QueryPredictions) -> QueryPredictions:
    """Concatenate both decoders' queries to [B, 2 Q, ...] (query-level fusion, QLF).

    The base class probabilities of `adapted` are set to zero.
    """
    num_base_classes = base.probabilities.shape[-1] - 1
    num_classes = adapted.probabilities.shape[-1] - 1
    new_class_probs = F.pad(adapted.probabilities[..., num_base_classes:], (num_base_classes, 0))
    return QueryPredictions(
        torch.cat([pad_new_classes(base.probabilities, num_classes), new_class_probs], dim=1),
        torch.cat([base.mask_embeddings, adapted.mask_embeddings], dim=1),
    )


def fuse_probabilities(base: QueryPredictions, adapted: QueryPredictions) -> QueryPredictions:
    """Use the base class probabilities of `base` (probability-level fusion, PLF, Eq. 4).

    Each query's mask embedding comes from the decoder that provides its top class.
    """
    num_base_classes = base.probabilities.shape[-1] - 1
    probabilities = torch.cat(
        [base.probabilities[..., :num_base_classes], adapted.probabilities[..., num_base_classes:]],
        dim=-1,
    )
    is_base_class = probabilities.argmax(-1, keepdim=True) < num_base_classes
    return QueryPredictions(
        probabilities, base.mask_embeddings.where(is_base_class, adapted.mask_embeddings)
    )


Fusion = Callable[[QueryPredictions, QueryPredictions], QueryPredictions]

FUSIONS: dict[str, Fusion | None] = {
    "qlf": fuse_queries,
    "plf": fuse_probabilities,
    "none": None,
}
