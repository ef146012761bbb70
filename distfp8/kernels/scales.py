"""The reference's arithmetic for scales: q = fp8(x * scale), and x is about q / scale."""

import torch
from torch import Tensor

from distfp8.kernels.matrix import E4M3, E5M2

# Below these amaxes, a scale of 1 would leave too much of a tensor among the subnormals. They are 2**5 and 2**9 times
# the smallest normal number. E5M2 is for gradients, whose values lie further apart.
_LEAST_FITTING = {E4M3: 2.0**-1, E5M2: 2.0**-5}


def usable(amax: Tensor) -> Tensor:
    return (amax > 0) & amax.isfinite()


def scale_for(amax: Tensor, limit: float) -> Tensor:
    """Bounded so that both the scale and its inverse are normal numbers."""
    return (torch.full_like(amax, limit) / amax).clamp(2.0**-126, 2.0**126)


def current_scale(amax: Tensor, dtype: torch.dtype, power_of_two: bool) -> Tensor:
    scale = torch.where(usable(amax), scale_for(amax, torch.finfo(dtype).max), 1.0)
    return (scale.view(torch.int32) & 0x7F800000).view(torch.float32) if power_of_two else scale


def first_scale(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """For delayed scaling without a history: 1 if the tensor fits that, and otherwise its current scale."""
    fits = (amax >= _LEAST_FITTING[dtype]) & (amax <= torch.finfo(dtype).max)
    return torch.where(fits, 1.0, current_scale(amax, dtype, power_of_two=False))


def to_fp8(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """torch's own cast saturates Inf in some versions, and turns large finite values into NaN in others."""
    limit = torch.finfo(dtype).max
    return torch.where(x.isfinite(), (x.float() * scale).clamp_(-limit, limit), torch.nan).to(dtype)
