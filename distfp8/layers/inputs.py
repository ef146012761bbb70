"""Checks on what a layer is called with."""

import torch
from torch import Tensor, nn


def compute_dtype(layer: nn.Module, inp: Tensor, weight: Tensor, features: int | None) -> torch.dtype:
    """torch.autocast's dtype where that is on, and otherwise the one that input and parameters share."""
    name = type(layer).__name__
    if features is not None and (inp.dim() == 0 or inp.shape[-1] != features):
        raise ValueError(f"{name} takes {features} features on this rank, but its input has shape {list(inp.shape)}.")
    if inp.device != weight.device:
        raise ValueError(f"{name} is on {weight.device}, but its input is on {inp.device}. Move one of them.")
    if inp.is_floating_point() and not inp.is_meta and torch.is_autocast_enabled(inp.device.type):
        return torch.get_autocast_dtype(inp.device.type)
    if inp.dtype != weight.dtype:
        raise TypeError(
            f"{name} has {weight.dtype} parameters, but its input is {inp.dtype}. "
            "Cast one of them, or use torch.autocast."
        )
    return inp.dtype
