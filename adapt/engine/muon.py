"""The Muon optimizer (Jordan et al., 2024), which orthogonalizes each weight matrix's update."""

from collections import defaultdict
from typing import Any, cast

import torch
from torch import Tensor

from adapt.ops.dispatch import autocast_bf16

MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
UPDATE_RMS = 0.2  # about AdamW's, so that both use one learning rate (Liu et al., 2025)


class Muon(torch.optim.AdamW):
    """Muon for the parameter groups that have `is_matrix`, and AdamW for the others.

    `torch.optim.Muon` takes no convolution, handles one matrix at a time, and needs bf16.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        for group in groups:
            if group["is_matrix"]:
                self._update_matrices(group)
        self.param_groups = [group for group in groups if not group["is_matrix"]]
        try:
            super().step(closure)
        finally:
            self.param_groups = groups

    def _update_matrices(self, group: dict[str, Any]) -> None:
        weights_by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                weights_by_shape[weight.shape].append(weight)
        for weights in weights_by_shape.values():
            gradients = torch.stack([weight.grad for weight in weights])
            # As in the fused AdamW, `found_inf` skips the update with no read on the host.
            is_applied = 1 - getattr(self, "found_inf", gradients.new_zeros(()))
            gradients = gradients.nan_to_num_(0, 0, 0).mul_(is_applied)
            momenta = [self._get_momentum(weight) for weight in weights]
            torch._foreach_lerp_(momenta, gradients.unbind(), 1 - MOMENTUM)
            directions = gradients.lerp(torch.stack(momenta), MOMENTUM)
            updates = orthogonalize(directions.flatten(2))
            updates *= UPDATE_RMS * max(updates.shape[1:]) ** 0.5
            updates = updates.view_as(gradients) + group["weight_decay"] * torch.stack(weights)
            torch._foreach_sub_(weights, (updates * (is_applied * group["lr"])).unbind())

    def _get_momentum(self, weight: Tensor) -> Tensor:
        if not (state := self.state[weight]):
            # AdamW's `load_state_dict` reads the `step` of every parameter.
            state |= {"momentum": torch.zeros_like(weight), "step": torch.zeros(())}
        return cast(Tensor, state["momentum"])


def orthogonalize(matrices: Tensor) -> Tensor:
    """Return `matrices` [n, rows, columns] with each singular value moved close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT.contiguous()
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    with autocast_bf16(x.device, True):
        for _ in range(NEWTON_SCHULZ_STEPS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.float()
