"""Operations on state dicts: key prefixes, strict loading and tensors that grow."""

import operator
from collections.abc import Mapping

from torch import Tensor, nn

from adapt.errors import InputError


def strip_prefix(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): t for key, t in weights.items() if key.startswith(prefix)}


def add_prefix(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {prefix + key: tensor for key, tensor in weights.items()}


def load_state_dict_strict(
    module: nn.Module, weights: Mapping[str, Tensor], source: object
) -> None:
    """Load `weights` into `module`, or raise `InputError` naming `source` and load nothing.

    Detectron2's checkpointer only warns about missing keys and shape mismatches.
    """
    # `num_batches_tracked` is optional, because it does not affect the outputs.
    expected, actual = (
        {
            key: tensor
            for key, tensor in state_dict.items()
            if not key.endswith("num_batches_tracked")
        }
        for state_dict in (module.state_dict(), weights)
    )
    errors = [f"{key} is missing" for key in expected if key not in actual]
    for key, tensor in actual.items():
        if key not in expected:
            errors.append(f"{key} is unexpected")
        elif tensor.shape != expected[key].shape:
            errors.append(
                f"{key} has shape {list(tensor.shape)}, expected {list(expected[key].shape)}"
            )
    if errors:
        suffix = f", and {len(errors) - 3} more" if len(errors) > 3 else ""
        raise InputError(f"{source} does not match the model: {'; '.join(errors[:3])}{suffix}")
    module.load_state_dict(weights, strict=False)


def expand_tensors(
    previous: Mapping[str, Tensor], initial: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return `initial`, with the values of `previous` wherever both have the key.

    A tensor that has grown takes the previous values in its leading indices. After any other change
    of shape the previous tensor is returned, which loads only into an empty buffer.
    """
    weights = dict(initial)
    for key in initial.keys() & previous:
        old, new = previous[key], initial[key]
        has_grown = old.ndim == new.ndim and all(map(operator.le, old.shape, new.shape))
        if has_grown and old.shape != new.shape:
            weights[key] = new.clone()
            weights[key][tuple(map(slice, old.shape))] = old
        else:
            weights[key] = old
    return weights


def resize_empty_buffers(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give each empty buffer of `module` the shape that it has in `weights`."""
    for key, buffer in list(module.named_buffers()):
        if not buffer.numel() and key in weights:
            owner, _, name = key.rpartition(".")
            setattr(module.get_submodule(owner), name, buffer.new_empty(weights[key].shape))
