"""Weight randomization for tests that compare with a reference implementation."""

import torch


@torch.no_grad()
def randomize_weights(model):
    """Add Gaussian noise to every floating-point tensor, and return `model` in eval mode.

    With the initial zeros and ones, a swapped or omitted tensor would not change the outputs.
    """
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.add_((0.1 if tensor.ndim == 1 else 0.02) * torch.randn_like(tensor))
            if "running_var" in name:
                tensor.abs_()
    return model.eval()
