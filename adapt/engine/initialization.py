"""The model of a step, with the weights that it starts or resumes from."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode

from adapt.checkpoint.heads import (
    StoredHead,
    join_heads,
    resize_queries,
    split_heads,
    transfer_head,
)
from adapt.checkpoint.integrity import limit_parameters
from adapt.checkpoint.pretrained import check_normalization, load_backbone_weights
from adapt.checkpoint.serialization import Checkpoint
from adapt.data.step_dataset import StepDataset
from adapt.engine.build import Model, build_model, get_last_head
from adapt.engine.iteration import derive_seed
from adapt.steps import list_categories, read_steps


@dataclass(frozen=True)
class StepInputs:
    """What a step trains from.

    Attributes:
        checkpoint: The previous step's model or, in the base step, optional weights.
        source_head: What a new head starts from. The default is the first head of `checkpoint`.
    """

    step_dataset: StepDataset
    checkpoint: Checkpoint | None = None
    source_head: StoredHead | None = None


def initialize_model(
    cfg: CfgNode, inputs: StepInputs, resume_checkpoint: Checkpoint | None
) -> Model:
    checkpoint = resume_checkpoint or inputs.checkpoint
    torch.manual_seed(derive_seed(cfg.SEED, cfg.CONT.TASK))
    with limit_parameters(checkpoint.weights, checkpoint.path) if checkpoint else nullcontext():
        model = build_model(cfg)
    head = get_last_head(model)
    if checkpoint is None:
        if cfg.MODEL.BACKBONE.WEIGHTS:
            check_normalization(cfg)
            load_backbone_weights(model.backbone, cfg.MODEL.BACKBONE.WEIGHTS)
        if inputs.source_head:  # of another backbone
            weights = transfer_head(inputs.source_head, head.state_dict(), list_categories(cfg))
            head.load_weights(weights, "the initial head")
    elif resume_checkpoint:
        model.load_weights(checkpoint.weights, checkpoint.path)
    elif inputs.source_head or head is not model:
        _load_new_head(cfg, model, checkpoint, inputs.source_head)
    elif cfg.CONT.TASK:
        head.load_previous_step(checkpoint.weights, checkpoint.path)
    else:
        head.load_weights(resize_queries(checkpoint.weights, cfg), checkpoint.path)
        head.statistics = None  # training the backbone invalidates them
    return model


def _load_new_head(
    cfg: CfgNode, model: Model, checkpoint: Checkpoint, source_head: StoredHead | None
) -> None:
    """Load the trunk and the earlier heads, and start the last head from `source_head`."""
    trunk, stored_heads = split_heads(checkpoint)
    initial_weights = {
        key: t for key, t in get_last_head(model).state_dict().items() if key not in trunk
    }
    classes = [trained.category for trained in read_steps(cfg)[-1].classes]
    new_weights = transfer_head(source_head or stored_heads[0], initial_weights, classes)
    earlier_weights = [stored.weights for stored in stored_heads] if cfg.CONT.TASK else []
    model.load_weights(join_heads(cfg, trunk, [*earlier_weights, new_weights]), checkpoint.path)
