"""LayerNorm and RMSNorm over the rows of a matrix. A norm without a bias is RMSNorm.

Its statistics are [1, rows], the reciprocal standard deviations, or for LayerNorm [2, rows], with the means second.
"""

from typing import Any

import torch
from torch import Tensor

from distfp8.ops.library import operation


def _wide_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def empty_statistics(x: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((1 if bias is None else 2, x.shape[0]), dtype=_wide_dtype(x))


def _unit(wide: Tensor, statistics: Tensor) -> Tensor:
    return (wide if len(statistics) == 1 else wide - statistics[1, :, None]) * statistics[0, :, None]


def normalize_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool, statistics: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The result, not rounded to x's dtype, and the statistics."""
    wide = x.contiguous().to(_wide_dtype(x))
    if statistics is None:
        means = [] if bias is None else [wide.mean(1)]
        centered = wide - means[0][:, None] if means else wide
        statistics = torch.stack([(centered.square().mean(1) + eps).rsqrt(), *means])
    out = _unit(wide, statistics) * (weight.to(wide.dtype) + zero_centered)
    return out if bias is None else out + bias, statistics


@operation(lambda x, weight, bias, *_: (x.new_empty(x.shape), empty_statistics(x, bias)))
def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool) -> tuple[Tensor, Tensor]:
    """The result and the statistics."""
    out, statistics = normalize_reference(x, weight, bias, eps, zero_centered)
    return out.to(x.dtype), statistics


def normalize_backward_reference(
    grad: Tensor, x: Tensor, weight: Tensor, statistics: Tensor, zero_centered: bool, skip: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    grad, unit = grad.contiguous().to(statistics.dtype), _unit(x.contiguous().to(statistics.dtype), statistics)
    scaled, centered = grad * (weight.to(statistics.dtype) + zero_centered), len(statistics) == 2
    dx = scaled - unit * (scaled * unit).mean(1, keepdim=True)
    if centered:
        dx -= scaled.mean(1, keepdim=True)
    dx *= statistics[0, :, None]
    if skip is not None:
        dx += skip
    return dx.to(x.dtype), (grad * unit).sum(0).to(weight.dtype), grad.sum(0).to(weight.dtype) if centered else None


def _fake_backward(grad: Tensor, x: Tensor, weight: Tensor, statistics: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    dbias = weight.new_empty(weight.shape) if statistics.shape[0] == 2 else None
    return x.new_empty(x.shape), weight.new_empty(weight.shape), dbias


@operation(_fake_backward)
def normalize_backward(
    grad: Tensor, x: Tensor, weight: Tensor, statistics: Tensor, zero_centered: bool, skip: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of x, the weight and any bias. `skip`, the gradient of a residual connection, is added to x's."""
    return normalize_backward_reference(grad, x, weight, statistics, zero_centered, skip)
