"""Checks on what a layer is called with."""

import torch
from torch import Tensor, nn


def compute_dtype(layer: nn.Module, inp: Tensor, weight: Tensor, features: int | None) -> torch.dtype:
    """torch.autocast's dtype where that is on, and otherwise the one that input and parameters share."""
    if features is not None and (inp.dim() == 0 or inp.shape[-1] != features):
        raise ValueError(
            f"{type(layer).__name__} takes {features} features on this rank, but its input has shape {list(inp.shape)}."
        )
    if inp.device != weight.device:
        remedy = "Call its reset_parameters(), or load it with assign=True" if weight.is_meta else "Move one of them"
        raise ValueError(f"{type(layer).__name__} is on {weight.device}, but its input is on {inp.device}. {remedy}.")
    kind = "cuda" if inp.is_cuda else inp.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and inp.is_floating_point():
        return torch.get_autocast_dtype(kind)
    if inp.dtype != weight.dtype and not (weight.dtype == torch.float8_e4m3fn and inp.is_floating_point()):
        raise TypeError(
            f"{type(layer).__name__} has {weight.dtype} parameters, but its input is {inp.dtype}. "
            "Cast one of them, or use torch.autocast."
        )
    return inp.dtype
