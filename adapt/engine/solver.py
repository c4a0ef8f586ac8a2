"""Mask2Former's optimizer and learning rate schedule."""

from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from adapt.engine.muon import Muon

NO_WEIGHT_DECAY_TYPES = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm2d, nn.Embedding)


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.AdamW:
    """Return SOLVER.OPTIMIZER, with one parameter group for each distinct treatment."""
    uses_muon = cfg.SOLVER.OPTIMIZER == "MUON"
    groups: dict[tuple[float, float, bool], dict[str, Any]] = {}
    for name, module in model.named_modules():
        lr = cfg.SOLVER.BASE_LR
        lr *= cfg.SOLVER.BACKBONE_MULTIPLIER if name.startswith("backbone") else 1
        decay = 0.0 if isinstance(module, NO_WEIGHT_DECAY_TYPES) else cfg.SOLVER.WEIGHT_DECAY
        # The rows of an embedding or a classifier are independent, so they are not orthogonalized.
        is_hidden_layer = not isinstance(module, nn.Embedding) and "classifier" not in name
        for parameter in module.parameters(recurse=False):
            if parameter.requires_grad:
                is_matrix = uses_muon and is_hidden_layer and parameter.ndim in (2, 4)
                options = {
                    "lr": lr,
                    "initial_lr": lr,
                    "weight_decay": decay,
                    "is_matrix": is_matrix,
                }
                group = groups.setdefault((lr, decay, is_matrix), options | {"params": []})
                group["params"].append(parameter)
    return (Muon if uses_muon else torch.optim.AdamW)(list(groups.values()), fused=True)


def build_lr_scheduler(
    cfg: CfgNode, optimizer: torch.optim.Optimizer, start_iter: int = 0
) -> LambdaLR:
    """Return a scheduler that steps once per iteration, and set the rate of `start_iter`."""
    return LambdaLR(optimizer, partial(get_lr_multiplier, cfg), last_epoch=start_iter - 1)


def set_capturable(optimizer: torch.optim.Optimizer, capturable: bool) -> None:
    """Store each learning rate as a device tensor, which a CUDA graph can read, or as a float."""
    for group in optimizer.param_groups:
        lr, device = float(group["lr"]), group["params"][0].device
        group["lr"] = torch.full((), lr, device=device) if capturable else lr
        group["capturable"] = capturable


def get_max_iter(cfg: CfgNode) -> int:
    """Return SOLVER.MAX_ITER or, if it is 0, the iteration count that the CONT keys give."""
    *previous_steps, classes = cfg.MODEL.CLASSES
    max_iter = cfg.CONT.ITERS_PER_CLASS * len(classes) if previous_steps else cfg.CONT.BASE_ITERS
    return int(cfg.SOLVER.MAX_ITER or max_iter)


def get_lr_multiplier(cfg: CfgNode, iteration: int) -> float:
    """Return linear warm-up times the decay, times CONT.LR_FACTOR after the base step."""
    warmup = min(1, (iteration + 1) / (cfg.SOLVER.WARMUP_ITERS + 1))
    decay = max(0, 1 - iteration / get_max_iter(cfg)) ** cfg.SOLVER.POLY_LR_POWER
    decay *= 0.1 ** sum(iteration >= m * get_max_iter(cfg) for m in cfg.SOLVER.LR_MILESTONES)
    return float(warmup * decay * (cfg.CONT.LR_FACTOR if cfg.CONT.TASK else 1))
