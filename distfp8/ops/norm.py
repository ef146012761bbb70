"""LayerNorm and RMSNorm over the rows of a matrix. A norm without a bias is RMSNorm."""

from typing import Any

import torch
from torch import Tensor

from distfp8.ops.library import operation

aten = torch.ops.aten


def _statistics_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _fused(x: Tensor, zero_centered: bool) -> bool:
    """PyTorch's kernels take the multiplier in x's dtype, where 1 + weight would lose the weight."""
    return x.is_cuda and x.numel() > 0 and not zero_centered


def normalize_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    wide = x.contiguous().to(_statistics_dtype(x))
    mean = wide.new_empty(0) if bias is None else wide.mean(1, keepdim=True)
    centered = wide if bias is None else wide - mean
    rstd = (centered.square().mean(1, keepdim=True) + eps).rsqrt()
    out = centered * rstd * (weight.to(wide.dtype) + zero_centered)
    return (out if bias is None else out + bias).to(x.dtype), mean, rstd


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    rstd = x.new_empty((x.shape[0], 1), dtype=_statistics_dtype(x))
    return x.new_empty(x.shape), rstd.new_empty(0 if bias is None else rstd.shape), rstd


@operation(_fake)
def normalize(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's mean (empty for RMSNorm) and reciprocal standard deviation."""
    if not _fused(x, zero_centered):
        return normalize_reference(x, weight, bias, eps, zero_centered)
    if bias is not None:
        return aten.native_layer_norm(x, x.shape[1:], weight.to(x.dtype), bias.to(x.dtype), eps)
    out, rstd = aten._fused_rms_norm(x, x.shape[1:], weight.to(x.dtype), eps)
    return out, rstd.new_empty(0), rstd


def normalize_backward_reference(
    grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor | None, rstd: Tensor, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    grad, wide = grad.contiguous().to(rstd.dtype), x.contiguous().to(rstd.dtype)
    unit = (wide if mean is None else wide - mean) * rstd
    scaled = grad * (weight.to(rstd.dtype) + zero_centered)
    dx = scaled - unit * (scaled * unit).mean(1, keepdim=True)
    if mean is not None:
        dx -= scaled.mean(1, keepdim=True)
    dbias = weight.new_empty(0) if mean is None else grad.sum(0).to(weight.dtype)
    return (dx * rstd).to(x.dtype), (grad * unit).sum(0).to(weight.dtype), dbias


def _fake_backward(grad: Tensor, x: Tensor, weight: Tensor, mean: Any, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape), weight.new_empty(0 if mean is None else weight.shape)


@operation(_fake_backward)
def normalize_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor | None, rstd: Tensor, zero_centered: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and the bias (empty for RMSNorm, which passes no mean)."""
    if not _fused(x, zero_centered):
        return normalize_backward_reference(grad, x, weight, mean, rstd, zero_centered)
    grad, gamma = grad.contiguous(), weight.to(x.dtype)
    if mean is None:
        dx, dweight = aten._fused_rms_norm_backward(grad, x, x.shape[1:], rstd, gamma, [True] * 2)
        return dx, dweight.to(weight.dtype), weight.new_empty(0)
    # The bias is read for its shape and dtype alone.
    dx, dweight, dbias = aten.native_layer_norm_backward(grad, x, x.shape[1:], mean, rstd, gamma, gamma, [True] * 3)
    return dx, dweight.to(weight.dtype), dbias.to(weight.dtype)
